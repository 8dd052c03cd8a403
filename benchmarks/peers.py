"""Other trackers, each logging a row at a time from Python to a local file."""

import os
from contextlib import redirect_stdout
from functools import partial

import rerun
import tensorboardX


def to_tensorboard(folder, values):
    with tensorboardX.SummaryWriter(str(folder), max_queue=10_000) as writer:
        for step, value in enumerate(values):
            writer.add_scalar("x", value, step)


def to_trackio(folder, values):
    os.environ.setdefault("TRACKIO_DIR", str(folder.parent / "trackio"))
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    import trackio  # it reads the variables as it loads

    with redirect_stdout(None):
        trackio.init(project=folder.name, embed=False)
        for step, value in enumerate(values):
            trackio.log({"x": value}, step=step)
        trackio.finish()


def to_rerun(kind, folder, values):
    with rerun.RecordingStream("benchmark") as stream:
        stream.save(folder / "rows.rrd")
        for step, value in enumerate(values):
            stream.set_time("step", sequence=step)
            stream.log("x", kind(value))
        stream.flush()
        stream.disconnect()


def to_plain_files(folder, values):
    for step, value in enumerate(values):
        with open(folder / str(step), "wb") as file:
            file.write(value)
            file.flush()
            os.fsync(file.fileno())


SCALARS = {
    "tensorboardX": to_tensorboard,
    "Trackio": to_trackio,
    "Rerun": partial(to_rerun, rerun.Scalars),
}

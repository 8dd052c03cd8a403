"""Event files that the real writers make, imported into a real server."""

import base64
import io
import itertools
import logging
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitor_client as mc

from harness import runs
from harness.processes import cli

pytest.importorskip("tensorboardX")

from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.image.metadata import create_summary_metadata as of_images
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from tensorboardX import SummaryWriter

from monitor_client.importing import event_file

SUFFIXES = itertools.count()


def writer(folder):
    """Two that are opened within a second would have one file."""
    return SummaryWriter(str(folder), filename_suffix=f".{next(SUFFIXES)}")


def scalars(folder, steps, offset=0.0, tag="loss"):
    with writer(folder) as log:
        for step in steps:
            log.add_scalar(tag, step + offset, step)
    return max(folder.glob("*tfevents*"), key=lambda path: int(path.suffix[1:]))


def opened(server, run_id, **options):
    tree = mc.open_run(server.store / run_id, **options)
    return {node.attrs["name"]: node for node in tree.children.values()}


def curve(server, run_id, name="loss"):
    node = opened(server, run_id)[name]
    return dict(zip(node.step.values.tolist(), node["value"].values[0].tolist(), strict=True))


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_all_that_tensorboardx_writes_keeps_its_steps_and_times(server, tmp_path, caplog):
    rng = np.random.default_rng(0)
    losses, weights = rng.normal(size=12_000).astype("f4"), rng.normal(size=1_000)
    losses[5], picture = np.nan, rng.integers(0, 256, (9, 7, 3), "u1")
    with writer(tmp_path / "logs") as log:
        for at, loss in enumerate(losses):  # more than TensorBoard's own sample of 10,000
            log.add_scalar("train/loss", loss, 3 * at, walltime=runs.STARTED + at / 4)
        log.add_histogram("w", weights, 7, walltime=runs.STARTED)
        log.add_image("picture", picture, 8, dataformats="HWC")
        log.add_text("sample", "größe <b>", 9)
        log.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.9]), 1)
        log.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.9]), 2)
        log.add_hparams({"lr": 0.1, "width": 64, "act": "relu"}, {"train/loss": 0.5})

    (run_id,) = mc.import_runs(tmp_path / "logs")

    found, run = opened(server, run_id), server.run(run_id)
    assert (run["name"], run["status"], run["started"]) == ("logs", "finished", runs.STARTED)
    assert run["settings"] == [["act", "relu"], ["lr", "0.1"], ["width", "64"]]
    loss = found["train/loss"]
    np.testing.assert_array_equal(loss["value"][0], losses, strict=True)
    np.testing.assert_array_equal(loss.step, 3 * np.arange(len(losses)))
    np.testing.assert_array_equal(loss.wall_time[0], runs.STARTED + np.arange(len(losses)) / 4)
    assert found["hparams/train/loss"]["value"].item() == 0.5
    ends = found["w"]["min"].item(), found["w"]["max"].item()
    assert ends == (weights.min(), weights.max())
    below = found["w"]["histogram"].values.ravel().cumsum()
    assert below[-1] == 1_000
    assert np.abs(below - np.histogram(weights, 64)[0].cumsum()).max() < 10
    np.testing.assert_array_equal(pixels(found["picture"]["value"].item()), picture)
    assert found["sample"]["value"].sel(step=9).item() == "größe <b>"
    assert "skipped 2 × pr (pr_curves)" in caplog.text


def test_the_tensors_that_flax_and_clu_write_through_tensorflow(server, tmp_path):
    Image.new("L", (2, 3), 200).save(png := io.BytesIO(), "png")
    pictures = make_tensor_proto([b"2", b"3", png.getvalue(), png.getvalue()])
    later = scalar_pb("loss", 0.25)
    later.value[0].ClearField("metadata")  # only a tag's first event need have it
    summaries = [
        hparams_pb({"model.width": 8, "tied": True}),
        scalar_pb("loss", 0.5),
        later,
        histogram_pb("constant", np.ones(5)),
        histogram_pb("empty", np.ones(0)),
        text_pb("table", [["a", "b"], ["c", "d"]]),
        Summary(value=[{"tag": "batch", "tensor": pictures, "metadata": of_images("", "")}]),
        Summary(value=[{"tag": "plain", "tensor": make_tensor_proto(np.arange(3))}]),
    ]
    log = EventFileWriter(str(tmp_path))
    for step, summary in enumerate(summaries):
        log.add_event(Event(step=step, wall_time=runs.STARTED + step, summary=summary))
    log.close()

    (run_id,) = mc.import_runs(str(tmp_path))

    found = opened(server, run_id)
    assert server.run(run_id)["config"] == {"model.width": 8, "tied": True}
    assert curve(server, run_id) == {1: 0.5, 2: 0.25}
    assert [found[name]["histogram"].sum() for name in ("constant", "empty")] == [5, 0]
    assert '[["a", "b"], ["c", "d"]]' in found["table"]["value"].item()
    assert [pixels(found[x]["value"].item()).shape for x in ("batch", "batch/1")] == [(3, 2)] * 2
    assert found["plain"]["value"].values.ravel().tolist() == [0, 1, 2]
    assert not runs.findings(server, run_id)


def test_each_folder_is_a_run_and_a_restart_replaces_the_steps_that_it_repeats(server, tmp_path):
    scalars(tmp_path / "a" / "seed=0", range(10))
    scalars(tmp_path / "a" / "seed=0", range(5, 8), 100)
    scalars(tmp_path / "a" / "seed=0", range(8, 9), 100)
    scalars(tmp_path / "b", [0, 10, 20, 15, 30])  # a result that came late
    scalars(tmp_path / "c", [0, 1, 2, 3, 1, 2])  # a loop that went back to a checkpoint
    (tmp_path / "a" / "latest").symlink_to(tmp_path / "a" / "seed=0")
    (tmp_path / "a" / "circle").symlink_to(tmp_path)
    (tmp_path / "b" / "._events.out.tfevents.1").write_bytes(b"of macOS, and not an event file")

    a, b, c = ids = mc.import_runs(tmp_path)

    assert [server.run(each)["name"] for each in ids] == ["a/seed=0", "b", "c"]
    assert curve(server, a) == {step: step + 100 * (step >= 5) for step in range(9)}
    assert opened(server, a, raw=True)["loss"].sizes["row"] == 14
    assert list(curve(server, b)) == [0, 10, 15, 20, 30]
    assert list(curve(server, c)) == [0, 1, 2]


def test_writers_side_by_side_do_not_replace_each_other(server, tmp_path):
    with writer(tmp_path) as even, writer(tmp_path) as odd:
        for step in range(6):
            (odd if step % 2 else even).add_scalar("loss", 1, step, walltime=runs.STARTED + step)

    assert list(curve(server, *mc.import_runs(tmp_path))) == list(range(6))


def test_the_trials_of_a_sweep_by_add_hparams_stay_apart(server, tmp_path):
    with writer(tmp_path) as log:
        for at, rate in enumerate((0.1, 0.2)):
            log.add_hparams({"lr": rate}, {"score": at}, name=f"trial{at}")

    assert [server.run(x)["config"] for x in mc.import_runs(tmp_path)] == [{"lr": 0.1}, {"lr": 0.2}]


def test_importing_again_adds_only_what_is_new(server, tmp_path, caplog):
    path = scalars(tmp_path / "first", range(10))
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    (run_id,) = mc.import_runs(tmp_path / "first")
    assert list(curve(server, run_id)) == list(range(9))
    assert f"1 × record that is cut short, at the end of {path}" in caplog.text

    server.http.patch(f"/api/runs/{run_id}", json={"name": "renamed"})
    assert mc.import_runs(tmp_path) == mc.import_runs(path) == [run_id]
    assert server.run(run_id)["rows"] == 9

    path.write_bytes(whole)
    scalars(tmp_path / "first", range(10, 12))
    scalars(tmp_path / "first", range(3), tag="new")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert mc.import_runs(tmp_path / "moved") == [run_id]
    assert curve(server, run_id) == {step: step for step in range(12)}
    assert [server.run(run_id)[x] for x in ("rows", "name", "status")] == [
        15,
        "renamed",
        "finished",
    ]


def test_logs_that_were_copied_and_continued_are_runs_of_their_own(server, tmp_path):
    scalars(tmp_path / "a", range(5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    scalars(tmp_path / "a", range(5, 8), 100)
    scalars(tmp_path / "b", range(5, 9), 200)

    (b,), (a,) = mc.import_runs(tmp_path / "b"), mc.import_runs(tmp_path / "a")

    assert (curve(server, a)[7], curve(server, b)[7]) == (107, 207)
    assert mc.import_runs(tmp_path) == [a, b]


@pytest.mark.parametrize(("method", "route"), [("DELETE", ""), ("POST", "/bin")])
def test_a_deleted_run_can_be_imported_again(server, tmp_path, method, route):
    scalars(tmp_path, range(3))
    (run_id,) = mc.import_runs(tmp_path)
    assert server.http.request(method, f"/api/runs/{run_id}{route}").status_code == 204
    scalars(tmp_path, range(3, 5))

    assert mc.import_runs(tmp_path) == [run_id]
    assert [server.run(run_id)[key] for key in ("rows", "status")] == [5, "finished"]


def test_values_at_one_step_are_all_stored_and_the_user_is_told(server, tmp_path, caplog):
    scalars(tmp_path, [0, 0, 0, 1])

    (run_id,) = mc.import_runs(tmp_path)

    assert opened(server, run_id, raw=True)["loss"].sizes["row"] == 4
    assert "2 values, such as of 'loss', are followed by another" in caplog.text


def test_a_damaged_file_is_named_and_leaves_no_half_run(server, tmp_path, caplog):
    scalars(tmp_path / "bad", range(5))
    path = scalars(tmp_path / "bad", range(5, 50))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    before = set(server.store.glob("imported-*"))

    with pytest.raises(ValueError, match=f"{path} is damaged at byte"):
        mc.import_runs(tmp_path)
    assert set(server.store.glob("imported-*")) == before

    scalars(tmp_path / "good", range(5))
    done = cli("import", tmp_path, url=server.url)
    assert done.returncode == 1
    assert f"error: {path} is damaged" in done.stderr
    assert "importing:" in done.stderr
    with caplog.at_level(logging.WARNING):
        assert mc.import_runs(tmp_path) == done.stdout.split()
    assert str(path) in caplog.text
    assert server.run(done.stdout.strip())["name"] == "good"


def test_what_is_not_a_log_gets_a_message_that_names_it(server, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing at .*typo"):
        mc.import_runs(tmp_path / "typo")
    with pytest.raises(ValueError, match=f"{tmp_path} holds neither"):
        mc.import_runs(tmp_path)
    with pytest.raises(TypeError, match="source is a list"):
        mc.import_runs([tmp_path])
    (path := tmp_path / "events.out.tfevents.1").write_text("step,loss\n0,1.5\n")
    with pytest.raises(ValueError, match=f"{path} is not an event file"):
        mc.import_runs(tmp_path)
    with path.open("wb") as file:
        RecordWriter(file).write(b"\xff a record of a data set")
    with pytest.raises(ValueError, match=f"{path} is not an event file"):
        mc.import_runs(tmp_path)


def test_without_a_server_it_says_so_and_leaves_nothing(tmp_path, spool):
    scalars(tmp_path / "logs", range(3))

    with pytest.raises(OSError, match="no server answers"):
        mc.import_runs(tmp_path / "logs")
    assert not spool.exists()


@given(st.lists(st.text(max_size=40), min_size=1, max_size=5), st.data())
def test_a_file_cut_anywhere_gives_the_events_that_tensorboard_reads(tmp_path, texts, data):
    RecordWriter(file := io.BytesIO()).write(
        Event(file_version="brain.Event:2").SerializeToString()
    )
    first = file.tell()
    for text in texts:
        RecordWriter(file).write(Event(step=1, file_version=text).SerializeToString())
    cut = data.draw(st.integers(first, file.tell()))
    zeros = bytes(data.draw(st.sampled_from([0, 4096])))
    (path := tmp_path / "events").write_bytes(file.getvalue()[:cut] + zeros)
    found = []

    try:
        found.extend(event_file.events(path))
    except event_file.CutShortError:
        assert zeros or cut < file.tell()
    else:
        assert cut == sum(struct.calcsize("<QII") + event.ByteSize() for event in found)
    assert found == list(LegacyEventFileLoader(str(path)).Load())


def test_the_command_needs_no_server_with_a_store(tmp_path):
    scalars(tmp_path / "logs", range(3))

    first, again = (cli("import", tmp_path / "logs", "--store", tmp_path / "runs") for _ in "12")

    assert (first.returncode, again.returncode, again.stdout) == (0, 0, first.stdout), first.stderr
    tree = mc.open_run(tmp_path / "runs" / first.stdout.strip(), raw=True)
    assert tree["loss"]["value"].values.tolist() == [0, 1, 2]

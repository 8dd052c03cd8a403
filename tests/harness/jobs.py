"""The processes of the fault test on a shared folder. Each is a node of its own."""

import gc
import itertools
import multiprocessing
import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress

import monitor_client as mc
from monitor_client import job_server, runtime
from monitor_core.protocol import limits
from monitor_server.cli import background, main

from harness.casualties import noise

RUN = "job"
LEASE_SECONDS = 1.0
PAUSE_SECONDS = 0.02
REFUSED = 3
"""The exit code of a job that found its id in use."""


def view(folder, shared, node, port):
    _enter(folder, shared, node, isolated=False)  # the test is its user
    main(["serve", "--port", str(port)])


def sync(folder, shared, node):
    _enter(folder, shared, node)
    code = main(["sync"])
    job_server._close_all()  # a forked process skips atexit
    sys.exit(code)


def record(folder, shared, node, job, process, width):
    """Records until it is told to finish. ``process`` is None unless the job has several."""
    _enter(folder, shared, node, owner := owner_of(job, process))
    if process is not None:
        runtime.process_index = lambda: process
        os.environ.update(SLURM_STEP_ID="0", SLURM_RESTART_COUNT=str(job))
    job_server.of(str(shared / "runs"))  # while there are no threads to fork
    try:
        run = mc.run(id=RUN, config={"job": job})
    except ValueError as error:
        sys.exit(REFUSED if "another process is recording" in str(error) else error)
    with run, open(folder / f"log{owner}", "wb", 0) as log:
        for step in itertools.count():
            mc.snapshot("x", {"owner": owner, "noise": noise(step, width)}, step)
            log.write(struct.pack("d", step * PAUSE_SECONDS))  # a clock that pauses with it
            if (folder / f"finish{job}").exists():
                break
            time.sleep(PAUSE_SECONDS)
    job_server._close_all()


def record_in_an_array(folder, shared, node, number):
    _enter(folder, shared, node, number, lease_seconds=2 * limits.LEASE_SECONDS)
    job_server.of(str(shared / "runs"))
    with mc.run(id=f"array_{number}"):
        for step in itertools.count():
            mc.snapshot("x", number, step)
            if (folder / "finish").exists():
                break
            time.sleep(5)
    (folder / f"steps{number}").write_text(str(step + 1))
    job_server._close_all()


def owner_of(job, process):
    return 10 * job + (process or 0)


def _enter(folder, shared, node, owner=None, isolated=True, lease_seconds=LEASE_SECONDS):
    os.environ.update(
        JAX_MONITOR_STORE=str(shared / "runs"), JAX_MONITOR_SPOOL=str(shared / "spool")
    )
    limits.LEASE_SECONDS, limits.DISCONNECTED_SECONDS = lease_seconds / 2, lease_seconds
    job_server._RESTART_SECONDS = 0.1
    spawn = job_server.spawn

    def fork(function, arguments, prelude, pass_fds, env):
        """The real thing but for its imports, which would take most of the test's time."""

        def serve():
            gc.enable()
            # Or Blosc's lock would go to a tracker, through a descriptor that is now another's.
            multiprocessing.set_start_method("fork", force=True)
            os.closerange(3, pass_fds[0])  # also the pipe on which Popen awaits the exec
            os.closerange(pass_fds[0] + 1, 1024)
            sys.argv[1:], sys.stdin, sys.stderr = arguments, open(0), open(2, "w", 1)  # noqa: SIM115
            os.environ.update(env)
            exec(prelude)
            with suppress(BaseException):
                background.serve_job()
                os._exit(0)
            os._exit(1)

        process: subprocess.Popen = spawn(function, arguments, pass_fds=pass_fds, preexec_fn=serve)
        (draft := folder / f"draft{os.getpid()}").write_text(str(process.pid))
        draft.rename(folder / f"pid{owner}")
        return process

    job_server.spawn = fork
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    node.enter(shared, isolated)

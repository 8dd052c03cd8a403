"""Writes fixtures/VERSION.zip with that release's own client and server.

The archive has a store in runs/, a spool in spool/, and each program's run id in ids.json.
After the first release it has the same in annotated/, for the programs of annotating.py.
"""

import argparse
import getpass
import json
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path

from harness.processes import ROOT
from releases import RELEASES, known, recording, trees

# Once the file `doomed` names a run, the server dies with rows in the arrays that the run's record
# does not count yet. A reader has to ignore those, and a sync has to write them again.
_KILL_IN_A_COMMIT = """
import json, os, signal
def kill(event, arguments):
    if event == "os.rename" and os.path.exists("doomed"):
        target = pathlib.Path(arguments[1])
        if target.parts[-2:] == (pathlib.Path("doomed").read_text(), "zarr.json"):
            if json.loads((target.parent / "loss/step/zarr.json").read_text())["shape"][0] > 5:
                os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


def record(tree, folder, cleanup):
    spool, output = folder / "files" / "spool", folder / "files"
    output.mkdir()
    server = tree.server(folder / "server", _KILL_IN_A_COMMIT, store=output / "runs")
    cleanup.callback(server.kill)
    server.start()

    def start(names, url=server.url):
        process = recording.start(tree, folder, names, url, spool)
        cleanup.callback(process.kill)
        return process

    process = start([name for name in known.RUNS if name not in known.SPOOLED])
    recording.ask_to_stop(process, server)
    ids = recording.ids(process)
    for run_id in ids.values():  # a user's store has the server's cache in it too
        recording.health(server, run_id)

    process = start(["killed"])
    (folder / "server" / "doomed").write_text(process.expect(r"halfway through (\S+)\n")[1])
    process.proceed()
    assert server.process.popen.wait(60) == -signal.SIGKILL
    ids |= recording.ids(process)

    ids |= recording.ids(start(["unsent"], _nowhere(cleanup)))
    (output / "ids.json").write_text(json.dumps(ids, indent=2))
    return output


def record_annotated(tree, folder, output, cleanup):
    """Most programs run twice: with a server, and into the spool."""
    server = tree.server(folder / "annotating", store=output / "runs")
    cleanup.callback(server.kill)
    server.start()
    (project := folder / "project").mkdir()
    git = ["git", "-C", project, "-c", "user.name=user", "-c", "user.email=user@example.org"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Begin"]):
        subprocess.run([*git, *command], check=True)

    def run(names, url):
        process = recording.start(tree, project, names, url, output / "spool", "annotating")
        cleanup.callback(process.kill)
        return recording.ids(process)

    both = ["labelled", "numbers", "repeated", "traced", "fitted"]
    stored = run([*both, "halted", "binned"], server.url)
    scope = recording.health(server, stored["halted"])["findings"][0]["scope"]
    server.http.post(f"/api/runs/{stored['halted']}/mute", json=scope).raise_for_status()
    for run_id in stored.values():
        recording.health(server, run_id)
    server.http.post(f"/api/runs/{stored['binned']}/bin").raise_for_status()
    server.stop()
    ids = {"stored": stored, "spooled": run(both, _nowhere(cleanup))}
    (output / "ids.json").write_text(json.dumps(ids, indent=2))


def _nowhere(cleanup):
    held = cleanup.enter_context(socket.socket())
    held.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{held.getsockname()[1]}"


def pack(folder, archive):
    users = {getpass.getuser()} - {"root"}  # that tells nothing, and is in the advice for a NaN
    private = [tempfile.gettempdir(), ROOT, sys.prefix, platform.node(), Path.home(), *users]
    pattern = b"|".join(rb"(?<!\w)%b(?!\w)" % re.escape(str(word).encode()) for word in private)
    files = {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    for name, data in files.items():
        if found := re.search(pattern, data):
            sys.exit(f"{name} has {found[0]!r} in it, which tells of this machine.")
    with zipfile.ZipFile(archive, "w") as packed:
        for name, data in files.items():
            packed.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=RELEASES)
    version = parser.parse_args().version
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        tree = trees.check_out(RELEASES[version], Path(folder, "tree"))
        output = record(tree, Path(folder), cleanup)
        if version != "0.1.0":
            record_annotated(tree, Path(folder), output / "annotated", cleanup)
        pack(output, trees.FIXTURES / f"{version}.zip")


if __name__ == "__main__":
    main()

"""Runs the code of a release, taken from git history, or today's."""

import io
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from harness.processes import ROOT, Process, Server

FIXTURES = Path(__file__).parent / "fixtures"


class MissingCommitError(Exception):
    pass


@dataclass(frozen=True)
class Tree:
    """A folder with ``monitor_client`` and ``monitor_server`` in it."""

    folder: Path

    def server(self, folder, prelude="", **options):
        """Not yet started."""
        return Server(folder, prelude=self._prelude + prelude, **options)

    def process(self, path, code, *arguments, **settings):
        return Process(path, self._prelude + code, *arguments, **settings)

    @property
    def _prelude(self):
        # Today's packages are importable too, and a test of them against themselves would pass.
        return (
            "import pathlib, sys\n"
            f"sys.path.insert(0, {str(self.folder)!r})\n"
            "import monitor_client, monitor_server\n"
            "for package in monitor_client, monitor_server:\n"
            "    assert pathlib.Path(package.__file__).parents[1].samefile(sys.path[0])\n"
        )


TODAY = Tree(ROOT)


def check_out(commit, folder):
    command = ["git", "-C", ROOT, "archive", commit, "monitor_client", "monitor_server"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise MissingCommitError(
            f"The released commit {commit[:7]} could not be taken from git history. These tests "
            "need git and a full clone; in a shallow one, run `git fetch --unshallow`."
        ) from error
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
    return Tree(folder)

"""This module asks git which commit the program runs from, and whether its files have changed."""

import os
import re
import subprocess
import sys
from pathlib import Path

from monitor_core import interrupts
from monitor_core.protocol.records import Checkout

_PATIENCE_SECONDS = 1.0
_INSTALLED = {"site-packages", "dist-packages"}


def checkout() -> Checkout | None:
    """Of the script's folder, or else the working one. None outside a repository, or without git.

    Untracked files do not make a tree dirty: the store and the outputs are often among them.
    """
    for folder in filter(_may_be_tracked, dict.fromkeys([_script_folder(), "."])):
        status = _ask(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
        if status is None:  # a huge tree, or a slow disk
            found = re.fullmatch(r"([0-9a-f]+)\s*", _ask(folder, "rev-parse", "HEAD") or "")
            return Checkout(commit=found[1]) if found else None
        if found := re.search(r"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE):
            return Checkout(commit=found[1], dirty=bool(re.search("^[^#]", status, re.MULTILINE)))
    return None


def _script_folder() -> str:
    """A launcher that is installed, such as a notebook's kernel, is not the user's code."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "none")
    installed = _INSTALLED.intersection(script.parts) or script.is_relative_to(sys.prefix)
    return "." if installed or not script.is_absolute() else str(script.parent)


def _may_be_tracked(folder: str) -> bool:
    """Where git is not installed, merely calling it can open a dialog, as on macOS."""
    try:
        path = Path(folder).resolve()
        return any((each / ".git").exists() for each in (path, *path.parents))
    except OSError as error:
        if interrupts.raised(error):
            raise
        return False


def _ask(folder: str, *arguments: str) -> str | None:
    """Empty if git fails, and None if it takes too long."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        if interrupts.raised(error):
            raise
        return None if isinstance(error, subprocess.TimeoutExpired) else ""
    return done.stdout.decode(errors="replace")

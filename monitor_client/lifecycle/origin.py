"""This module gathers a process's config, command line, versions and commit for its run."""

import json
import os
import platform
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import JsonValue

from monitor_client.lifecycle import git
from monitor_client.lifecycle.config import TooLargeError, to_json
from monitor_core import masking, names
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Origin, Process

_PACKAGES = ("jax-monitor", "jax", "jaxlib", "numpy")


def checked_config(call: str, config: object) -> JsonValue:
    with suppress(TooLargeError):
        if len(json.dumps(kept := to_json(config))) <= limits.CONFIG_BYTES:
            return kept
    raise ValueError(
        f"{call}(): config takes more than the limit of {limits.CONFIG_BYTES:,} bytes as JSON. "
        "Keep settings in config, and record data with snapshot()."
    )


def describe(config: object, process: Process | None = None) -> Origin:
    kept = checked_config("run", config)
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Origin(
        started=time.time(),
        config=kept,
        command=masking.command(sys.orig_argv or sys.argv),
        versions=versions,
        host=names.valid(platform.node()),
        process=process,
        git=git.checkout(),
    )


def script_name() -> str:
    if "ipykernel" in sys.modules:
        return names.valid(Path(os.environ.get("JPY_SESSION_NAME") or "notebook").stem)
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return names.valid(name) if name and not name.startswith("-") else "python"

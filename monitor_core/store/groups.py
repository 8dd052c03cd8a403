"""This module reads and writes a group's attributes as plain JSON.

Listing thousands of runs through Zarr would be slow.
"""

import json
from contextlib import suppress
from typing import Any

from monitor_core.protocol.layout import METADATA
from monitor_core.store.files import Files


def key(folder: str) -> str:
    """``folder`` is a series', or empty for the run's own group."""
    return f"{folder}/{METADATA}" if folder else METADATA


def read_attributes(files: Files, folder: str = "") -> dict[str, Any]:
    if (data := files.read(key(folder))) is None:
        raise FileNotFoundError(files.describe(key(folder)))
    document = json.loads(data)
    if not isinstance(document, dict) or not isinstance(document.get("attributes"), dict):
        raise ValueError(f"{METADATA} has no attributes")
    attributes: dict[str, Any] = document["attributes"]
    return attributes


def is_foreign(files: Files) -> bool:
    """Whether it is a sound Zarr node, but not a run. A damaged one may be either."""
    with suppress(ValueError, AttributeError, TypeError):
        document = json.loads(files.read(METADATA) or "")
        return "node_type" in document and "commit" not in document.get("attributes", {})
    return False


def write_attributes(files: Files, folder: str, attributes: dict[str, Any]) -> None:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    files.write(key(folder), json.dumps(document, allow_nan=False).encode())

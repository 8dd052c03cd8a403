"""A Zarr group's attributes, as plain JSON: listing thousands of runs through Zarr is slow."""

import json
from pathlib import Path
from typing import Any

from monitor_server.store.disk import Disk

METADATA = "zarr.json"


def read_attributes(folder: Path) -> dict[str, Any]:
    document = json.loads((folder / METADATA).read_bytes())
    if not isinstance(document, dict) or not isinstance(document.get("attributes"), dict):
        raise ValueError(f"{METADATA} has no attributes")
    attributes: dict[str, Any] = document["attributes"]
    return attributes


def write_attributes(disk: Disk, folder: Path, attributes: dict[str, Any]) -> None:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    disk.write(folder / METADATA, json.dumps(document, allow_nan=False).encode())

"""Puts the dashboard's own script and styles in one file with the answers that its panels need."""

import base64
import html
import json
import re
import struct
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from monitor_core.protocol.records import Array

STATIC = Path(__file__).parents[2] / "static"

_MOST_BYTES = 4_900_000
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


class Answers:
    """A compressed list of what the page may ask, and the answer. See docs/formats/feed.md."""

    def __init__(self) -> None:
        built = _read("index.html")
        self._script, self._style = (
            "".join(map(_read, re.findall(rf'"\./(assets/[^"]+\.{suffix})"', built)))
            for suffix in ("js", "css")
        )
        self._stream = zlib.compressobj()
        self._parts: list[bytes] = []
        self.room = (_MOST_BYTES - len(self._page("", "").encode())) * 3 // 4
        """In bytes. Base64 writes four for every three."""

    def add(
        self,
        name: str,
        asked: BaseModel | None,
        answer: BaseModel,
        cells: Array | None = None,
        most: float | None = None,
    ) -> bool:
        """Leaves it out, and says so, if it takes over ``most`` bytes, or else over the room."""
        entry: dict[str, Any] = {"name": name, "answer": json.loads(answer.model_dump_json())}
        if asked:
            entry["given"] = asked.model_dump(mode="json")
            entry["required"] = list(asked.model_dump(exclude_defaults=True))
        text = json.dumps(entry, separators=(",", ":")).encode()
        # Like bytes of like fields are brought together, which halves what they take.
        numbers = np.ascontiguousarray(np.empty((0, 0)) if cells is None else cells.T, "<f8")
        data = numbers.view(np.uint8).reshape(-1, 8).T.tobytes()
        stream = self._stream.copy()
        part = stream.compress(struct.pack("<II", len(text), len(data)) + text + data)
        part += stream.flush(zlib.Z_SYNC_FLUSH)
        if len(part) > (self.room if most is None else most):
            return False
        self._stream, self.room = stream, self.room - len(part)
        self._parts.append(part)
        return True

    def as_page(self, title: str) -> str:
        data = b"".join([*self._parts, self._stream.flush()])
        return self._page(title, base64.b64encode(data).decode())

    def _page(self, title: str, data: str) -> str:
        script = re.sub(r"<(?=/script|!--)", r"\\x3C", self._script, flags=re.IGNORECASE)
        return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(title)}</title>
<style>{self._style}</style>
<script type="text/plain" id="report" data-made="{time.time():.0f}">{data}</script>
<script type="module">{script}</script>
<template>{html.escape(_read("licenses.md"))}</template>
</head>
<body><noscript>This report needs JavaScript. Save it, and open it in a browser.</noscript></body>
</html>
"""


def _read(name: str) -> str:
    try:
        return (STATIC / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise FileNotFoundError(
            "The dashboard is not built. Run `pip install -e .` in the checkout."
        ) from None

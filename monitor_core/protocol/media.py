"""How a table or an encoded picture is written as a string.

One dtype of variable length then serves every kind, and each tool that reads text reads them all.
"""

import base64
import json
import math
from collections.abc import Iterable, Sequence

from monitor_core.protocol.records import Leaf

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_PREFIXES = tuple(f"data:image/{form};base64," for form in _SIGNATURES.values())


def data_url(picture: bytes) -> str:
    """Of the bytes of a PNG, JPEG or GIF file."""
    for signature, prefix in zip(_SIGNATURES, _PREFIXES, strict=True):
        if picture.startswith(signature):
            return prefix + base64.b64encode(picture).decode()
    raise ValueError("the picture is not a PNG, a JPEG or a GIF")


def is_data_url(text: str) -> bool:
    """Whether a browser may show it: it then fetches nothing, and runs nothing."""
    return text.startswith(_PREFIXES)


def table_json(columns: Iterable[object], rows: Iterable[Sequence[object]]) -> str:
    """As pandas reads it with ``orient="split"``. A cell that JSON cannot hold becomes text."""
    data = [list(map(_cell, row)) for row in rows]
    return json.dumps({"columns": list(map(str, columns)), "data": data}, ensure_ascii=False)


def _cell(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if value is None or isinstance(value, str | int | float) else str(value)


def picture_size(shape: Sequence[int], channel_axis: int | None) -> tuple[int, int, int]:
    """How many pictures or frames an array holds, and their height and width."""
    sizes = list(shape)
    if channel_axis is not None:
        del sizes[channel_axis]
    return math.prod(sizes[:-2]), sizes[-2], sizes[-1]


def summary(leaf: Leaf, value: str) -> str:
    """A string's row in a few words, or the text itself."""
    if leaf.kind == "table":
        table = json.loads(value)
        return f"{len(table['data']):,} × {len(table['columns']):,} table"
    return value if leaf.kind == "text" else f"{value[11:].partition(';')[0].upper()} picture"

"""Turns text, tables, figures and PIL images into strings, or refuses those past a limit.

The caller's thread takes a copy, since the user may change the value next, and since Matplotlib
may draw on no other thread. Compressing that copy is left to the writer's thread.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from monitor_client.recording.packed import Meaning
from monitor_client.tracing.media import Image, figure_of, is_instance, is_pil_image
from monitor_core import names
from monitor_core.protocol import limits, media
from monitor_core.protocol.records import Kind

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class String:
    kind: Kind
    nbytes: int
    """What it holds in memory until it is made."""
    make: Callable[[], str]

    @property
    def meaning(self) -> Meaning:
        return Meaning(self.kind, is_string=True)


def encoded(place: str, value: Any) -> String | Image | None:
    """None if ``value`` is of none of these types. ``place`` begins an error's message."""
    if isinstance(value, str):
        fix = "Log a part of it, such as text[:10_000]."
        return _string(place, "text", value, limits.TEXT_BYTES, fix)
    if is_instance(value, "pandas", "DataFrame"):
        return _data_frame(place, value)
    if is_pil_image(value):
        _check_pixels(place, value.width, value.height, "Shrink it with .thumbnail().")
        if value.mode in ("I", "F"):  # PNG cannot hold these
            return Image(np.asarray(value))
        return String("image", 4 * value.width * value.height, partial(_png, value.copy()))
    return _figure(place, figure) if (figure := figure_of(value)) else None


def table(place: str, columns: Iterable[object], rows: Iterable[Sequence[object]]) -> String:
    fix = "Log fewer rows, as with .head(1000), or shorter texts."
    return _string(place, "table", media.table_json(columns, rows), limits.TABLE_BYTES, fix)


def check_cells(place: str, cells: int) -> None:
    if cells > limits.TABLE_CELLS:
        raise ValueError(
            f"{place} has {cells:,} cells, over the limit of {limits.TABLE_CELLS:,} for a table. "
            "Log fewer rows, as with .head(1000)."
        )


def _string(place: str, kind: Kind, text: str, limit: int, fix: str) -> String:
    if len(text) > limit or (nbytes := len((valid := names.valid(text)).encode())) > limit:
        raise ValueError(
            f"{place} is over the limit of {limit // limits.MIB} MiB for a {kind}. {fix}"
        )
    return String(kind, nbytes, lambda: valid)


def _data_frame(place: str, frame: Any) -> String:
    check_cells(place, max(frame.size, len(frame)))
    if frame.index.name or not frame.index.equals(frame.reset_index(drop=True).index):
        frame = frame.reset_index(allow_duplicates=True)
    headings = (
        "/".join(filter(None, map(str, each))) if isinstance(each, tuple) else each
        for each in frame.columns
    )
    columns = (_cells(frame.iloc[:, at]) for at in range(frame.shape[1]))
    return table(place, headings, zip(*columns, strict=True))


def _cells(column: Any) -> list[object]:
    if column.dtype in (np.float16, np.float32):  # 0.1, and not 0.10000000149011612
        return list(map(float, column.to_numpy().astype(str)))
    return [
        None if missing else cell.item() if _is_one_number(cell) else cell
        for cell, missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]


def _is_one_number(cell: object) -> bool:
    """As a column holds that was made of JAX's scalars."""
    return getattr(cell, "shape", None) == ()


def _figure(place: str, figure: Any) -> String:
    import matplotlib
    import PIL.Image

    asked = matplotlib.rcParams["savefig.dpi"]
    width, height = figure.get_size_inches() * (figure.dpi if asked == "figure" else asked)
    _check_pixels(place, round(width), round(height), "Lower its dpi or its figsize.")
    figure.savefig(drawn := io.BytesIO(), format="tiff")  # which is not compressed
    return String("image", drawn.getbuffer().nbytes, lambda: _png(PIL.Image.open(drawn)))


def _check_pixels(place: str, width: int, height: int, fix: str) -> None:
    if not width * height:
        raise ValueError(f"{place} is {width} × {height} pixels. Log a picture that has some.")
    if width * height > limits.IMAGE_PIXELS:
        raise ValueError(
            f"{place} is {width:,} × {height:,} pixels, over the limit of "
            f"{limits.IMAGE_PIXELS:,} for a picture. {fix}"
        )


def _png(picture: Any) -> str:
    if picture.mode not in _PNG_MODES:
        picture = picture.convert("RGBA" if picture.mode[-1] in "Aa" else "RGB")
    picture.save(file := io.BytesIO(), "PNG", compress_level=3)
    return media.data_url(file.getvalue())

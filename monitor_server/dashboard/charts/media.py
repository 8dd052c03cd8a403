"""One step of a text, a table, an image or a video, as the page shows it."""

import base64
import math

import numpy as np
from pydantic import BaseModel, Field
from zlib_ng import zlib_ng

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.media import Gallery
from monitor_core.protocol import media
from monitor_core.protocol.records import Array, Kind, Leaf
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.views import Index, SubjectError, Whole

# For a card, and when it is enlarged.
_IMAGE_PIXELS = 1 << 19, 1 << 24
_VIDEO_PIXELS = 1 << 22, 1 << 24
_OF_A_BATCH = 64, 1024

_NOT_FINITE = 226, 120, 214, 255  # the pink of the heatmaps
_WIDTH_FOR_HEIGHT = 1.7
_GAP = 1


class MediaRequest(BaseModel):
    folder: str
    leaf: Index
    chain: Whole = 0
    step: Whole | None = Field(
        default=None, description="The row is the last at or before it. By default, the newest."
    )
    repeat: Index | None = Field(default=None, description="By default, the step's last.")
    large: bool = Field(default=False, description="Whether to send more of an array's pixels.")


class Pixels(BaseModel):
    """An array as frames of RGBA bytes, with the pictures of a batch in a grid."""

    data: str = Field(description="Compressed with zlib, in base64.")
    frames: int
    height: int
    width: int
    fps: float | None
    shape: tuple[int, ...] = Field(description="Of the array.")
    shown: int = Field(description="How many of the batch are in the grid.")
    batch: int
    stride: int = Field(description="One pixel in so many is shown, down and across.")
    stretch: tuple[float, float] | None = Field(
        description="The values of black and white, unless those are the usual ones."
    )
    non_finite: bool


class Media(BaseModel):
    kind: Kind
    step: int
    first: int
    previous: int
    next: int
    last: int
    repeats: int = Field(description="How many rows this step has.")
    text: str | None = Field(default=None, description="Or a table's JSON, or a picture's URL.")
    pixels: Pixels | None = None


def shown(
    series: CurrentSeries, asked: MediaRequest, known: dict[object, Gallery] | None = None
) -> Media:
    """It blocks. ``known`` saves reading the steps again, for as long as the series is the same."""
    leaves = series.layout.leaves
    if asked.leaf >= len(leaves) or (kind := leaves[asked.leaf].kind) is None:
        raise SubjectError("This series has no such text, table, image or video.")
    known, key = {} if known is None else known, (asked.leaf, asked.chain)
    gallery = known[key] = known.get(key) or Gallery.of(series, *key)
    steps, starts, counts = np.unique(gallery.steps, return_index=True, return_counts=True)
    if not len(steps):
        raise SubjectError("No rows here. Try another chain.")
    after = len(steps) if asked.step is None else int(np.searchsorted(steps, asked.step, "right"))
    at = max(after - 1, 0)
    first, previous, step, later, last = steps.take(
        [0, at - 1, at, at + 1, len(steps)], mode="clip"
    )
    repeat = counts[at] - 1 if asked.repeat is None else min(asked.repeat, counts[at] - 1)
    leaf, value = gallery.read(series, starts[at] + repeat)
    if leaf.is_string and kind == "image" and not media.is_data_url(value.item()):
        raise SubjectError("This picture is not a PNG, a JPEG or a GIF.")
    return Media(
        kind=kind,
        step=step,
        first=first,
        previous=previous,
        next=later,
        last=last,
        repeats=counts[at],
        text=value.item() if leaf.is_string else None,
        pixels=None if leaf.is_string else _pixels(leaf, value, asked.large),
    )


def _pixels(leaf: Leaf, value: Array, large: bool) -> Pixels:
    value, is_video = values.real(value), leaf.kind == "video"
    planes = value[..., np.newaxis]
    if leaf.channel_axis is not None:
        planes = np.moveaxis(value, leaf.channel_axis, -1)
    if not planes.size or planes.shape[-1] not in (1, 3, 4):
        raise SubjectError(f"The shape {list(leaf.shape)} is not that of a picture.")
    batch = planes.reshape(-1, planes.shape[-4] if is_video else 1, *planes.shape[-3:])
    part, most = batch[: _OF_A_BATCH[large]], (_VIDEO_PIXELS if is_video else _IMAGE_PIXELS)[large]
    stride = 1
    while part[:, :, ::stride, ::stride, 0].size > most:
        stride += 1
    usual = (0, 1) if leaf.dtype.startswith(("float", "bool")) else (0, 255)
    scale, part = _scale(leaf, value, usual), part[:, :, ::stride, ::stride]
    grid = _grid(_colours(part, *scale))
    return Pixels(
        data=base64.b64encode(zlib_ng.compress(grid.tobytes(), 2)).decode(),
        frames=grid.shape[0],
        height=grid.shape[1],
        width=grid.shape[2],
        fps=leaf.fps,
        shape=leaf.shape,
        shown=len(part),
        batch=len(batch),
        stride=stride,
        stretch=None if scale == usual else scale,
        non_finite=not np.isfinite(part).all(),
    )


def _scale(leaf: Leaf, value: Array, usual: tuple[float, float]) -> tuple[float, float]:
    """The values of black and white. A dim picture stays dim, as in ``imageRange`` on the page."""
    low, high = (float(end[0]) for end in values.finite_range(value[np.newaxis], "real"))
    if leaf.dtype == "uint8" or math.isnan(low):
        return usual
    fitting = (each for each in ((0, 1), (-1, 1), usual) if each[0] <= low and high <= each[1])
    return next(fitting, (low, high))


def _colours(planes: Array, black: float, white: float) -> Array:
    """Bytes with four channels."""
    colours = np.full((*planes.shape[:-1], 4), 255, np.uint8)
    if planes.dtype == np.uint8 and white == 255:
        colours[..., : max(planes.shape[-1], 3)] = planes
        return colours
    for at in np.ndindex(planes.shape[:2]):
        picture, given = colours[at], planes[at]
        with np.errstate(all="ignore"):  # halved, so that a huge range does not overflow
            shares = (given.astype(float) / 2 - black / 2) / (white / 2 - black / 2)
        picture[..., : max(given.shape[-1], 3)] = np.rint(255 * np.nan_to_num(shares).clip(0, 1))
        picture[~np.isfinite(given).all(-1)] = _NOT_FINITE
    return colours


def _grid(batch: Array) -> Array:
    """From the axes batch, frame, down, across and channel to the last four, with clear gaps."""
    count, frames, height, width, channels = batch.shape
    rows = min(max(round(math.sqrt(count * width / (height * _WIDTH_FOR_HEIGHT))), 1), count)
    columns = -(-count // rows)
    rows = -(-count // columns)
    cells = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, _GAP), (0, _GAP), (0, 0)])
    grid = cells.reshape(rows, columns, *cells.shape[1:]).transpose(2, 0, 3, 1, 4, 5)
    return grid.reshape(frames, rows * (height + _GAP), -1, channels)[:, :-_GAP, :-_GAP]

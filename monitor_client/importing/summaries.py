"""One of TensorBoard's summaries as rows. Each kind comes in an old form, and as a tensor."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, get_args

import numpy as np
from pydantic import JsonValue

from monitor_core import extras
from monitor_core.protocol import limits, media
from monitor_core.protocol.records import Array, Leaf, Series, StoredDtype

with extras.needed("tensorboard"):
    from tensorboard.compat.proto.types_pb2 import DT_FLOAT
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
    from tensorboard.util.tensor_util import make_ndarray

from google.protobuf.message import DecodeError

_PLUGINS = ("", "scalars", "histograms", "images", "text", "tensor")
_BINS = 64
_FLOAT = struct.Struct("<f")
_EXACT = 2**53

SCALAR = (Leaf(path="", dtype="float32", shape=()),)
_TEXT, _TABLE, _IMAGE = (
    (Leaf(path="", dtype="string", shape=(), kind=kind),) for kind in ("text", "table", "image")
)
_HISTOGRAM = (
    Leaf(path="histogram", dtype="float64", shape=(_BINS,)),
    Leaf(path="min", dtype="float64", shape=()),
    Leaf(path="max", dtype="float64", shape=()),
)

Row = tuple[str, tuple[Leaf, ...], tuple[Any, ...]]
"""The name of its series, its leaves, and their values."""


class UnsupportedError(Exception):
    """A summary has no form as a row. The message is a word or two on why."""


def series(name: str, leaves: tuple[Leaf, ...]) -> Series:
    if not 0 < len(name) <= limits.NAME_CHARS:
        raise UnsupportedError(f"a name takes 1 to {limits.NAME_CHARS} characters")
    return Series(name=name, leaves=leaves)


def one_float(tensor: Any) -> float | None:
    """The value of the usual scalar, far sooner than through NumPy. None for any other tensor."""
    if tensor.dtype != DT_FLOAT or tensor.tensor_shape.dim:
        return None
    if len(content := tensor.tensor_content) == _FLOAT.size:
        return float(_FLOAT.unpack(content)[0])
    return float(tensor.float_val[0]) if len(tensor.float_val) == 1 else None


def rows(value: Any, plugin: str) -> list[Row]:
    try:
        return list(_rows(value, plugin))
    except (ValueError, TypeError, IndexError, KeyError):
        raise UnsupportedError("malformed") from None


def _rows(value: Any, plugin: str) -> Iterator[Row]:
    tag, form = value.tag, value.WhichOneof("value")
    if form == "simple_value":
        yield tag, SCALAR, (value.simple_value,)
    elif form == "histo":
        old = value.histo
        edges = np.clip([old.min, *old.bucket_limit], old.min, old.max)
        yield tag, _HISTOGRAM, _rebinned(edges, np.array(old.bucket))
    elif form == "image":
        yield tag, _IMAGE, (media.data_url(value.image.encoded_image_string),)
    elif form != "tensor" or plugin not in _PLUGINS:
        raise UnsupportedError(plugin or form)
    elif plugin == "histograms":
        left, right, counts = make_ndarray(value.tensor).reshape(-1, 3).astype(float).T
        yield tag, _HISTOGRAM, _rebinned(np.append(left[:1], right), counts)
    elif plugin == "images":  # after their width and height
        for at, picture in enumerate(value.tensor.string_val[2:]):
            yield f"{tag}/{at}" if at else tag, _IMAGE, (media.data_url(picture),)
    elif (array := make_ndarray(value.tensor)).dtype == object:
        yield tag.removesuffix("/text_summary"), *_text(array)
    elif array.dtype.name in get_args(StoredDtype):
        array = array.reshape(()) if plugin == "scalars" else array
        yield tag, _array(array.dtype.name, array.shape), (array,)
    else:
        raise UnsupportedError(array.dtype.name)


@lru_cache(maxsize=256)
def _array(dtype: StoredDtype, shape: tuple[int, ...]) -> tuple[Leaf, ...]:
    return (Leaf(path="", dtype=dtype, shape=shape),)


def _text(array: Array) -> tuple[tuple[Leaf, ...], tuple[str]]:
    """TensorBoard shows two axes of text as a table."""
    if sum(map(len, array.flat)) + array.size > limits.TEXT_BYTES:
        raise UnsupportedError(f"text of over {limits.TEXT_BYTES // limits.MIB} MiB")
    texts = [each.decode(errors="backslashreplace") for each in array.flat]
    if array.ndim != 2:
        return _TEXT, ("\n".join(texts),)
    cells = np.array(texts, object).reshape(array.shape)
    return _TABLE, (media.table_json(range(array.shape[1]), cells.tolist()),)


def _rebinned(edges: Array, counts: Array) -> tuple[Array, float, float]:
    """In equal bins, as if each bucket's values were spread evenly. The total stays the same."""
    if not len(filled := np.flatnonzero(counts)):
        return np.zeros(_BINS), 0.0, 0.0
    edges, counts = edges[filled[0] : filled[-1] + 2], counts[filled[0] : filled[-1] + 1]
    below = np.append(0, np.cumsum(counts))
    with np.errstate(all="ignore"):
        new = np.interp(np.linspace(edges[0], edges[-1], _BINS + 1), edges, below)
    new[0], new[-1] = 0, below[-1]
    return np.diff(new.round() if (below == below.round()).all() else new), edges[0], edges[-1]


def settings(value: Any) -> dict[str, JsonValue]:
    """Those of the hparams plugin, which writes every number as a float."""
    try:
        data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
    except DecodeError:
        raise UnsupportedError("malformed") from None
    found = {}
    for name, given in sorted(data.session_start_info.hparams.items()):
        form = given.WhichOneof("kind")
        own = getattr(given, form) if form not in (None, "null_value") else None
        is_whole = isinstance(own, float) and own.is_integer() and abs(own) < _EXACT
        found[name] = int(own) if is_whole else own  # type: ignore[arg-type]
    return found

"""``Image`` and ``Video``, which say what an array is."""

import math
import sys
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.recording.packed import Meaning
from monitor_core.protocol import limits
from monitor_core.protocol.media import picture_size


class Pictures:
    """A pytree with one leaf, so that a jitted step may return it."""

    array: Any
    meaning: Meaning
    _axes: ClassVar[int]
    """Besides those of the channels and of a batch."""
    _most_pixels: ClassVar[int]
    _shapes: ClassVar[str]

    def tree_flatten(self) -> tuple[tuple[Any], Meaning]:
        return (self.array,), self.meaning

    @classmethod
    def tree_unflatten(cls, meaning: Meaning, leaves: tuple[Any]) -> Self:
        made = object.__new__(cls)
        (made.array,), made.meaning = leaves, meaning
        return made

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.array!r})"

    def check(self) -> None:
        """Also when it is recorded, since a transformation may have changed its array."""
        name, shape = f"{type(self).__name__}()", np.shape(self.array)
        channel_axis = self.meaning.channel_axis
        if (
            len(shape) < self._axes + (channel_axis is not None)
            or 0 in shape
            or (channel_axis and shape[channel_axis] not in (1, 3, 4))
            or (not channel_axis and len(shape) > self._axes and shape[-1] == 2)
        ):
            raise ValueError(
                f"{name}: the array has shape {shape}. Pass {self._shapes}, with 1, 3 or 4 "
                "channels. Further leading axes are a batch."
            )
        if (pixels := math.prod(picture_size(shape, channel_axis))) > self._most_pixels:
            raise ValueError(
                f"{name}: the shape {shape} has {pixels:,} pixels, over the limit of "
                f"{self._most_pixels:,}. Take a part of it, or every other pixel."
            )

    def _take(self, array: Any, kind: Literal["image", "video"], fps: float | None) -> None:
        name = f"{type(self).__name__}()"
        if isinstance(array, list | tuple) and array:
            array = stacked(name, array)
        elif hasattr(array, "__array__") and not isinstance(array, jax.Array | np.ndarray):
            array = np.asarray(array)
        real = (np.integer, np.floating, np.bool_)
        if not (hasattr(array, "shape") and any(jnp.issubdtype(array.dtype, t) for t in real)):
            what = f"has dtype {array.dtype}" if hasattr(array, "dtype") else _named(array)
            raise TypeError(
                f"{name}: the value {what}. Pass an array of real numbers. For a file, read it "
                "first, as with PIL.Image.open(path)."
            )
        self.array, self.meaning = array, Meaning(kind, self._channel_axis(array.shape), fps)
        self.check()

    def _channel_axis(self, shape: tuple[int, ...]) -> Literal[-1, -3] | None:
        """Four planes alone are four grey pictures more often than they are one with alpha."""
        if len(shape) <= self._axes:
            return None
        if shape[-1] in (1, 3, 4):
            return -1
        return -3 if shape[-3] in (1, 3) or (shape[-3] == 4 and len(shape) > 3) else None


@jax.tree_util.register_pytree_node_class
class Image(Pictures):
    """Says that an array is a picture, or a batch of them, for ``log`` or ``snapshot``.

    It works in compiled code too, and the array is stored as it is. Floats from 0 to 1 and integers
    from 0 to 255 are drawn from black to white. Other values are stretched, and the page says so.

    >>> import jax.numpy as jnp, monitor_client as mc
    >>> mc.log({"digits": mc.Image(jnp.zeros((8, 1, 28, 28)))}, step=0)

    Args:
        array: ``(height, width)``, or with 1, 3 or 4 channels last or first. Further leading axes
            are a batch. For ``log``, it may also be a PIL image or a Matplotlib figure.
    """

    _axes, _most_pixels = 2, limits.IMAGE_PIXELS
    _shapes = "(height, width), (height, width, channels) or (channels, height, width)"

    def __init__(self, array: Any) -> None:
        if is_pil_image(array) or figure_of(array):
            self.array, self.meaning = array, Meaning("image", is_string=True)
        else:
            self._take(array, "image", None)


@jax.tree_util.register_pytree_node_class
class Video(Pictures):
    """Says that an array is the frames of a video, for ``log`` or ``snapshot``.

    It works in compiled code too, and its values are stored and drawn as those of an ``Image``.

    >>> import jax.numpy as jnp, monitor_client as mc
    >>> mc.log({"rollout": mc.Video(jnp.zeros((50, 64, 64, 3)), fps=25)}, step=0)

    Args:
        array: ``(frames, height, width)``, or with 1, 3 or 4 channels last or before the height.
            A list of frames is stacked. Further leading axes are a batch, which plays side by side.
        fps: Frames a second.
    """

    _axes, _most_pixels = 3, limits.VIDEO_PIXELS
    _shapes = "(frames, height, width, channels) or (frames, channels, height, width)"

    def __init__(self, array: Any, fps: float = 4) -> None:
        fix = f"Video(): fps must be a Python number above 0, such as 25, not {fps!r}."
        if isinstance(fps, bool) or not isinstance(fps, Real):
            raise TypeError(fix)
        if not 0 < fps < math.inf:
            raise ValueError(fix)
        self._take(array, "video", float(fps))

    def check(self) -> None:
        super().check()
        frames = self.array.shape[-3 if self.meaning.channel_axis is None else -4]
        if frames > limits.VIDEO_FRAMES:
            raise ValueError(
                f"Video(): it has {frames:,} frames, over the limit of {limits.VIDEO_FRAMES:,}. "
                "Take every other frame, as with frames[::2]."
            )


def stacked(call: str, arrays: list[Any] | tuple[Any, ...]) -> Any:
    on_device = any(isinstance(each, jax.Array) for each in arrays)
    try:
        return jnp.stack(arrays) if on_device else np.array(arrays)
    except (TypeError, ValueError):
        raise ValueError(f"{call}: the list must hold arrays that all have one shape.") from None


def _named(value: object) -> str:
    return f"is a {type(value).__name__}"


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing ``module``: whoever has such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pil_image(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def figure_of(value: Any) -> Any:
    """A Matplotlib figure, or that of ``pyplot``, of axes or of a seaborn grid. Otherwise None."""
    if "matplotlib.figure" not in sys.modules:
        return None
    if value is sys.modules.get("matplotlib.pyplot", sys):
        return value.gcf()
    found = getattr(value, "figure", None)
    return found if is_instance(found, "matplotlib.figure", "Figure") else None

"""Hears of each compilation through ``jax.monitoring``. It never imports JAX.

JAX calls the listeners on the thread that waits for the compiler, and for nothing else. So a loop
that compiles nothing pays nothing.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from monitor_core import interrupts, names

WAITING = 4_096
"""How many may wait for a run to take them."""

_PREFIX, _LAST_STAGE = "/jax/core/compile/", "/jax/core/compile/backend_compile_duration"
_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "lax", "nn", "random", "scipy.special", "image")
_CONTROL_FLOW = {"scan", "while", "cond", "map", "switch"}
"""Called outside ``jit``, these compile the user's own code."""


class Compiled(NamedTuple):
    wall_time: float
    """When it ended."""
    function: str
    seconds: float
    is_operation: bool
    """Whether it is one of JAX's own functions, or of ours, called eagerly."""
    is_wrapped: bool
    changed: str


class _Thread(threading.local):
    depth = 0
    """Tracing a function traces those that it calls."""
    seconds = 0.0
    """Of the stages so far of its next compilation."""


_thread = _Thread()
_under_way: dict[int, tuple[float, str]] = {}
_sink: Callable[[Compiled], None] | None = None
explain: Callable[[str], str | None] = lambda function: None
"""Says which arguments of a function have changed, or None if we do not wrap it."""


def listen(sink: Callable[[Compiled], None]) -> None:
    """It does nothing until the program has imported JAX, and nothing a second time."""
    global _sink
    if _sink is None and (monitoring := sys.modules.get("jax.monitoring")):
        _sink = sink
        monitoring.register_scalar_listener(_on_start)
        monitoring.register_event_duration_secs_listener(_on_end)


def under_way(seconds: float) -> str | None:
    """A function that JAX has been tracing, lowering or compiling for so long."""
    long_ago = time.time() - seconds
    return next((name for began, name in _under_way.copy().values() if began < long_ago), None)


def _on_start(event: str, value: float, fun_name: str = "", **_: object) -> None:
    if event.startswith(_PREFIX):
        if not _thread.depth:
            _under_way[threading.get_ident()] = time.time(), _name(fun_name)
        _thread.depth += 1


def _on_end(event: str, duration_secs: float, fun_name: str = "", **_: object) -> None:
    if not event.startswith(_PREFIX):
        return
    seconds = max(duration_secs, 0.0)
    _thread.depth = max(_thread.depth - 1, 0)
    if not _thread.depth:
        _under_way.pop(threading.get_ident(), None)
        is_first_stage = "trace" in event
        seconds = _thread.seconds = seconds + (0 if is_first_stage else _thread.seconds)
        if event == _LAST_STAGE:
            _thread.seconds = 0.0
    if event == _LAST_STAGE and _sink:
        name, changed = _name(fun_name), None
        is_operation = name.strip("_") in _operations() or name.startswith("jax_monitor")
        with interrupts.suppress(Exception):  # it would be raised by the user's call
            changed = None if is_operation else explain(name)
        is_wrapped = changed is not None
        _sink(Compiled(time.time(), name, seconds, is_operation, is_wrapped, changed or ""))


def _name(fun_name: str) -> str:
    is_wrapped = fun_name.startswith("jit(") and fun_name.endswith(")")
    return names.valid(fun_name[len("jit(") : -1] if is_wrapped else fun_name)


@functools.cache
def _operations() -> frozenset[str]:
    modules = (sys.modules.get(f"jax.{name}") for name in _MODULES)
    found = {name.removesuffix("_p") for module in filter(None, modules) for name in dir(module)}
    found |= {f"threefry_{name}" for name in ("seed", "split", "fold_in")} | {"multi_slice"}
    return frozenset(found - _CONTROL_FLOW)

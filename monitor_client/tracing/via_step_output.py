"""Rows that leave a jitted step as one more output of it.

The step is jitted again, with the same static arguments, donation and shardings, so Python does no
work for each array. It packs its small rows at every call, kept or not, and the writer's thread
sorts that out. Larger rows still take a callback on a CPU. On an accelerator, where the host would
wait for the branch around it, they are outputs of their own, which are read only if they are kept.
"""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, primitives
from jax.sharding import AbstractMesh

from monitor_client import notices, runtime
from monitor_client.lifecycle import active
from monitor_client.recording.packed import KEEP, WORD_BYTES, CallSite
from monitor_client.tracing import (
    bundles,
    equinox_internals,
    flax_internals,
    jax_internals,
    jit_options,
    packing,
    sites,
    staging,
    via_loop_buffer,
)
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import Code, Values
from monitor_client.tracing.jit_options import Arguments
from monitor_client.tracing.row_buffer import same_everywhere
from monitor_client.tracing.walker import Walker, unmarked
from monitor_core import interrupts
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array

# Of one call's rows. Larger ones take a callback, on the steps that keep them.
_SELDOM_KEPT_BYTES = 16 * KIB
_ALWAYS_KEPT_BYTES = MIB
_ACCELERATOR_BYTES = 4 * MIB

_OF_OUTPUTS = frozenset({"out_info", "output_shardings", "output_formats"})
# So that wrapping the same function again compiles nothing.
_with_rows: weakref.WeakKeyDictionary[Any, "_JitsWithRows"] = weakref.WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Rows:
    lines: Any
    site: CallSite = field(metadata={"static": True})

    @property
    def is_apart(self) -> bool:
        """Whether they are too large to read unless they are kept."""
        return not self.site.always_kept and self.lines.size * WORD_BYTES > _SELDOM_KEPT_BYTES


_Gathered: TypeAlias = tuple[_Rows, ...]


@jax.tree_util.register_static
class _RowLayout:
    """The layout of those outputs. It is static, so each compiled step returns its own.

    The first has the small rows, and the word ``KEEP`` of each line that is in another.
    """

    def __init__(self, made: _Gathered) -> None:
        self._made = [(each.site, len(each.lines), each.is_apart) for each in made]
        self.sites: Sequence[CallSite] = [p for each in made for p in bundles.members(each.site)]
        self.keys = frozenset(site.key for site in self.sites)
        self._ends = np.cumsum([len(m.lines) if m.is_apart else m.lines.size for m in made])
        self.nbytes = sum(each.lines.size for each in made) * WORD_BYTES

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        parts = np.split(np.array([call[0] for call in calls]), self._ends[:-1], axis=1)
        found, others = [], itertools.count()
        for (site, lanes, is_apart), part in zip(self._made, parts, strict=True):
            if is_apart:
                lines, own = np.zeros((len(calls), lanes, site.words), np.uint32), next(others)
                for at in np.flatnonzero(part.any(axis=1)):
                    lines[at] = calls[at][1].item().read(own)
            else:
                lines = part.reshape(len(calls), -1, site.words)
            found += bundles.split(site, lines)
        return found


class _OnDevice:
    """Arrays that NumPy takes for one object, so that the backlog leaves them where they are."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = arrays

    def read(self, index: int) -> Array:
        with runtime.transfers_allowed():
            return np.asarray(self._arrays[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        (holder := np.empty((), object))[()] = self
        return holder


def _gather_rows(code: Code, on_cpu: bool) -> tuple[Values, _RowLayout | None, Any]:
    """Runs a jaxpr without arguments. Returns its outputs, and the layout and words of its rows."""
    uses = list(_uses(code, True, on_cpu))
    # Calls under one name must keep their order, so they all go the same way.
    keys = {site.key for site, _ in uses} - {site.key for site, fits in uses if not fits}
    outputs, made = _Gatherer(keys).run(code, ())
    if not made:
        return outputs, None, None
    whole = [(packing.whole(each.lines), each.is_apart) for each in made]
    first = [lines[:, KEEP] if is_apart else lines.ravel() for lines, is_apart in whole]
    others = [lines for lines, is_apart in whole if is_apart]
    return outputs, _RowLayout(made), (jnp.concatenate(first), *others)


def _uses(code: Code, reachable: bool, on_cpu: bool) -> Iterator[tuple[CallSite, bool]]:
    """Each call's site, and whether its rows can leave as an output."""
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            site = eqn.params["site"]
            size = eqn.invars[2].aval.size * site.words * WORD_BYTES  # type: ignore[union-attr]
            most = _ALWAYS_KEPT_BYTES if site.always_kept else _SELDOM_KEPT_BYTES
            yield site, reachable and 0 < size <= (most if on_cpu else _ACCELERATOR_BYTES)
        elif eqn.effects:
            known = eqn.primitive in (
                *jax_internals.CALLS,
                primitives.cond_p,
            ) or jax_internals.is_shard_map(eqn)
            enterable = known and sites.is_plain(eqn) and not jax_internals.is_recomputation(eqn)
            for jaxpr in jax_internals.inner_jaxprs(unmarked(eqn)[1]):
                yield from _uses(jaxpr, reachable and enterable, on_cpu)


class _Gatherer(Walker[_Gathered]):
    def __init__(self, keys: set[tuple[bool, str]]) -> None:
        self._keys = keys

    def enters(self, eqn: JaxprEqn) -> bool:
        return any(site.key in self._keys for site in sites.call_sites(eqn))

    def equation(
        self, eqn: JaxprEqn, operands: Values, state: _Gathered, ranges: frozenset[Var]
    ) -> tuple[Values, _Gathered]:
        if not self.enters(eqn):
            return self.operation(eqn, operands, state)
        if eqn.primitive is emit_p:
            step, chain, keep, *leaves = operands
            lines = packing.pack(step, chain, keep, leaves, eqn.params["numbered"])
            return [], (*state, _Rows(same_everywhere(lines), eqn.params["site"]))
        bodies = [partial(self.run, body, ()) for body in jax_internals.bodies(eqn)]
        if eqn.primitive is primitives.cond_p:
            outputs, made = _switch(operands[0], bodies, operands[1:])
        elif jax_internals.is_shard_map(eqn):
            outputs, made = jax_internals.shard_map_with_extras(eqn, bodies[0], operands)
        elif eqn.primitive is primitives.jit_p and any(map(any, jax_internals.jit_shardings(eqn))):
            given, wanted = jax_internals.jit_shardings(eqn)
            sharded = jax.jit(bodies[0], in_shardings=tuple(given), out_shardings=(wanted, None))
            outputs, made = sharded(*operands)
        else:
            outputs, made = bodies[0](*operands)
        return outputs, state + made


def _switch(index: Any, bodies: list[Any], operands: Values) -> tuple[Values, _Gathered]:
    """Each branch gives blank lines, which keep nothing, for those of the others."""
    shapes = [jax.eval_shape(body, *operands)[1] for body in bodies]

    def branch(taken: int, *operands: Any) -> tuple[Values, _Gathered]:
        outputs, own = bodies[taken](*operands)
        blank = partial(jax.tree.map, lambda lines: jnp.zeros(lines.shape, lines.dtype))
        made = [own if at == taken else blank(each) for at, each in enumerate(shapes)]
        return outputs, sum(made, ())

    return lax.switch(index, [partial(branch, at) for at in range(len(bodies))], *operands)  # type: ignore[no-any-return]


def wrap_jitted(fn: Any) -> Any:
    """What to call in place of ``fn`` outside a trace, or None if ``fn`` is not jitted."""
    if isinstance(fn, jax_internals.JITTED):
        return _Step(fn)
    if type(fn) is functools.partial and (inner := wrap_jitted(fn.func)) is not None:
        return functools.partial(inner, *fn.args, **fn.keywords)
    if isinstance(fn, types.MethodType) and (inner := wrap_jitted(fn.__func__)) is not None:
        return types.MethodType(inner, fn.__self__)
    # These take their arguments apart, and then call a jax.jit.
    return flax_internals.with_inner_jit(fn, _Step) or equinox_internals.with_inner_jit(fn, _Step)


class _Step:
    """Stands for a ``jax.jit``, and runs the one that also returns its rows."""

    def __init__(self, fn: Any) -> None:
        self._fn = fn
        self._jits = _with_rows.get(fn) or _with_rows.setdefault(fn, _JitsWithRows(fn))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax_internals.is_tracing() or (jitted := self._jits.of_call(args, kwargs)) is None:
            return self._fn(*args, **kwargs)
        return _without_rows(*jitted(*args, **kwargs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax_internals.is_tracing() or (jitted := self._jits.of_call(args, kwargs)) is None:
            return self._fn.trace(*args, **kwargs)
        return _Stage(jitted.trace(*args, **kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        self._fn.clear_cache()
        self._jits.clear()


class _Stage:
    """Stands for JAX's ``Traced``, ``Lowered`` or ``Compiled``, and hides the output of rows."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _without_rows(*self._stage(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stage"), name)
        if name in ("lower", "compile"):
            return functools.partial(_next_stage, found)
        if name == "out_tree":
            return found.children()[0]
        return found[0] if name in _OF_OUTPUTS else found


def _next_stage(advance: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Stage:
    if jax_internals.is_export(kwargs):  # it would keep the extra output
        raise ValueError(
            "jax.export cannot take a function that records. Export it with JAX_MONITOR_DISABLED=1."
        )
    return _Stage(advance(*args, **kwargs))


def _without_rows(result: Any, layout: _RowLayout | None, words: Any) -> Any:
    """The step's own result. Its rows are put aside for the writer's thread."""
    if layout is not None:
        values = (words[0], _OnDevice(words[1:])) if words[1:] else words
        active.defer(layout, values, words)
    return result


def _is_on_cpu(arguments: Any) -> bool:
    """Whether a call with these will run there. A wrong guess costs only time."""
    shardings = {getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments)}
    placed = (each for each in shardings if not isinstance(getattr(each, "mesh", 0), AbstractMesh))
    devices = [device for each in placed for device in getattr(each, "device_set", ())]
    return all(each.platform == "cpu" for each in devices or jax.devices())


class _JitsWithRows:
    """Each returns a jitted function's result, and the layout and words of its rows."""

    def __init__(self, fn: Any) -> None:
        self._fn: Callable[[], Any] = weakref.ref(fn)  # or _with_rows would never let go of it
        self._name, self._warn = getattr(fn, "__name__", "its function"), notices.Once()
        self._arguments: dict[Any, tuple[Arguments, Arguments]] = {}
        self._jits: dict[Any, Any] = {}
        """By a call's count of arguments and its keywords, and if need be by their structure."""

    def clear(self) -> None:
        self._jits.clear()

    def of_call(self, args: Any, kwargs: Any) -> Any:
        """None if there can be none."""
        if (call := (len(args), *kwargs)) in self._jits:
            return self._jits[call]
        if call not in self._arguments:
            self._fn().trace(*args, **kwargs)  # the user's own errors come from here
            self._arguments[call] = jit_options.static_and_traced(self._fn(), args, kwargs)
        static, traced = self._arguments[call]
        trees: list[Any] = list(map(jax.tree.structure, traced.of(args, kwargs)))
        if (key := (call, *trees, *static.of(args, kwargs))) in self._jits:
            return self._jits[key]
        self._fn().trace(*args, **kwargs)
        jitted, sharded = self._jit(static, args, kwargs)
        holds_for_all = not sharded and all(tree.num_leaves for tree in trees)
        return self._jits.setdefault(call if holds_for_all else key, jitted)

    def _jit(self, static: Arguments, args: Any, kwargs: Any) -> tuple[Any, bool]:
        on_cpu = _is_on_cpu((args, kwargs))
        step = lambda *args, **kwargs: self._run(args, kwargs, on_cpu)
        step.__name__ = step.__qualname__ = self._name
        try:
            options = jit_options.read(self._fn(), static, args, kwargs)
            if sharded := "out_shardings" in options:
                options["out_shardings"] = options["out_shardings"], None, None
            return jax.jit(step, **options), sharded
        except Exception as error:
            self._give_up(error)
            return None, False

    def _run(self, args: Any, kwargs: Any, on_cpu: bool) -> Any:
        code, rebuild = staging.trace(lambda: self._fn()(*args, **kwargs))
        if not code.effects:
            self._warn("idle", f"buffered() has no effect on {self._name}, which records nothing.")
        marked = via_loop_buffer.mark(code)
        # Across hosts, the output would have to be gathered on one of them at every step.
        if sites.records(code) and runtime.process_count() == 1:
            try:
                gathered, unflatten = staging.trace(lambda: _gather_rows(marked, on_cpu))
            except Exception as error:
                self._give_up(error)
            else:
                outputs, layout, words = unflatten(jaxpr_as_fun(gathered)())
                return rebuild(outputs), layout, words
        return rebuild(jaxpr_as_fun(marked)()), None, None

    def _give_up(self, error: Exception) -> None:
        if interrupts.raised(error):
            raise error
        self._warn(
            "unfit",
            f"buffered() cannot go around the jit of {self._name}, so it records the same rows "
            f"unbuffered. Put it inside: jax.jit(mc.buffered(...)). The cause: {error}",
        )

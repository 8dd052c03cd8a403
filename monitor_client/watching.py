"""``watch`` records the carry of a loop in code that cannot be edited.

It traces the function to a jaxpr, finds the outermost loops there and chooses one. Then it rebuilds
the function with a ``snapshot`` at the end of that loop's body, and buffers it.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from monitor_client import notices
from monitor_client.tracing import arguments, calls, jax_internals, staging
from monitor_client.tracing.jax_internals import CUSTOM_DERIVATIVES, Code, ScanForm, Values
from monitor_client.tracing.via_loop_buffer import mark
from monitor_client.tracing.walker import REMEMBERED, Loop, Walker, unmarked
from monitor_core import settings
from monitor_core.interrupts import suppress

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_SUPPOSED_ITERATIONS = 1_000  # of a while, when loops are compared
_LEAVES_SHOWN = 100
_COPYING = {
    *("convert_element_type", "copy", "reshape", "squeeze", "stop_gradient"),
    *("nonbatchable", "nondifferentiable", "nondifferentiable_backward"),  # Equinox's
}

_Turn = tuple[JaxprEqn, int]
"""An equation, and which of its bodies to enter."""
_Route = tuple[_Turn, ...]
_Labels = dict[Var, str]
_Tap = Callable[[Values, Any, Any, int | None], None]
"""Takes the carry, the step, whether the iteration counts, and the loop's length."""


def watch(
    fn: Callable[_Arguments, _Result],
    name: str = "watch",
    *,
    every: int = 1,
    select: Callable[[tuple[Any, ...]], Any] | None = None,
    loop: int | None = None,
) -> Callable[_Arguments, _Result]:
    """Wraps a function, to record the carry of its outermost loop after every nth iteration.

    For a solver whose source you cannot edit. Without ``select``, it prints which leaf is which.
    ``fn`` is traced and its loops are buffered, as by ``buffered``.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> halve = lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
    >>> float(mc.watch(halve, select=lambda carry: {"x": carry[0]})(jnp.float32(24)))
    0.75

    Args:
        name: The series, and the bar of a loop whose length is known.
        every: Keeps the iterations, counted from 0, that are multiples of this.
        select: Maps the tuple of the carry's leaves to the pytree to record.
        loop: Which loop, if ``fn`` has several side by side. By default, the largest.
    """
    if not callable(fn):
        raise TypeError(
            f"watch() takes a function, not {type(fn).__name__}. "
            "Write watch(fn)(x), not watch(fn(x))."
        )
    if select is not None and not callable(select):
        raise TypeError(f"watch(): select is {select!r}. Pass a function, as in lambda c: c[1].")
    name, stride = arguments.name("watch", name), arguments.every("watch()", every)
    title, warn, printed = getattr(fn, "__name__", "its function"), notices.Once(), set()

    def tap(carry: list[Any], step: Any, counts: Any, length: int | None) -> None:
        try:
            value = select(tuple(carry)) if select else tuple(carry)
        except Exception as error:
            error.add_note(
                f"It came from watch()'s select, which was given a tuple of {len(carry)} leaves. "
                "Leave select out to see what they are."
            )
            raise
        calls.snapshot(name, value, step, every=stride, when=counts)
        if length is not None:
            calls.progress(step, length, name=name)

    tapper = _Tapper(tap, stride, title)

    @functools.wraps(fn, updated=())
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if settings.disabled():
            return fn(*args, **kwargs)
        try:
            with jax.disable_jit(False):
                code, rebuild = staging.trace(lambda: fn(*args, **kwargs))
        except staging.NEEDS_VALUES as error:
            raise TypeError(
                f"watch() could not trace {title}, which needs the value of an array, so its loop "
                "may be Python's. Wrap only the part that you could pass to jax.jit."
            ) from error
        found = list(_loops(code, *_names(fn, args, kwargs, code, rebuild)))
        if not found:
            warn(
                "none",
                f"watch() records nothing, since {title} has no scan, fori_loop or while_loop. If "
                "its loop is Python's, call snapshot() from a function that the loop calls.",
            )
            return rebuild(jaxpr_as_fun(code)())  # type: ignore[no-any-return]
        chosen = _choose(found, loop, title)
        message = _describe(found, chosen, title, select is None, loop is None)
        if message and message not in printed:
            printed.add(message)
            notices.info(message)
        tapped = jax.make_jaxpr(lambda: tapper.run(code, chosen.route)[0])()
        return rebuild(jaxpr_as_fun(mark(tapped))())  # type: ignore[no-any-return]

    return call


def _names(fn: Any, args: Any, kwargs: Any, code: Any, rebuild: Any) -> tuple[list[Any], list[Any]]:
    """What the user calls each of the jaxpr's constants, and each of its outputs."""
    given = {f"args[{n}]": value for n, value in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
    paths = {
        id(leaf): f"{name}{jax.tree_util.keystr(path)}"
        for name, value in given.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }
    tokens = [np.empty(aval.shape, np.dtype([])) for aval in code.out_avals]
    with suppress(Exception):  # a user's pytree may check its leaves
        for path, leaf in jax.tree.leaves_with_path(rebuild(tokens)):
            paths.setdefault(id(leaf), f"result{jax.tree_util.keystr(path)}")
    return [paths.get(id(x)) for x in code.consts], [paths.get(id(x)) for x in tokens]


# Finding the loops, and naming what they carry


@dataclass(frozen=True)
class _FoundLoop:
    eqn: JaxprEqn
    loop: Loop
    route: _Route
    """The equations that lead from the top to the loop. The last is the loop itself."""
    starts: _Labels
    """The names of the user's arguments, by the variables that hold them."""
    ends: _Labels
    """The same for the results."""

    @property
    def work(self) -> int:
        length = self.loop.length
        return _equations(self.eqn) * (_SUPPOSED_ITERATIONS if length is None else length)

    @property
    def title(self) -> str:
        length = self.loop.length
        kind = "a while_loop" if length is None else f"a loop of {length:,} iterations"
        return f"{kind} at {place}" if (place := _place(self.eqn)) else kind

    def carry(self) -> list[str]:
        """A line of text for each leaf of the carry, which helps to tell what it is."""
        body, carry = jax_internals.opened(self.loop.body), self.loop.carry(self.eqn.invars)
        makers = {var: eqn for eqn in body.eqns for var in eqn.outvars}
        made = [_look_up(makers, var) for var in body.outvars[: len(carry)]]
        places = [list(filter(None, map(_place, each))) for each in made]
        lines = []
        for index, (first, last) in enumerate(zip(carry, self.eqn.outvars, strict=False)):
            hints = [f"starts as {label}" for label in _look_up(self.starts, first)]
            hints += [f"ends as {label}" for label in _look_up(self.ends, last)]
            if not hints and places.count(places[index]) == 1:  # a shared place tells nothing
                hints = [f"set at {place}" for place in places[index]]
            shape = f"{last.aval.dtype}{list(last.aval.shape)}"  # type: ignore[attr-defined]
            lines.append(f"{index:>4}  {shape:<18} {', '.join(hints)}".rstrip())
        if len(lines) > _LEAVES_SHOWN:
            lines[_LEAVES_SHOWN:] = [f"      and {len(lines) - _LEAVES_SHOWN:,} more"]
        return lines


def _loops(
    code: Code,
    arguments: Sequence[str | None],
    results: Sequence[str | None],
    route: _Route = (),
) -> Iterator[_FoundLoop]:
    """``arguments`` and ``results`` name the last of the jaxpr's inputs, and its outputs."""
    jaxpr = jax_internals.opened(code)
    starts = _labels(reversed(jax_internals.inputs(code)), reversed(arguments))
    ends = _labels(jaxpr.outvars, results)
    copies = [pair for eqn in jaxpr.eqns for pair in _copies(eqn)]
    for original, copy in copies:
        starts |= _labels([copy], _look_up(starts, original))
    for original, copy in reversed(copies):
        ends |= _labels([original], _look_up(ends, copy))
    for eqn in jaxpr.eqns:
        if loop := Loop.of(eqn):
            yield _FoundLoop(eqn, loop, (*route, (eqn, 0)), starts, ends)
        for branch, body in enumerate(jax_internals.bodies(eqn)):
            operands = [next(iter(_look_up(starts, var)), None) for var in eqn.invars]
            outputs = [ends.get(var) for var in eqn.outvars]
            yield from _loops(body, operands, outputs, (*route, (eqn, branch)))


def _choose(found: list[_FoundLoop], loop: int | None, title: str) -> _FoundLoop:
    if loop is None:
        return max(reversed(found), key=lambda each: each.work)
    if not isinstance(loop, int) or not 0 <= loop < len(found):
        raise ValueError(f"watch(): loop is {loop!r}, but {title} has these:\n{_listing(found)}")
    return found[loop]


def _describe(
    found: list[_FoundLoop], chosen: _FoundLoop, title: str, leaves: bool, others: bool
) -> str:
    parts = []
    if others and len(found) > 1:
        index = next(n for n, each in enumerate(found) if each is chosen)
        parts += [f"watch() takes loop={index}, the largest of those in {title}:", _listing(found)]
    if leaves:
        parts += [
            f"watch() records {chosen.title}. To pick from its carry, pass select=lambda c: c[i]"
        ]
        parts += chosen.carry()
    return "\n".join(parts)


def _listing(found: list[_FoundLoop]) -> str:
    return "\n".join(f"  loop={n}  {each.title}" for n, each in enumerate(found))


def _copies(eqn: JaxprEqn) -> Iterator[tuple[Any, Var]]:
    """The operands that ``eqn`` only copies, each with the output that it becomes."""
    if eqn.primitive.name in _COPYING:
        yield from zip(eqn.invars, eqn.outvars, strict=False)
    for body in map(jax_internals.opened, jax_internals.bodies(eqn)):
        origins = dict(zip(reversed(body.invars), reversed(eqn.invars), strict=False))
        for original, copy in (pair for inner in body.eqns for pair in _copies(inner)):
            origins.update((copy, origin) for origin in _look_up(origins, original))
        for inner, outer in zip(body.outvars, eqn.outvars, strict=True):
            yield from ((origin, outer) for origin in _look_up(origins, inner))


def _place(eqn: JaxprEqn) -> str:
    return os.path.basename(jax_internals.source_line(eqn))


def _labels(atoms: Any, labels: Any) -> _Labels:
    pairs = zip(atoms, labels, strict=False)
    return {atom: label for atom, label in pairs if label and isinstance(atom, Var)}


def _look_up(table: dict[Var, Any], atom: Any) -> list[Any]:
    return [table[atom]] if isinstance(atom, Var) and atom in table else []


def _equations(eqn: JaxprEqn) -> int:
    inside = jax_internals.inner_jaxprs(unmarked(eqn)[1])
    return 1 + sum(_equations(inner) for jaxpr in inside for inner in jaxpr.eqns)


# Rebuilding the function, with a call to record in the loop


class _Counted(NamedTuple):
    going: Any
    step: jax.Array
    carry: Values


class _Tapper(Walker[_Route]):
    """Follows a route down to the loop and rebuilds that, and leaves all else as it is."""

    def __init__(self, tap: _Tap, every: Any, name: str) -> None:
        self._tapped = lru_cache(REMEMBERED)(_TappedLoop(tap, every).build)
        self._notice_derivative = _warn_if_differentiated(name)

    def equation(
        self, eqn: JaxprEqn, operands: Values, route: _Route, ranges: frozenset[Var]
    ) -> tuple[Values, _Route]:
        (target, branch), rest = route[0], route[1:]
        if eqn is not target:
            return self.operation(eqn, operands, route)
        if loop := Loop.of(eqn, ranges):
            return list(self._tapped(loop)(*operands)), route
        if eqn.primitive in CUSTOM_DERIVATIVES:
            operands = self._notice_derivative(operands)
        return self.in_place(eqn, branch, operands, rest), route


class _TappedLoop(Walker[jax.Array]):
    """Rebuilds the loop itself. Its state is the number of the iteration."""

    def __init__(self, tap: _Tap, every: Any) -> None:
        self._tap = tap
        self._every = every

    def build(self, loop: Loop) -> Callable[..., Any]:
        return jax.jit(lambda *operands: self.loop(loop, operands, jnp.int32(0))[0], inline=True)

    def enters(self, eqn: JaxprEqn) -> bool:
        return False

    def scan_step(
        self, form: ScanForm, consts: Values, carry: Values, x: Values, step: jax.Array
    ) -> tuple[Values, Values, jax.Array]:
        carry, y, step = super().scan_step(form, consts, carry, x, step)
        self._tap(carry, step, True, form.length)
        return carry, y, step + 1

    def repeat(
        self,
        loop: Loop,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, jax.Array], tuple[Any, jax.Array]],
        tested: tuple[Any, Values],
        step: jax.Array,
    ) -> tuple[Any, jax.Array]:
        """The body runs in an inner loop with nothing of ours but a count.

        On CPU, XLA may compile a loop as one kernel, which rounds differently, but not with a
        callback or a row buffer in it. A scan cannot be split so, for it must stay differentiable.
        """

        def counting(at: _Counted) -> _Counted:
            (going, carry), step = iterate((at.going, at.carry), at.step)
            return _Counted(going, step + 1, carry)

        def going_on(at: _Counted) -> Any:
            return unfinished((at.going, at.carry))

        def up_to_a_row(at: _Counted) -> _Counted:
            last = at.step + -at.step % self._every
            after = lax.while_loop(lambda at: going_on(at) & (at.step <= last), counting, at)
            # Under an outer vmap, this leaves out the lanes that had finished.
            self._tap(after.carry, after.step - 1, going_on(at), None)
            return after

        first = _Counted(tested[0], step, tested[1])
        going, step, carry = lax.while_loop(going_on, up_to_a_row, first)
        return (going, carry), step


def _warn_if_differentiated(name: str) -> Callable[[Values], Values]:
    """The identity, with a warning if it is differentiated."""
    warn = notices.Once()

    @jax.custom_jvp
    def identity(values: Values) -> Values:
        return values

    def differentiate(primals: Any, tangents: Any) -> Any:
        warn(
            "derivative",
            f"the loop of {name} has a derivative rule of its own, which runs in its place and "
            "records nothing. Put watch outermost: watch(jax.grad(fn)), not jax.grad(watch(fn)).",
        )
        return primals[0], tangents[0]

    identity.defjvp(differentiate, symbolic_zeros=True)
    return identity

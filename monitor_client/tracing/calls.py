"""``snapshot`` and ``progress``, the calls that users put in their loops."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from monitor_client.lifecycle import active
from monitor_client.recording.packed import CallSite, MonitorTag
from monitor_client.tracing import arguments, emit, gradients, jax_internals, packing, via_python
from monitor_client.tracing.arguments import is_tracer
from monitor_core import settings

_Tree = TypeVar("_Tree")


def snapshot(
    name: str,
    value: _Tree,
    step: ArrayLike | None = None,
    *,
    every: ArrayLike = 1,
    when: ArrayLike = True,
    chain: ArrayLike | None = None,
    stack: bool = False,
    grad: bool = False,
) -> _Tree:
    """Records a pytree, if ``when`` is true and ``step`` is a multiple of ``every``.

    It works in eager code and under any JAX transformation, and returns ``value`` itself.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> def halve(x, i):
    ...     mc.snapshot("x", x, i, every=10)
    ...     return x / 2, None
    >>> x, _ = jax.lax.scan(halve, jnp.ones(3), jnp.arange(100))

    Args:
        name: The series. It must be known at trace time.
        value: A pytree of arrays and numbers, and perhaps ``Image`` or ``Video``.
        step: The iteration. If you leave it out, the calls where ``when`` is true are numbered
            from 0, for each name and chain. Each of those then costs a callback, kept or not.
        every: Keeps the steps that are multiples of this.
        when: A boolean. Under ``vmap``, each lane has its own.
        chain: By default, lanes of ``vmap`` and devices of ``pmap`` or ``shard_map`` are chains
            0, 1, 2 and so on. A vector says that the leaves' leading axis runs over its chains.
        stack: Keeps the lanes of ``vmap`` in one row, as leading axes.
        grad: Also records the gradient that flows back through the returned value, as the series
            ``<name>/grad``. Go on with that value, and not with ``value``.
    """
    if type(every) is int and type(name) is str and stack is False and grad is False:
        if type(step) is int and every > 1 and step % every and name in via_python.checked:
            return value
        if 0 < every < 2**31 and not (settings.disabled() or jax_internals.is_tracing()):
            if step is None and via_python.record("counted", name, value, every, 1, when, chain):
                return value
            if step is not None and via_python.record(
                "rows", name, value, step, every, when, chain
            ):
                return value
    if settings.disabled():
        return value
    options: dict[str, Any] = {"step": step, "every": every, "when": when, "chain": chain}
    if not isinstance(grad, bool | np.bool_):
        raise TypeError(f"snapshot({name!r}): grad must be True or False at trace time.")
    if not grad:
        record(None, name, value, **options, stack=stack)
        return value
    gradient = arguments.name("snapshot", f"{arguments.name('snapshot', name)}/grad")
    record(None, name, value, **options, stack=stack, gradient=gradient)
    backward = lambda tree, options: record(None, gradient, tree, **options, stack=stack)
    return gradients.tapped(value, options, backward)  # type: ignore[no-any-return]


def record(
    tag: MonitorTag | None,
    name: str,
    value: Any,
    step: Any = None,
    *,
    every: Any = 1,
    when: Any = True,
    chain: Any = None,
    stack: bool = False,
    gradient: str | None = None,
) -> None:
    """``snapshot``, for an integration."""
    name = arguments.name("snapshot", name)
    call = f"snapshot({name!r})"
    if not isinstance(stack, bool | np.bool_):
        raise TypeError(
            f"{call}: stack sets the shape of a row, so it must be True or False at trace time. "
            "If it is an argument of a jitted function, list it in static_argnames."
        )
    with _constants_allowed(step, every, when, chain):
        ids, chains = _chains(call, chain)
        stride = arguments.every(call, every)
        keep = arguments.when(call, when, chains)
        site = CallSite("rows", name, (), tag=tag, gradient=gradient)
        if step is None:
            site = replace(site, kind="counted")
            bind(call, site, value, stride, keep, ids, bool(stack))
        else:
            index = arguments.step(call, step, chains)
            keep = _both(keep, arguments.is_multiple(call, index, stride))
            bind(call, site, value, index, keep, ids, bool(stack))


def progress(
    step: ArrayLike,
    total: ArrayLike | None = None,
    *,
    every: ArrayLike | None = None,
    name: str = "progress",
    chain: ArrayLike | None = None,
    chains: int | None = None,
) -> None:
    """Reports that iteration ``step``, counted from 0, is done.

    Drives a bar in the terminal and one in the dashboard. The last iteration is always
    reported, so the bar ends at ``total``.

    >>> import jax, monitor_client as mc
    >>> def count(i, x):
    ...     mc.progress(i, 103)
    ...     return x + 1
    >>> int(jax.lax.fori_loop(0, 103, count, 0))
    103

    Args:
        step: An integer.
        total: The number of iterations, if it is known.
        every: Reports the steps that are multiples of this. By default a compiled loop reports
            about 200 times, and more often at its start.
        name: The bar. It must be known at trace time.
        chain: As for ``snapshot``. Lanes of ``vmap`` that share their step share a bar.
        chains: The number of chains, if they run one after another from ``chain=0``. The bar and
            its time left then count them all.
    """
    if settings.disabled():
        return
    plain = (
        type(name) is str and every is None and chains is None and not jax_internals.is_tracing()
    )
    if plain and (total is None or (type(total) is int and 0 <= total < 2**63)):  # noqa: SIM102
        if via_python.report(name, step, total, chain):
            return
    report(None, name, step, total, every=every, chain=chain, turns=chains)


def report(
    tag: MonitorTag | None,
    name: str,
    step: Any,
    total: Any,
    *,
    every: Any = None,
    when: Any = np.True_,
    also: Any = None,
    chain: Any = None,
    turns: Any = None,
) -> None:
    """``progress``, for an integration. It ``also`` reports the steps where that holds."""
    name = arguments.name("progress", name)
    call = "progress()"
    with _constants_allowed(step, total, every, when, chain):
        ids, chains = _chains(call, chain)
        index = arguments.step(call, step, chains)
        count = None if total is None else arguments.total(call, total, chains)
        stride = (
            arguments.default_stride(index, count)
            if every is None
            else arguments.every(call, every)
        )
        keep = arguments.is_multiple(call, index, stride)
        value = {}
        if count is not None:
            keep = keep | arguments.is_last(index, count)
            value["total"] = count if chains is None else _broadcast(count, chains)
        if turns is not None:
            value["turns"] = arguments.turns(call, turns, ids)
        keep = keep if also is None else keep | also
        site = CallSite("progress", name, (), tag=tag)
        bind(call, site, value, index, _both(keep, when), ids, False)


def is_traced(tree: object) -> bool:
    """Whether any leaf of ``tree`` is a tracer, so that its value is not known yet.

    >>> import jax, monitor_client as mc
    >>> mc.is_traced({"x": 1.0})
    False
    >>> bool(jax.jit(lambda x: mc.is_traced({"x": x, "n": 3}))(1.0))
    True
    """
    return any(map(is_tracer, jax.tree.leaves(tree)))


def _constants_allowed(*given: object) -> AbstractContextManager[object]:
    """Under an eager ``vmap``, arithmetic on a mapped argument sends our constants to a device."""
    return jax.transfer_guard("allow") if any(map(is_tracer, given)) else nullcontext()


def _chains(call: str, chain: Any) -> tuple[Any, int | None]:
    """The chain ids, and their number if they are a vector."""
    ids = None if chain is None else arguments.chain(call, chain)
    return ids, None if ids is None or ids.ndim == 0 else len(ids)


def bind(
    call: str, site: CallSite, value: Any, step: Any, keep: Any, ids: Any, stack: bool
) -> None:
    """``site`` has yet to get its slots."""
    chains = None if ids is None or ids.ndim == 0 else len(ids)
    slots, operands = packing.flatten(call, value, chains)
    active.prepare()
    if not is_tracer(keep) and not keep.any():
        return
    site, offset = replace(site, always_kept=not is_tracer(keep)), 0
    if not is_tracer(step):
        if step.max() >= 2**31 or step.min() < -(2**31):
            offset = int(step.min())
            if site.kind == "counted":
                raise ValueError(f"{call}: every is {step}. Without step, keep it below 2**31.")
            if int(step.max()) - offset >= 2**31:
                raise ValueError(
                    f"{call}: step runs from {offset:,} to {step.max():,}, but the steps of one "
                    "call must lie within 2**31 of each other. Make a call for each chain."
                )
        step = (step - offset).astype(np.int32)
    elif step.dtype == np.uint64:
        # 2**63 has the bits of UNFIT_STEP. No count of calls gets as far as such an every.
        step = jnp.minimum(step, np.uint64(2**63 - (site.kind == "counted")))
    if chains is not None:
        step, keep = _broadcast(step, chains), _broadcast(keep, chains)
    site = replace(
        site,
        slots=slots,
        step_offset=offset,
        traced_description=active.traced_description(site.name),
    )
    emit.emit(site, step, ids, keep, operands, stack=stack)


def _broadcast(value: Any, chains: int) -> Any:
    return (jnp if is_tracer(value) else np).broadcast_to(value, (chains,))


def _both(a: Any, b: Any) -> Any:
    """``a & b``, still known at trace time if either is known to be false."""
    for known, other in ((a, b), (b, a)):
        if not is_tracer(known) and known.ndim == 0:
            return other if known else known
    return a & b

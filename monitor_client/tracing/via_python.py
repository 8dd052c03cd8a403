"""Rows that leave by a call from Python, which compiles nothing and never waits for the device.

A call only puts its values aside, safe from later changes and from donation. The writer's thread
makes rows of them. Most calls are like an earlier one but for their values, and skip the checks.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from monitor_client import runtime
from monitor_client.lifecycle import active
from monitor_client.recording import packed
from monitor_client.recording.backlog import transposed
from monitor_client.recording.packed import CallKind, CallSite, TracedDescription
from monitor_client.tracing import arguments, bundles, hosts, packing
from monitor_client.tracing.jax_internals import is_device_array_type
from monitor_core import interrupts
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array

_REMEMBERED_FORMS = 4_096
# While the device has yet to say whether a step is kept, its row is copied in case it is.
_SPECULATIVE_BYTES = 64 * limits.KIB
_LONG, _INT = range(-(2**63) + 1, 2**63), range(2**31)
_NUMBERS = frozenset({float, int, bool})
_STEPS = frozenset(map(np.dtype, ["int32", "uint32", "int64"]))
_BOOLEANS = frozenset({np.dtype(bool)})


class _Values:
    """Packs calls whose values are their step, their chain, ``when`` and then their leaves."""

    def __init__(self, site: CallSite, numbered: bool, lanes: int = 1, every: int = 1) -> None:
        self.sites = bundles.members(site)
        self.keys = frozenset(each.key for each in self.sites)
        self.kind = site.kind
        self.chain = runtime.process_index() or 0
        """That of a call which names none."""
        self.nbytes = lanes * site.words * packed.WORD_BYTES
        self._site, self._numbered, self._lanes, self._every = site, numbered, lanes, every

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        site, (steps, chains, *columns) = self._site, transposed(calls)
        step = np.array(steps).astype(np.int64)
        chain = np.array(chains, np.int64).reshape(len(calls), -1)
        keep, *stacked = (
            np.array(each) if len(calls) > 1 else np.asarray(*each) for each in columns
        )
        if self._numbered:
            chain = packed.numbered(chain, self._lanes)
        keep = keep.ravel() & (step.ravel() % self._every == 0)
        stacked = [each.astype(packing.operand_dtype(each.dtype), copy=False) for each in stacked]
        lines = packed.pack(site, step, chain, keep, stacked)
        return bundles.split(site, lines.reshape(len(calls), -1, site.words))


def run(*operands: Any, site: CallSite, numbered: bool, stack: bool) -> list[Any]:
    """What ``emit_p`` does outside a trace."""
    with runtime.transfers_allowed():
        if (whole := hosts.gather(operands)) is None:
            return []
        if not _is_pending(keep := whole[2]) and not np.asarray(keep).any():
            return []
        values, on_device = put_aside(whole)
    if lanes := np.size(keep):
        active.defer(_Values(site, numbered, lanes), values, on_device)
    return []


# By all that is static about a call, and its series' description, which is new in each run. Calls
# whose form has None go through ``emit_p``.
_forms: dict[Any, _Values | None] = {}
_UNKNOWN: Any = object()
_floats: dict[TracedDescription, _Values] = {}
"""Those of the commonest call, for which even that key takes too long to make."""
_bars: dict[TracedDescription, _Values] = {}
"""Likewise, for ``progress`` with a total."""
checked: set[str] = set()
"""Names that have had a sound call, so that a skipped step need not be looked at."""


def record(
    kind: CallKind, name: str, value: Any, step: Any, every: int, when: Any, chain: Any
) -> bool:
    """Takes a call of one lane outside a trace. If False, it must go through ``emit_p``.

    That is so for all that is rare or wrong: the errors have one home, in ``arguments``.
    """
    if type(value) is float and type(step) is int and when is True and chain is None:
        known = _floats.get(active.traced_description(name))
        if known and known.kind == kind and -(2**63) < step < 2**63 and not step % every:
            active.defer(known, (step, known.chain, True, value), ())
            return True
    if (type(step) is not int and (step := _scalar(step, _STEPS)) is None) or (
        when is not True and (when := _scalar(when, _BOOLEANS)) is None
    ):
        return False
    decided = type(step) is int and type(when) is bool
    if (type(step) is int and step not in _LONG) or (
        chain is not None and (type(chain) is not int or chain not in _INT)
    ):
        return False
    try:
        given, tree = jax.tree_util.tree_flatten(value, packing.node_counter())
    except packing.TooLargeError:
        return False
    form = (
        kind,
        name,
        1 if decided else every,
        active.traced_description(name),
        tree,
        *map(form_of, given),
    )
    try:
        packer = _forms.get(form, _UNKNOWN)
    except Exception as error:  # a node's static data cannot be compared
        if interrupts.raised(error):
            raise
        return False
    if packer is _UNKNOWN:
        packer = _learn(form, value)
    if packer is None or (not decided and packer.nbytes > _SPECULATIVE_BYTES and every > 1):
        return False
    if decided and (not when or step % every):
        return True
    values = (step, packer.chain if chain is None else chain, when, *given)
    if decided and _NUMBERS.issuperset(map(type, given)):
        active.defer(packer, values, ())
    else:
        active.defer(packer, *put_aside(values))
    return True


def report(name: str, step: Any, total: int | None, chain: Any) -> bool:
    """As ``record``, for ``progress``."""
    if total is None:
        return record("progress", name, {}, step, 1, True, chain)
    known = _bars.get(active.traced_description(name))
    if known and type(step) is int and -(2**63) < step < 2**63 and chain is None:
        active.defer(known, (step, known.chain, True, total), ())
        return True
    return record("progress", name, {"total": total}, step, 1, True, chain)


def _learn(form: tuple[Any, ...], value: Any) -> _Values | None:
    kind, name, every, traced_description, _, *forms = form
    if len(_forms) >= _REMEMBERED_FORMS:
        _forms.clear()
        _floats.clear()
        _bars.clear()
        checked.clear()
    packer = None
    if all(each is not None for each in forms):
        valid = arguments.name("progress" if kind == "progress" else "snapshot", name)
        slots, _ = packing.flatten(f"snapshot({valid!r})", value, None)
        site = CallSite(kind, valid, slots, traced_description=traced_description)
        packing.check_limits(site, 1)
        packer = _Values(site, numbered=False, every=every)
        checked.add(name)
        active.prepare()
        if type(value) is float and every == 1:
            _floats[traced_description] = packer
        elif kind == "progress" and value:
            _bars[traced_description] = packer
    _forms[form] = packer
    return packer


def form_of(leaf: Any) -> Any:
    """All that a slot says of ``leaf``, or None if it is not plain."""
    kind = type(leaf)
    if kind is float or kind is bool or (kind is int and leaf in _LONG):
        return kind
    if is_device_array_type(kind):
        plain = leaf.is_fully_addressable and (dtype := leaf.dtype) != jax.dtypes.float0
        return (dtype, leaf.shape, leaf.weak_type) if plain else None
    if kind is np.ndarray or isinstance(leaf, np.number | np.bool_):
        return (leaf.dtype, leaf.shape, kind) if leaf.dtype != jax.dtypes.float0 else None
    return None


def as_step(value: Any) -> Any:
    return _scalar(value, _STEPS)


def _scalar(value: Any, dtypes: frozenset[np.dtype[Any]]) -> Any:
    """As a Python number, or as it is if the device has yet to compute it, or else None."""
    if type(value) is bool:
        return value if dtypes is _BOOLEANS else None
    if not isinstance(form := form_of(value), tuple) or form[0] not in dtypes or form[1]:
        return None
    return value if _is_pending(value) else _read(value).item()


def put_aside(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Copies of ``values``, and those of the copies that the device has yet to make."""
    copies, places = list(values), []
    for at, value in enumerate(values):
        if type(value) in _NUMBERS:
            continue
        if _is_pending(value):
            places.append(at)
        else:
            copies[at] = _read(value)
    if not places:
        return copies, []
    with runtime.transfers_allowed():
        on_device = jax.device_put([values[at] for at in places], may_alias=False)
    for at, copy in zip(places, on_device, strict=True):
        copies[at] = copy
    return copies, on_device


def _read(value: Any) -> Array:
    config: Any = jax.config
    if not is_device_array_type(type(value)) or config.jax_transfer_guard_device_to_host is None:
        return np.array(value)
    with runtime.transfers_allowed():
        return np.array(value)


def _is_pending(value: Any) -> bool:
    return is_device_array_type(type(value)) and not value.is_ready()

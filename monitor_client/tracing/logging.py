"""``log``, which makes a series of each key of a dict.

A call costs one entry in the backlog, or one callback, however many keys it has. It is split into
its series only on the host, and from there they go the way of any ``snapshot``.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from monitor_client import runtime
from monitor_client.lifecycle import active
from monitor_client.recording import packed
from monitor_client.recording.backlog import transposed
from monitor_client.recording.packed import LOG, CallSite, Slot
from monitor_client.tracing import arguments, calls, encoding, jax_internals, packing, via_python
from monitor_client.tracing.encoding import String
from monitor_client.tracing.media import Image, Pictures, stacked
from monitor_core import names, settings
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array

_CALL = "log()"
_COMPILED = CallSite("rows", LOG, ())
_FLOATS = frozenset({float})
_DEEPEST = 64
_REMEMBERED_KEYS = 65_536


def log(values: Mapping[Any, Any], step: ArrayLike | None = None) -> None:
    """Records each key of a dict as a series of its own. Keys may come and go from call to call.

    Numbers, arrays, ``Image`` and ``Video`` work in compiled code too, where lanes of ``vmap`` are
    chains. From Python, a value may also be text, a Matplotlib figure, a PIL image or a DataFrame.

    >>> import monitor_client as mc
    >>> with mc.run() as run:
    ...     mc.log({"loss": 2.3}, step=0)
    ...     mc.log({"loss": 0.4, "val": {"loss": 0.5}, "sample": "To be, or"}, step=1)
    >>> mc.open_run(run)["sample"]["value"].sel(chain=0, step=1).item()
    'To be, or'

    Args:
        values: Nested keys are joined with ``/``, and None is left out. A list of numbers is a
            vector, a list of texts a table, and a list of images a batch.
        step: The iteration. If you leave it out, the run's calls of ``log`` are counted from 0.
            The count goes on after the latest step that was given, and when a run is resumed.
    """
    if settings.disabled():
        return
    if type(values) is not dict:
        values = dict(_mapping(values))
    if jax_internals.is_tracing():
        _bind(_flattened(values), step, counted=False)
        return
    if floats := _FLOATS.issuperset(map(type, values.values())):
        leaves, odd = list(values.values()), None
        form: Any = tuple(values), active.traced_description(LOG)
    else:
        leaves, odd, floats = [], None, False
        outline, forms = _outline(values, leaves, 0), tuple(map(via_python.form_of, leaves))
        form = None if None in forms else (outline, forms, active.traced_description(LOG))
    if (packer := _packers.get(form)) is None:  # most calls are like an earlier one
        packer, leaves, odd = _learn(_flattened(values), form)
    if step is not None and (type(step) is not int or not -(2**63) < step < 2**63):
        step = _step(step)
    if (run := active.current()) is None:
        step = 0  # ``defer`` says why the row is not kept
    elif step is None:
        run.backlog.drain_before(_COMPILED)
        step = run.logged.next_step()
        packer = packer.counted if run.logged.given is None else packer
    else:
        run.logged.given = step
    if floats and type(step) is int and leaves:
        active.defer(packer, (step, *leaves), ())
    elif leaves:
        active.defer(packer, *via_python.put_aside((step, *leaves)))
    if odd:
        _bind(odd, step, packer.is_counted)


def _outline(value: Any, leaves: list[Any], depth: int) -> Any:
    """The keys of plain, nested dicts. All else in them is added to ``leaves``."""
    if type(value) is not dict or depth > _DEEPEST:
        return leaves.append(value)
    if dict not in map(type, value.values()):
        leaves += value.values()
        return tuple(value), None
    return tuple(value), tuple(_outline(each, leaves, depth + 1) for each in value.values())


def _step(step: Any) -> Any:
    """As an int, or as a copy if the device has yet to compute it."""
    if (known := via_python.as_step(step)) is None:
        with runtime.transfers_allowed():
            return int(arguments.step(_CALL, step, None))
    return via_python.put_aside([known])[0][0]


def _bind(values: dict[str, Any], step: Any, counted: bool) -> None:
    """The way of compiled code, and of the arrays that are too rare to have a quick one."""
    for key, value in values.items():
        if isinstance(value, String):
            raise TypeError(
                f"{_place(key)} is a {value.kind} from Python, which compiled code would repeat "
                "unchanged at every step. Return the arrays, and log it outside jit, scan, vmap or "
                "grad. For a picture, pass mc.Image(array)."
            )
    keys = tuple(map(active.traced_description, values))
    site = CallSite("counted" if step is None else "rows", LOG, (), counted=counted, keys=keys)
    index = np.int64(1) if step is None else arguments.step(_CALL, step, None)
    if values:
        calls.bind(_CALL, site, OrderedDict(values), index, np.True_, None, False)


class _Keys:
    """Packs calls from Python whose values are their step, and then one leaf for each site."""

    def __init__(self, sites: Sequence[CallSite], nbytes: int, is_counted: bool = False) -> None:
        self.sites, self.nbytes, self.is_counted = sites, nbytes, is_counted
        self.keys = frozenset(site.key for site in sites)
        self._chain = np.array(runtime.process_index() or 0)

    @cached_property
    def counted(self) -> "_Keys":
        return _Keys([replace(site, counted=True) for site in self.sites], self.nbytes, True)

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        steps, *columns = transposed(calls)
        step, keep, lines = np.array(steps).astype(np.int64), np.ones(len(calls), bool), []
        for site, column in zip(self.sites, columns, strict=True):
            (slot,) = site.slots
            if slot.is_string:
                column = [packed.hold(each.item().make) for each in column]
            leaf = np.array(column).astype(slot.dtype, copy=False)
            lines.append(packed.pack(site, step, self._chain, keep, [leaf])[:, np.newaxis])
        return lines


_packers: dict[Any, _Keys] = {}
"""By their keys, the forms of their values, and something that is new in each run."""
_remembered = 0


def _learn(values: dict[str, Any], form: Any) -> tuple[_Keys, list[Any], dict[str, Any]]:
    """A packer, the leaves that it takes, and the values that it cannot.

    ``form`` is that of the call as it was made, if that held only plain arrays and numbers.
    """
    global _remembered
    forms = {key: own for key, value in values.items() if (own := _form(value)) is not None}
    plain = {key: values[key] for key in forms}
    if odd := {key: value for key, value in values.items() if key not in forms}:
        packing.flatten(
            _CALL, OrderedDict(odd), None
        )  # to refuse the call before any of it is kept
    form = form or (*forms.items(), None, active.traced_description(LOG))
    if (packer := _packers.get(form)) is None:
        sites = [_site(key, value) for key, value in plain.items()]
        strings = (2 * each.nbytes for each in plain.values() if isinstance(each, String))
        packer = _Keys(sites, sum(site.words for site in sites) * packed.WORD_BYTES + sum(strings))
        if (_remembered := _remembered + len(sites) + 1) > _REMEMBERED_KEYS:
            _packers.clear()
            _remembered = 0
        active.prepare()
        _packers[form] = packer
    leaves = (each.array if isinstance(each, Pictures) else each for each in plain.values())
    return packer, list(leaves), odd


def _form(value: Any) -> Any:
    if isinstance(value, String):
        return value.kind, value.nbytes.bit_length()
    if isinstance(value, Pictures):
        return (form := via_python.form_of(value.array)) and (form, value.meaning)
    return via_python.form_of(value)


def _site(key: str, value: Any) -> CallSite:
    if isinstance(value, String):
        slot = Slot(key, (), packed.TICKET, packed.TICKET.name, meaning=value.meaning)
    else:
        (slot,), _ = packing.flatten(_CALL, {key: value}, None)
    site = packed.site_of_key(slot, active.traced_description(key))
    packing.check_limits(site, 1)
    return site


def _place(key: str) -> str:
    return f"{_CALL}: the value of {key!r}"


def _mapping(values: object) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"{_CALL}: values must be a dict, not {type(values).__name__}. Write it as "
            'log({"loss": loss}, step).'
        )
    return values


def _flattened(values: Mapping[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in _items("", values, 0):
        if not 0 < len(key) <= limits.NAME_CHARS:
            raise ValueError(
                f"{_CALL}: the key {key[:60]!r} has {len(key):,} characters. Use between 1 and "
                f"{limits.NAME_CHARS}."
            )
        if key in flat:
            raise ValueError(f"{_CALL}: two values have the key {key!r}. Rename one of them.")
        if len(flat) == limits.SERIES:
            raise ValueError(
                f"{_CALL}: there are more keys than a run may have series, {limits.SERIES:,}. "
                "Stack like values into one array, or record a whole pytree with snapshot()."
            )
        flat[key] = value
    return flat


def _items(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The series in ``value``, each with an array, a number, ``Pictures`` or a ``String``."""
    if isinstance(value, Image) and value.meaning.is_string:
        value = value.array
    if isinstance(value, float | int | jax.Array | np.ndarray | Pictures):
        yield key, value
    elif depth > _DEEPEST:
        raise ValueError(f"{_place(key[:60])} is nested over {_DEEPEST} deep, or holds itself.")
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _items(_joined(key, name), item, depth + 1)
    elif (whole := _as_one(_place(key), value)) is not None:
        yield key, whole
    else:
        for path, item in jax.tree_util.tree_leaves_with_path(value, lambda x: x is not value):
            if path:
                yield from _items(_joined(key, packing.path_of(path)), item, depth + 1)
            else:
                yield key, item  # ``packing`` says what is wrong with it


def _joined(key: str, name: object) -> str:
    text = arguments.name("log", name) if isinstance(name, str) and name else names.valid(str(name))
    return f"{key}/{text}" if key else text


def _as_one(place: str, value: Any) -> Any:
    """What ``value`` is recorded as, or None if its parts are to be series of their own."""
    if type(value) not in (list, tuple) or not value:
        return encoding.encoded(place, value)
    if all(isinstance(each, str) for each in value):
        encoding.check_cells(place, len(value))
        return encoding.table(place, ["text"], zip(value))
    if all(isinstance(each, Image) and not each.meaning.is_string for each in value):
        if len({(each.array.shape, each.meaning) for each in value}) == 1:
            batch = stacked(place, [each.array for each in value])
            return Image.tree_unflatten(value[0].meaning, (batch,))
    elif all(isinstance(each, float | int | np.number | np.ndarray | jax.Array) for each in value):
        return stacked(place, value) if len(set(map(np.shape, value))) == 1 else None
    return None

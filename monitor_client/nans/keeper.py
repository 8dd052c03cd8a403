"""A keeper stores the inputs of a step that failed, and has the step replayed on another thread.

What comes from the device is one packed line: the call's inputs, then the traced values that the
step closes over, its scalar outputs, and last a flag for each output that failed. Only the inputs
are stored.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from monitor_client import notices
from monitor_client.lifecycle import active
from monitor_client.nans import explaining, following
from monitor_client.nans.flow import Passed
from monitor_client.nans.quota import Quota
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.tracing.versions import Code, Values
from monitor_core import interrupts
from monitor_core.protocol.records import Array, Cause

_warn = notices.Once()


class Source(NamedTuple):
    """Where the replay gets one input of the jaxpr: from a slot of the line, or as it is known."""

    slot: int | None
    make: Callable[[Any], Any]
    """The input, from what the slot holds."""


@dataclass(frozen=True)
class Replayable:
    code: Code
    sources: list[Source]
    outputs: list[str]
    tested: dict[int, list[int]]
    """As in ``Staged``. Each of these outputs has a flag."""
    x64: bool


@dataclass(frozen=True, eq=False)
class Keeper:
    quota: Quota
    site: CallSite
    stored: int
    """How many of the site's slots are inputs."""
    step: Passed | None
    """Its source is a slot."""
    is_a_guess: bool
    results: int
    """How many slots before the last are scalar outputs."""
    program: Replayable | None

    def take(self, lines: Array) -> None:
        """Called from inside the user's loop, so no fault of ours may escape it."""
        try:
            self._take(lines.copy())
        except Exception as error:
            if interrupts.raised(error):
                raise
            _warn("fault", f"the inputs for {self.site.name!r} could not be kept: {error!r}")

    def _take(self, lines: Array) -> None:
        _, chains, _, *columns = packed.unpack(self.site, lines, np.zeros(1), 0).columns
        values, step = [column[0] for column in columns], None
        if self.step:
            source, plus = self.step
            step = plus + (0 if source is None else int(values[source]))
        if self.quota.goes_on(chain := int(chains[0]), step):
            return
        site = replace(self.site, slots=self.site.slots[: self.stored])
        row = lines[:, : site.words].copy()
        packed.steps(row)[:] = step or 0
        active.deliver(site, row)
        if recorder := active.current():
            results = map(float, values[-1 - self.results : -1])
            blank = Cause(
                series=site.name,
                chain=chain,
                step=None if self.is_a_guess else step,
                guess=step if self.is_a_guess else None,
                results=tuple(x if math.isfinite(x) else None for x in results),
                time=time.time(),
            )
            recorder.inquiries.begin(
                explaining.pending(blank), partial(self._explain, values, blank)
            )

    def _explain(self, values: Values, blank: Cause, abandoned: Event) -> Cause:
        if (program := self.program) is None:
            return explaining.untraceable(blank)
        flags = zip(program.tested.items(), values[-1], strict=True)
        suspects = {at: passed for (at, passed), failed in flags if failed}
        output = program.outputs[next(iter(suspects))]
        names = [
            None if slot is None else self.site.slots[slot].path for slot, _ in program.sources
        ]
        try:
            with following.on_the_host(program.x64):
                inputs = [make(None if at is None else values[at]) for at, make in program.sources]
                found = following.follow(program.code, inputs, suspects, abandoned)
                if found is None:
                    return explaining.stayed_finite(blank, output)
                return explaining.explain(blank, found, names, program.outputs[found.output])
        except Exception as error:
            return explaining.cut_short(blank, output, error)

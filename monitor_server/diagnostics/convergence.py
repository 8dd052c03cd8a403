"""Holds a run's draws to the ``Converged`` that its writer wants to stop on.

Estimates wander, and a loop that stopped at the first good one would stop on luck. So the criterion
must hold on two checks in a row, with new draws between them.
"""

from collections.abc import Callable
from dataclasses import replace

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentRun
from monitor_core.health import criterion as criteria
from monitor_core.health.memo import Memo
from monitor_core.health.sampler import samplers
from monitor_core.health.view import RunView
from monitor_core.protocol.controls import Converged, Convergence
from monitor_core.protocol.records import Description
from monitor_server.runs.frozen import FrozenRun


class Referee:
    """Of one run. It works on the slow lane's thread."""

    def __init__(self) -> None:
        self.convergence: Convergence | None = None
        self.lacks_draws = False
        self._last: tuple[object, int] | None = None
        """The fit of the last check, and its draws in a chain, if the criterion held."""

    def check(
        self,
        criterion: Converged,
        run: FrozenRun,
        view: RunView,
        memo: Memo,
        current: Callable[[FrozenRun], CurrentRun],
    ) -> Work[None]:
        every = [sampler.draws for sampler in (yield from samplers(view, memo))]
        self.lacks_draws = not (every or view.current.with_role("warmup"))
        if not (view.live and every):
            self.convergence = self._last = None
            return
        # A fit that had ended when another began under another name will not get any better.
        begun = max(each.tracks.start_time.min() for each in every)
        going = [each for each in every if each.tracks.end_time.max() >= begun]
        if earlier := {each.name for each in every} - {each.name for each in going}:
            described = {**run.described, **dict.fromkeys(earlier, Description(draws=False))}
            view = replace(view, current=current(replace(run, described=described)))
        reached = yield from criteria.reached(view, memo, criterion.ess, criterion.r_hat)
        fit = criterion, [(each.folder, each.tracks.attempt.max()) for each in going]
        last, self._last = self._last, (fit, reached.draws) if reached else None
        if not (reached and last and last[0] == fit):
            self.convergence = None
        elif reached.draws > last[1]:
            self.convergence = Convergence(
                series=tuple(each.name for each in going),
                chains=reached.chains,
                draws=reached.draws,
                ess=reached.ess,
                r_hat=reached.r_hat,
                until=min(each.tracks.end_time.max() for each in going),
            )

"""Monitors NetKet's drivers, with a logger."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from monitor_client.integrations import _netket_internals as internals
from monitor_client.integrations._monitor import Monitor
from monitor_client.tracing.stopping import should_stop
from monitor_core import extras, settings
from monitor_core.analysis.statistics import ERROR, MEAN, ROUGH_FIGURES

with extras.needed("netket"):
    from netket.callbacks import AbstractCallback, StopRun
    from netket.logging import AbstractLog
    from netket.utils import struct

__all__ = ["Logger"]

_BAR = "steps"


@AbstractLog.register
class Logger(AbstractCallback, mutable=True):  # type: ignore[misc, call-arg]
    """A logger for a driver's ``out=``, which records all that the driver logs.

    The energy and each observable are a series, with their ``mean``, ``error_of_mean``,
    ``variance``, ``tau_corr`` and ``R_hat``. The page draws the error as a band, and shows a bar.
    If someone asks the run to stop, ``driver.run`` returns before its next step.

    >>> import netket as nk
    >>> from monitor_client.integrations.netket import Logger
    >>> spins = nk.hilbert.Spin(1 / 2, 4)
    >>> ising = nk.operator.IsingJax(spins, nk.graph.Chain(4), h=1.0)
    >>> state = nk.vqs.FullSumState(spins, nk.models.RBM(), seed=0)
    >>> driver = nk.driver.VMC(ising, nk.optimizer.Sgd(0.05), variational_state=state)
    >>> _ = driver.run(10, out=Logger(), show_progress=False)

    Args:
        name: Goes before the names of the series and the bar, as in ``name/Energy``.
        every: Records every nth step.
    """

    _monitor: Monitor = struct.field(pytree_node=False, serialize=False)
    _latest: int | None = struct.field(pytree_node=False, serialize=False)
    """The last step that is done, while its bar is ours to finish."""

    def __init__(self, name: str | None = None, *, every: int = 1) -> None:
        self._monitor = Monitor.of(every, name, call="Logger").without_our_bar()
        self._latest = None

    @property
    def callback_order(self) -> int:
        return internals.LOGGER_ORDER

    def on_run_start(self, step: int, driver: Any) -> None:
        self._monitor.note_interrupt(False)

    def on_step_start(self, step: int, log_data: Any, driver: Any) -> None:
        self._end_if_asked()

    def before_parameter_update(self, step: float, log_data: Any, driver: Any) -> None:
        # A time evolution passes its time for a step, and tells no logger when a step starts.
        if not isinstance(step, numbers.Integral):
            self._end_if_asked()

    def on_step_end(self, step: float, log_data: Mapping[str, Any], driver: Any) -> None:
        self._latest = count = int(driver.step_count)
        if count % self._monitor.every == 0:
            self(count, log_data)
            self._report(count, internals.total_steps(driver))

    def on_run_end(self, step: float, driver: Any) -> None:
        # After early stopping, a bar with work left would have the run taken for stalled.
        if self._latest is not None:
            self._report(self._latest, self._latest + 1)
        self._latest = None

    def on_run_error(self, step: float, error: BaseException, driver: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._monitor.note_interrupt(True)
            if internals.swallows_interrupts():  # so the run goes on
                self.on_run_end(step, driver)
        self._latest = None

    def __call__(self, step: Any, item: Mapping[str, Any], variational_state: Any = None) -> None:
        """Records one step, for a loop of your own. Steps that are not integers are counted."""
        if not _records_here():
            return
        step = step if isinstance(step, numbers.Integral) else None
        for series, logged in item.items():
            row = jax.tree.map(_as_numbers, logged, is_leaf=_is_an_estimate)
            if series != "wallclock" and jax.tree.leaves(row):  # each row has its time
                self._monitor.record(str(series), row, step, every=self._monitor.every)

    def flush(self, variational_state: Any = None) -> None:
        """Does nothing: rows are on their way as soon as they are recorded."""

    def _report(self, step: int, total: int | None) -> None:
        if _records_here():
            self._monitor.progress(_BAR, step, total, also=np.True_)

    def _end_if_asked(self) -> None:
        """Call it only where the driver's parameters and its count of steps agree."""
        if settings.disabled():
            return
        asked = bool(should_stop())
        if jax.process_count() > 1:  # all must stop at one step, or some would wait for ever
            asked = bool(multihost_utils.process_allgather(np.int32(asked)).any())
        if asked:
            self._latest = None
            raise StopRun("jax-monitor was asked to stop this run.")


def _records_here() -> bool:
    """Every process of a job has the same figures, so the first records them for all."""
    return not settings.disabled() and jax.process_index() == 0


def _is_an_estimate(value: Any) -> bool:
    return hasattr(value, ERROR)


def _as_numbers(value: Any) -> Any:
    """None for what is not a number, such as a text that a callback has logged."""
    if not _is_an_estimate(value):
        return (
            value if isinstance(value, numbers.Number | np.ndarray | np.bool_ | jax.Array) else None
        )
    mean = np.asarray(value.mean)
    figures = {name: getattr(value, name, None) for name in ("variance", *ROUGH_FIGURES)}
    # An energy is real, but its estimate need not be. Charts and health want the real part.
    found = {MEAN: mean.real, "mean_imag": mean.imag if np.iscomplexobj(mean) else None, **figures}
    return {name: np.asarray(x) for name, x in found.items() if x is not None}

"""Tells which of NUTS's transitions were cut off at the greatest tree depth."""

from dataclasses import replace

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.statistics import Statistic


def cut_off(draws: CurrentSeries, warmup: int | None) -> Work[tuple[Statistic, int] | None]:
    """A flag for each transition, and that depth. None unless the sampler builds such trees."""
    depths = yield from statistics.read(draws, statistics.TREE_DEPTH, warmup)
    read = depths or (yield from statistics.read(draws, statistics.LEAPFROG_STEPS, warmup))
    if not read or not len(read.values):
        return None
    limits = yield from statistics.read(draws, (statistics.DEPTH_LIMIT,), warmup)
    limit = int(limits.values.max()) if limits else statistics.USUAL_DEPTH_LIMIT
    most = limit if depths else 2**limit - 1
    if read.values.max() > most:  # its limit is a higher one, or it is not NUTS
        return None
    return replace(read, values=read.values == most), limit

"""Finds nothing, but owns up to the draws that the user has left out, lest green mislead."""

from monitor_core.analysis.current import DRAWS, count_chains
from monitor_core.health import metrics
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.parameters import Parameters, listed

RANK = 98
_PLAINLY_DRAWS = (DRAWS, "draws", "samples")
_NAMED = 6


def check(run: RunView, memo: Memo) -> Reports:
    report, drawn = Report(), run.current.with_role("draws")
    for series in drawn:
        parameters = Parameters.of(series)
        if paths := [parameters.paths[leaf] for leaf in sorted(parameters.ignored)]:
            names = listed(paths[:_NAMED], len(paths) - _NAMED)
            report.notes.append(f"{series.name}: describe(ignore=) leaves out {names}.")
        if unknown := [name for name in parameters.ignore if not parameters.named(name)]:
            known = list(parameters.paths[:_NAMED])
            report.notes.append(
                f"{series.name} has no leaf {unknown[0]!r} to ignore. It has {known}."
            )
    is_judged = bool(drawn) or bool(metrics.of(run))
    for series in run.series():
        if series.description.draws is False:
            text = f"{series.name} is not judged as draws, so its R-hat and ESS are unknown."
            is_draws = series.name.rpartition("/")[2] in _PLAINLY_DRAWS or series.statistics
            if is_draws and not is_judged:
                report.unjudged.append(f'{text} Tick "Judge as draws", or drop draws=False.')
            elif is_draws or count_chains(series.chains) > 1:
                report.notes.append(text)
    yield report

"""Makes one report of what a check says of each group of a sampler's sweep."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from monitor_core.analysis.current import CurrentSeries
from monitor_core.health.findings import Diagnostics, Finding, Report, Worst
from monitor_core.health.parameters import listed

_NAMED = 4
_WORST_FIRST = False, None, True
_Item = TypeVar("_Item")


def together(reports: list[tuple[CurrentSeries, Report]], count: int) -> Report:
    """``reports`` are of the first of ``count`` groups."""
    series = reports[0][0].name
    whole = Report(judged=list(dict.fromkeys(x for _, own in reports for x in own.judged)))
    whole.notes = [f"{series}: each group of lanes was judged by itself."]
    whole.notes += _sentences((x, fit.group_name) for fit, own in reports for x in own.notes)
    whole.unjudged += _sentences((x, fit.group_name) for fit, own in reports for x in own.unjudged)
    if count > len(reports):
        whole.unjudged.append(
            f"Only the first {len(reports)} of the {count:,} groups of {series} were judged. "
            "To judge all, split the sweep into several runs."
        )
    by_kind = _gathered((x.kind, (fit, x)) for fit, own in reports for x in own.findings)
    whole.findings = list(map(_finding, by_kind.values()))
    if outlooks := [(fit, x) for fit, own in reports for x in own.outlooks]:
        fit, worst = min(outlooks, key=lambda pair: _WORST_FIRST.index(pair[1].on_course))
        whole.outlooks = [worst.model_copy(update={"text": f"{fit.group_name}: {worst.text}"})]
    if figures := [(fit.group_name, x) for fit, own in reports for x in own.diagnostics]:
        whole.diagnostics = [_diagnostics(series, figures)]
    return whole


def _gathered(pairs: Iterable[tuple[str, _Item]]) -> dict[str, list[_Item]]:
    found: dict[str, list[_Item]] = {}
    for key, item in pairs:
        found.setdefault(key, []).append(item)
    return found


def _few(names: list[str]) -> str:
    return listed(names[:_NAMED], len(names) - _NAMED)


def _sentences(said: Iterable[tuple[str, str]]) -> Iterator[str]:
    """From pairs of a sentence and a group."""
    return (f"{_few(names)}: {text}" for text, names in _gathered(said).items())


def _finding(found: list[tuple[CurrentSeries, Finding]]) -> Finding:
    """That of the first group with a problem. Its evidence leads to a lane of that group."""
    (fit, first), *others = sorted(found, key=lambda pair: pair[1].severity != "problem")
    finding = first.model_copy(deep=True)  # the memo keeps the original
    finding.text = f"{fit.group_name}: {first.text}"
    if names := [f"{each.group_name} ({own.title})" for each, own in others]:
        finding.text += f" It is also found with {_few(names)}."
    if finding.evidence and finding.evidence.chain is None:
        finding.evidence.chain = fit.group
    return finding


def _diagnostics(series: str, figures: list[tuple[str, Diagnostics]]) -> Diagnostics:
    def worst(figure: str, sign: int) -> Worst | None:
        known = ((group, getattr(own, figure)) for group, own in figures)
        named = (Worst(name=f"{x.name} with {group}", value=x.value) for group, x in known if x)
        return max(named, key=lambda each: sign * each.value, default=None)

    return Diagnostics(
        series=series,
        chains=sum(own.chains for _, own in figures),
        draws=min(own.draws for _, own in figures),
        r_hat=worst("r_hat", 1),
        ess_bulk=worst("ess_bulk", -1),
        ess_tail=worst("ess_tail", -1),
    )

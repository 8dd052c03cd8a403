"""Finds the lowest step at which a value turned NaN or infinite.

A leaf that has been so from its first step is often a placeholder, and gets only a note. It is a
finding where it cannot be one: in a loss, in a whole draw, in some chains but not in others, or in
all that the run has recorded.

What ``trace_nans`` has found says more than any row can. It takes the place of a later step's,
also once it is muted.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from monitor_core.analysis import Work
from monitor_core.analysis.current import DRAWS, WARMUP, count_chains
from monitor_core.health import losses, nan_origin
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.nan_origin import Seen
from monitor_core.health.nan_scan import Blank, Scan, Searched, watched
from monitor_core.health.parameters import Parameters
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import INVALID_START, NON_FINITE, Cause, Scope

KIND = NON_FINITE
RANK = 10
_NAMED = 3
_ROWS_OF_A_BLANK = 3
"""While a run goes on. A loop's carry may well begin as NaN."""


def check(run: RunView, memo: Memo) -> Reports:
    turned: list[Seen] = []
    scans, causes = [], []
    for cause in run.causes:
        causes.append((yield from nan_origin.dated(run, memo, cause)))
    run = replace(run, causes=causes)
    yield _of_turned(run, turned)
    for searched in sorted(_searched(run), key=_bytes):
        series, key = searched.series, f"scan of {searched.series.folder}"
        scan = memo.get(key, Scan, searched.leaves)
        if scan is None or not scan.holds_for(searched):
            scan = memo.put(key, Scan(), searched.leaves)
        for end in (series.rows.committed, series.rows.count):
            if end > series.rows.committed:  # such rows may yet be lost, and sent anew
                scan = scan.model_copy(deep=True)
            while scan.cursor < end:
                yield from scan.advance(searched, end)
                yield _of_turned(run, [*turned, *_first(searched, scan)])
            if scan.overwritten:
                yield from scan.search_again(searched)
        turned += _first(searched, scan)
        scans.append((searched, scan))
        yield _of_turned(run, turned)
    if scans:
        quiet = [(searched, scan) for searched, scan in scans if not scan.first(searched.series)]
        blanks = yield from _of_blanks(run, quiet, bool(turned or run.causes))
        finite = [searched.series.name for searched, scan in quiet if not scan.excused]
        yield _of_turned(run, turned, finite) + blanks


def identity(run: RunView, scope: Scope) -> Scope:
    """What tells a finding from those that the user has been told of: mostly, its scope.

    But only the earliest NaN is reported, and which series has it may change as their rows come in.
    So all that are found in rows count as one, unless the user tells them apart by muting some.
    """
    is_of_rows = scope.kind == KIND and all(each.scope != scope for each in run.causes)
    merges = is_of_rows and all(each.kind != KIND for each in run.muted)
    return Scope(kind=KIND) if merges else scope


def _searched(run: RunView) -> Iterator[Searched]:
    kept_inputs = {cause.series for cause in run.causes}
    for series in run.series():
        # Proposals that overflow are routine while a sampler finds its step size.
        if series.role != "warmup_statistics" and series.name not in kept_inputs:
            muted = {
                each.leaf for each in run.muted if (each.kind, each.series) == (KIND, series.name)
            }
            every, ignored = series.layout.leaves, Parameters.of(series).ignored
            wanted = (at for at in watched(every) if at not in ignored)
            if leaves := [at for at in wanted if every[at].path not in muted]:
                yield Searched(series, leaves)


def _bytes(searched: Searched) -> int:
    return searched.series.rows.count * sum(leaf.nbytes for leaf in searched.series.layout.leaves)


def _first(searched: Searched, scan: Scan) -> list[Seen]:
    return [Seen(searched, first)] if (first := scan.first(searched.series)) else []


def _of_turned(run: RunView, turned: list[Seen], finite: Sequence[str] = ()) -> Report:
    ordered = nan_origin.in_order(turned) if turned else []
    causes = [cause for cause in run.causes if not _is_past(run, cause, turned)]
    causes.sort(key=lambda cause: (cause.file is None, cause.pending, cause.step or 0, cause.chain))
    # A chain whose replay found nothing may have had its NaN from another.
    places = {c.place: c for c in reversed(causes) if c.file or c is causes[0]}
    muted = {each.series for each in run.muted if each.kind == KIND}  # as an alarm, or its outcome
    shown = (c for c in causes if places.get(c.place) is c and c.series not in muted)
    findings = [_of_cause(run, cause, ordered) for cause in shown]
    if ordered and all(each.step is not None and ordered[0].at.step < each.step for each in causes):
        text = f"{ordered[0]}.{nan_origin.of_the_others(ordered, finite)}"
        advice = "A step size may be too large, or a log or root may have left its domain."
        if not causes:
            advice += " To find the line of code, wrap the step in mc.trace_nans()."
        finding = _finding(ordered[0], text, advice)
        findings.append(finding.model_copy(update={"links": nan_origin.links(ordered[1:])}))
    return Report(findings=findings)


def _is_past(run: RunView, cause: Cause, turned: list[Seen]) -> bool:
    """Whether its loop has been run again since, and was well or met another fault."""
    if cause.series.endswith(INVALID_START):
        drawn = run.current.latest(cause.series.removesuffix(INVALID_START) + DRAWS)
        stages = (
            drawn,
            run.current.latest(cause.series.removesuffix(INVALID_START) + WARMUP + DRAWS),
        )
        return any(each and each.tracks.start_time.max() > cause.time for each in stages)
    if turned and not any(c.series == cause.series and c.time > cause.time for c in run.causes):
        return False
    for series in run.series():
        tracks = series.tracks
        again = (tracks.chain == cause.chain) & (tracks.start_time > cause.time)
        if cause.step is not None:
            again &= tracks.first_step < (cause.step or 1)
        if (
            again.any()
            and series.name != cause.series
            and series.rows.between(WALL_TIME, 0, 1)[0] < cause.time
        ):
            return True
    return False


def _of_cause(run: RunView, cause: Cause, turned: list[Seen]) -> Finding:
    inputs, evidence = run.current.latest(cause.series), None
    if inputs:
        paths = [leaf.path for leaf in inputs.layout.leaves]
        leaf = paths.index(cause.leaf) if cause.leaf in paths else None
        evidence = Evidence(
            folder=inputs.folder,
            leaf=leaf,
            element=cause.element,
            chain=cause.chain,
            step=cause.step,
        )
    return Finding(
        kind=KIND,
        title="not finite",
        text=cause.full_text,
        advice=cause.advice,
        series=cause.series,
        leaf=cause.scope.leaf,
        of_leaf=cause.pending,
        evidence=evidence,
        links=nan_origin.links(turned),
        file=cause.file,
        line=cause.line,
    )


def _of_blanks(run: RunView, scans: list[tuple[Searched, Scan]], some_turned: bool) -> Work[Report]:
    every: list[Seen] = []
    grave: list[Seen] = []
    has_values = False
    for searched, scan in scans:
        series, blanks = searched.series, (yield from scan.blanks(searched))
        every += [Seen(searched, blank.first) for blank in blanks]
        blanks = [each for each in blanks if each.rows >= _ROWS_OF_A_BLANK or not run.live]
        grave += [Seen(searched, blank.first) for blank in _grave(searched, blanks)]
        whole = sum(blank.is_whole and blank.first.value != "inf" for blank in blanks)
        has_values = has_values or whole < len(searched.leaves) * count_chains(series.chains)
    if not some_turned and (grave := grave if has_values else grave or every):
        seen = nan_origin.in_order(grave)[0]
        text = f"{seen}, its first, and has never been finite."
        return Report(findings=[_finding(seen, text, "Look at the data and the initial values.")])
    by_leaf = {(each.series.folder, each.at.leaf): each for each in reversed(every)}
    named = [f"{each.name} ({each.at.value})" for each in reversed(by_leaf.values())]
    more = f", and {len(named) - _NAMED:,} more" if len(named) > _NAMED else ""
    note = f"Not finite from the first step on: {', '.join(named[:_NAMED])}{more}."
    return Report(judged=["NaNs and infinities"], notes=[note] if named else [])


def _grave(searched: Searched, blanks: list[Blank]) -> Iterator[Blank]:
    """Those that cannot be placeholders."""
    if not blanks:
        return
    series, known = searched.series, losses.among(searched.series)
    chains_of = Counter(blank.first.leaf for blank in blanks)
    whole_in = Counter(blank.first.chain for blank in blanks if blank.is_whole)
    may_wait = {loss.leaf: loss.may_wait for loss in known}
    for blank in blanks:
        seen = blank.first
        in_some = seen.value == "NaN" and chains_of[seen.leaf] < count_chains(series.chains)
        is_a_draw = series.role in ("draws", "warmup") and whole_in[seen.chain] == len(
            searched.leaves
        )
        if not may_wait.get(seen.leaf, not (in_some or is_a_draw)):
            yield blank


def _finding(seen: Seen, text: str, advice: str) -> Finding:
    return Finding(
        kind=KIND,
        title="not finite",
        text=text,
        advice=advice,
        series=seen.series.name,
        leaf=seen.path,
        of_leaf=True,
        evidence=seen.evidence,
    )

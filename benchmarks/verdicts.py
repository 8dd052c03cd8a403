"""Records a set of ``benchmarks/cases``, and counts how often the verdict is right.

    python -m benchmarks.verdicts trainings --store /tmp/trainings

A case that the store already has is only judged again, so a change to a rule is quick to try. A run
is judged at its end, and also as it stood earlier, while it was still running.
"""

import argparse
import importlib
import inspect
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import monitor_client as mc
from benchmarks.method import line
from monitor_core.analysis.current import chain_ranges
from monitor_core.analysis.rows import OutlineCache
from monitor_core.health.examination import Memo, RunView, examine
from monitor_core.protocol.layout import CHAIN, WALL_TIME
from monitor_core.store.files import OnDisk
from monitor_core.store.reader import RunReader

SHARES = (0.02, 0.05, 0.1, 0.17, 0.25, 0.33, 0.42, 0.5, 0.75)
"""Of a run's rows."""
STAGES = {"warmup": "warmup_sample_stats", "sampling": "sample_stats"}


def record(case, link):
    """Leaves ``link`` pointing at the run's folder."""
    opened = []

    def run(*arguments, **options):
        opened.append(mc.run(*arguments or [case.__name__], **options))
        return opened[-1]

    if inspect.signature(case).parameters:
        case(run)
    else:
        with run():
            case()
    link.unlink(missing_ok=True)
    link.symlink_to(Path("runs", opened[-1].id))
    jax.clear_caches()


def earlier(run, share):
    """The run as it stood when it had that share of its rows."""
    times = {folder: rows.between(WALL_TIME, 0, rows.count) for folder, rows in run.rows.items()}
    now = np.quantile(np.concatenate(list(times.values())), share, method="lower")
    # Rows of one compiled call may share a time, and then go by their order.
    counts = {
        folder: np.clip(round(share * len(own)), (own < now).sum(), (own <= now).sum())
        for folder, own in times.items()
    }
    rows = {f: replace(run.rows[f], committed=int(n), count=int(n)) for f, n in counts.items() if n}
    chains = {
        f: chain_ranges(np.unique(own.between(CHAIN, 0, own.count))) for f, own in rows.items()
    }
    bars = {name: dict(bars_then(name, own, rows, share)) for name, own in run.bars.items()}
    bars = {name: own for name, own in bars.items() if own}
    return replace(run, status="running", rows=rows, chains=chains, bars=bars)


def bars_then(name, bars, rows, share):
    """Those of a sampler's two stages go by their rows, and any other by the share."""
    stage = STAGES.get(name)
    counted = [own.between(CHAIN, 0, own.count) for folder, own in rows.items() if folder == stage]
    for chain, bar in bars.items():
        done = sum((own == chain).sum() for own in counted) if stage else share * bar.done
        if done:
            yield chain, bar.model_copy(update={"done": int(done)})


def report(run):
    *_, last = examine(RunView.of(run, run.current(OutlineCache()), quiet_seconds=0), Memo())
    return last


def judge(name, case, link, verbose):
    """Prints what is wrong. Returns its last report, and the severities found at any time."""
    run = RunReader(OnDisk(link.resolve())).frozen
    reports = {} if case.causes else {share: report(earlier(run, share)) for share in SHARES}
    reports[1] = last = report(run)
    found = {each.severity for one in reports.values() for each in one.findings}
    wrong = bool(found)
    if case.causes:
        wrong = not names_cause(case, last) or (case.naming and not names_parameter(case, last))
    if wrong or verbose:
        print(f"{'WRONG' if wrong else 'right'}  {name} ({' or '.join(case.causes) or 'healthy'})")
        for share, one in reports.items():
            said = [f"{each.kind}: {each.text} {each.advice}" for each in one.findings]
            if said or share == 1:
                print(f"    at {share:.0%}, {one.verdict}:", *said or one.unjudged or one.judged)
    return last, found


def names_cause(case, report):
    """Only the first finding counts, since that is the one that a user acts on."""
    return bool(report.findings) and report.findings[0].kind in case.causes


def names_parameter(case, report):
    """As the first finding's leaf or, if that is no parameter, in its text."""
    if not report.findings:
        return False
    first = report.findings[0]
    words = {first.leaf} if first.shown_in == "sampler" else re.findall(r"\w+", first.text)
    return any(name == first.leaf or name in words for name in case.naming)


def table(results):
    broken = [(case, last) for case, last, _ in results if case.causes]
    healthy = [(last, found) for case, last, found in results if not case.causes]
    named = [(case, last) for case, last in broken if case.naming]
    rows = [
        ("broken runs that end green", sum(last.verdict == "ok" for _, last in broken), broken),
        ("broken runs with the right cause first", sum(names_cause(*b) for b in broken), broken),
        (
            "broken runs that name the right parameter",
            sum(names_parameter(*n) for n in named),
            named,
        ),
        ("healthy runs that end green", sum(last.verdict == "ok" for last, _ in healthy), healthy),
        (
            "healthy runs that end with a finding",
            sum(bool(h.findings) for h, _ in healthy),
            healthy,
        ),
        ("healthy runs with a finding at any time", sum(bool(f) for _, f in healthy), healthy),
        (
            "healthy runs with a problem at any time",
            sum("problem" in f for _, f in healthy),
            healthy,
        ),
    ]
    return [line(what, f"{count} of {len(among)}") for what, count, among in rows if among]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts")
    parser.add_argument("set", help="a file in benchmarks/cases, without .py")
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--store", help="a folder that keeps the runs; default: a temporary one")
    parser.add_argument("--again", action="store_true", help="record them even if they are stored")
    parser.add_argument("--verbose", action="store_true", help="also print the right verdicts")
    arguments = parser.parse_intermixed_args()
    module = vars(importlib.import_module(f"benchmarks.cases.{arguments.set}"))
    cases = {name: case for name, case in module.items() if hasattr(case, "causes")}
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(arguments.store or scratch).absolute()
        links = {name: store / f"{arguments.set}.{name}" for name in arguments.cases or cases}
        if missing := [name for name in links if arguments.again or not links[name].exists()]:
            os.environ["JAX_MONITOR_SPOOL"] = str(Path(scratch, "spool"))
            with mc.serve(store / "runs"):
                for name in missing:
                    record(cases[name], links[name])
        results = [
            (cases[name], *judge(name, cases[name], link, arguments.verbose))
            for name, link in links.items()
        ]
    print(
        "| work | measured | target | met |\n| --- | --- | --- | --- |", *table(results), sep="\n"
    )


if __name__ == "__main__":
    main()

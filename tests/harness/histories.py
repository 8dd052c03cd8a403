"""Random histories of a run, and a plain model of which of their rows are current."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from harness import runs


class Row(NamedTuple):
    form: int
    """Which of the siblings it is in."""
    attempt: int
    chain: int
    step: int
    number: int
    """Its place in the history, which is also its time."""


@st.composite
def histories(draw, attempts=4, longest=12):
    """Loops over some chains. Each may begin an attempt, start over, or have another shape."""
    rows, attempt = [], 0
    for _ in range(draw(st.integers(1, 5))):
        attempt = min(attempt + draw(st.integers(0, 1)), attempts - 1) if rows else 0
        form, every = draw(st.sampled_from([0, 0, 1, 2])), draw(st.sampled_from([1, 1, 2]))
        chains = sorted(draw(st.sets(st.integers(0, 3), min_size=1)))
        first = st.just(0) | st.integers(0, longest)
        starts = [draw(first) for _ in chains] if draw(st.booleans()) else [draw(first)] * 4
        lengths = [draw(st.integers(1, longest))] * len(chains)
        lengths[-1] = draw(st.just(lengths[-1]) | st.integers(1, lengths[-1]))
        loop = [
            (chain, start + every * at)
            for chain, start, length in zip(chains, starts, lengths, strict=False)
            for at in range(length)
        ]
        if draw(st.booleans()):  # side by side, as under vmap
            loop.sort(key=lambda pair: pair[1])
        rows += [Row(form, attempt, *pair, len(rows) + at) for at, pair in enumerate(loop)]
    return rows


def replay(rows):
    """For each form, chain and step, the row that stands after all attempts in turn."""
    standing = {}
    for attempt in sorted({row.attempt for row in rows}):
        own = [row for row in rows if row.attempt == attempt]
        for form, chain, step in list(standing):
            later = [row for row in own if row.form == form] or own
            before = [row for row in rows if row.attempt < attempt and _speaks_for(row, form, rows)]
            is_whole = min(row.chain for row in later) <= min(row.chain for row in before)
            later = [row for row in later if row.chain == chain] or (later if is_whole else [])
            if later and step >= min(row.step for row in later):
                del standing[form, chain, step]
        standing |= {(row.form, row.chain, row.step): row for row in own}
    return standing


def _speaks_for(row, form, rows):
    """In an attempt that lacks a form, its siblings stand in for it."""
    return row.form == form or all(each[:2] != (form, row.attempt) for each in rows)


def expected(rows):
    """For each form, its current rows by chain and step, and whether it is superseded."""
    found, left = {}, {form for form, *_ in replay(rows)}
    for form in {row.form for row in rows}:
        last = max(row.attempt for row in rows if row.form == form)
        until = rows if form in left else [row for row in rows if row.attempt <= last]
        found[form] = {key[1:]: row for key, row in sorted(replay(until).items()) if key[0] == form}
    return {
        form: (own, form not in left or _started_over(rows, form, own))
        for form, own in found.items()
    }


def _started_over(rows, form, standing):
    """Whether a sibling began a loop of the same attempt after this one had ended."""
    tracks = {(row.chain, row.attempt) for row in standing.values()}
    own = [row for row in rows if row.form == form and (row.chain, row.attempt) in tracks]
    first, attempt = min(row.step for row in own), max(row.attempt for row in own)
    for other, chain in {(row.form, row.chain) for row in rows if row.form != form}:
        theirs = [row for row in rows if row[:3] == (other, attempt, chain)]
        if len({row.step for row in theirs}) > 1 and chain in {row.chain for row in own}:
            start = min(theirs, key=lambda row: (row.step, -row.number))
            if start.number > own[-1].number and start.step <= first < max(r.step for r in own):
                return True
    return False


def without_openings(rows, numbers):
    """A NaN that a chain opens with may be a placeholder, and so is no finding."""
    first = {}
    for row in rows:
        first[row[:3]] = min(row.step, first.get(row[:3], row.step))
    return numbers - {row.number for row in rows if row.step == first[row[:3]]}


def blocks(rows, values, name="x"):
    """``values`` gives a row's number as a tree, or as an array, with a row's leading axis."""
    cuts = [at for at, row in enumerate(rows) if not at or row[:2] != rows[at - 1][:2]]
    for start, stop in zip(cuts, [*cuts[1:], len(rows)], strict=True):
        (form, *_), (attempt, *_), chain, step, number = zip(*rows[start:stop], strict=True)
        tree = values(form, np.array(number, float))
        yield runs.rows(step, tree, name, np.array(chain), attempt, seconds=number)

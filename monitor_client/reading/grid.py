"""From rows in order of arrival to a table of chains and steps."""

from typing import NamedTuple

import numpy as np

from monitor_client.protocol.records import Array

MISSING = -1


class Grid(NamedTuple):
    chains: Array
    steps: Array
    rows: Array
    """For each chain and step, the row that stands, or MISSING."""


def arrange(step: Array, chain: Array, attempt: Array) -> Grid:
    """A later attempt replaces earlier ones from its first step on. Within one, the last wins."""
    standing = np.flatnonzero(_not_replaced(step, chain, attempt))
    chains, chain_at = np.unique(chain[standing], return_inverse=True)
    steps, step_at = np.unique(step[standing], return_inverse=True)
    rows = np.full((len(chains), len(steps)), MISSING)
    np.maximum.at(rows, (chain_at, step_at), standing)
    return Grid(chains, steps, rows)


def _not_replaced(step: Array, chain: Array, attempt: Array) -> Array:
    """Each chain is cut at its own first step; one that an attempt lacks, at the attempt's."""
    standing = np.ones(len(step), bool)
    if attempt.min() == attempt.max():
        return standing
    chains, chain_at = np.unique(chain, return_inverse=True)
    order = np.argsort(attempt, kind="stable")
    never = np.iinfo(step.dtype).max
    cuts = np.full(len(chains), never)
    for rows in reversed(np.split(order, np.flatnonzero(np.diff(attempt[order])) + 1)):
        standing[rows] = step[rows] < cuts[chain_at[rows]]
        firsts = np.full(len(chains), never)
        np.minimum.at(firsts, chain_at[rows], step[rows])
        cuts = np.minimum(cuts, np.where(firsts == never, firsts.min(), firsts))
    return standing

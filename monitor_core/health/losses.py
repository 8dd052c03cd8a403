"""Tells a loss by its name, which is all that says of a scalar that it should fall."""

import re
from typing import NamedTuple

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.statistics import ERROR, MEAN

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LOSSES = {"loss", "losses", "nll", "mse", "rmse", "mae", "xent"}
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}
_WHOLE = _HELD_OUT | {"train", "training", "total", "mean", "avg", "batch", "epoch", "step"}
_WHOLE |= {"negative", "elbo"}
_MINIMISED = {"Energy", "Infidelity"}
"""What NetKet's drivers call their loss. It is a Monte Carlo estimate, with an error."""
_RECORDS = {"best", "min", "lowest"}
_OTHER_THINGS = {"scale", "scaling", "weight", "weights", "coef", "coeff", "count", "lr", "time"}
_OTHER_THINGS |= {"grad", "grads", "norm", "std", "var", "delta", "change", "diff", "ratio"}


class Loss(NamedTuple):
    leaf: int
    name: str
    is_whole: bool
    """False for a term such as ``kl_loss``, which may well rise while the whole falls."""
    is_record: bool
    """Whether it is the best so far, and so falls even if the loss only jitters."""
    may_wait: bool
    """Whether it may have no value at first, as ``best_loss`` and ``val_loss`` do."""

    @property
    def is_minimised(self) -> bool:
        """Whether it is what an optimiser works on. A held-out loss may rise by overfitting."""
        return self.is_whole and not self.may_wait


def among(series: CurrentSeries) -> list[Loss]:
    found, paths = [], [leaf.path for leaf in series.layout.leaves]
    if series.name.rpartition("/")[2] in _MINIMISED and {MEAN, ERROR} <= set(paths):
        leaf = series.layout.leaves[at := paths.index(MEAN)]
        if leaf.size == 1 and leaf.dtype.startswith("float"):
            return [Loss(at, series.name, is_whole=True, is_record=False, may_wait=False)]
    for at, leaf in enumerate(series.layout.leaves):
        if leaf.size != 1 or not leaf.dtype.startswith(("float", "int")):
            continue
        *above, last = map(_words, "/".join(filter(None, [series.name, leaf.path])).split("/"))
        # In loss/train and losses/kl, the word is one level up.
        words = last if last & _LOSSES or not above or above[-1] - _LOSSES else last | above[-1]
        if words & _LOSSES and not words & _OTHER_THINGS:
            name = f"{leaf.path} in {series.name}" if leaf.path else series.name
            may_wait = bool(words.union(*above) & (_HELD_OUT | _RECORDS))
            whole = words <= _LOSSES | _WHOLE
            found.append(Loss(at, name, whole, bool(words & _RECORDS), may_wait))
    return found


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}

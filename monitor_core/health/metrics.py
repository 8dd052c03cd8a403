"""Tells the scalars by which a run can be judged, from ``describe(goal=)`` and from their names."""

from typing import Literal, NamedTuple

from monitor_core.analysis import goals
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.goals import HELD_OUT, LOSSES, RECORDS, RIVALS, TRAINING, word_set
from monitor_core.analysis.statistics import ERROR, MEAN
from monitor_core.health.examination import RunView
from monitor_core.health.findings import Evidence, Finding

Kind = Literal["loss", "term", "rival", "return", "score"]
"""A *term*, such as ``kl_loss``, may rise while the whole loss falls. A *rival* is a loss of RL or
of a GAN, whose target moves. A *return* is what those are judged by, and a *score* is any other
measure of quality, such as an accuracy."""

_WHOLE = HELD_OUT | TRAINING | goals.SUMMARIES | RECORDS | goals.NEGATED
_WHOLE |= word_set("batch epoch step running smooth smoothed ema top topk token categorical sparse")
_WHOLE |= word_set("binary squared absolute relative")
_MINIMISED = {"Energy", "Infidelity"}
"""What NetKet's drivers call their loss. It is a Monte Carlo estimate, with an error."""
_SCORES = (goals.SCORES | goals.ERRORS | goals.LIKELIHOODS) - word_set("precision recall regret")
"""Those three may fall while all is well."""


class Metric(NamedTuple):
    series: CurrentSeries
    leaf: int
    name: str
    """As in ``list_runs``."""
    kind: Kind
    measure: str = ""
    """The word that says what it is, such as ``mse``."""
    sign: int = 1
    """Times this, lower is better."""
    stem: frozenset[str] = frozenset()
    """The words of its name, without those for the split. ``val_mse`` shares it with ``mse``."""
    is_goal: bool = False
    is_held_out: bool = False
    is_record: bool = False
    """Whether it is the best so far, and so improves even if the run only jitters."""

    @property
    def is_loss(self) -> bool:
        return self.kind in ("loss", "term", "rival")

    @property
    def may_wait(self) -> bool:
        """Whether it may have no value at first, as ``best_loss`` and ``val_loss`` do."""
        return self.is_held_out or self.is_record

    @property
    def is_minimised(self) -> bool:
        """Whether it is what an optimiser works on. A held-out loss may rise by overfitting."""
        return self.kind == "loss" and not self.may_wait

    @property
    def verbs(self) -> tuple[str, str]:
        """For getting better, and worse."""
        return ("fell", "rose") if self.sign > 0 else ("rose", "fell")

    def named(self, chain: int, text: str) -> str:
        """``text`` after the name of its chain, if there are several."""
        chains = self.series.chains
        return f"{self.series.chain_name(chain)}: {text}" if chains[0][0] < chains[-1][1] else text

    def finding(
        self,
        chain: int,
        step: int,
        until: int | None = None,
        positive: bool = False,
        **fields: object,
    ) -> Finding:
        """One that points at this scalar. If it is ``positive``, its axis is logarithmic."""
        evidence = Evidence(
            folder=self.series.folder, leaf=self.leaf, chain=chain, step=step, until=until
        )
        about = {"series": self.series.name, "leaf": self.series.layout.leaves[self.leaf].path}
        shown = {"evidence": evidence, "shown_in": "logarithmic_leaf" if positive else "leaf"}
        return Finding.model_validate(about | shown | {"of_leaf": True} | fields)


def of(run: RunView) -> list[Metric]:
    """A run's only loss is its whole loss, whatever else its name says."""
    found = [metric for series in run.series() for metric in among(series)]
    losses = [each for each in found if each.is_loss and not each.is_record]
    if len({each.stem for each in losses}) == 1:
        whole = [each for each in found if each.kind == "term" or each.name.endswith("loss/value")]
        return [each._replace(kind="loss") if each in whole else each for each in found]
    return found


def among(series: CurrentSeries) -> list[Metric]:
    leaves, paths = series.layout.leaves, [leaf.path for leaf in series.layout.leaves]
    if series.name.rpartition("/")[2] in _MINIMISED and {MEAN, ERROR} <= set(paths):
        at = paths.index(MEAN)
        if leaves[at].size == 1 and leaves[at].dtype.startswith("float"):
            return [Metric(series, at, series.name, "loss")]
    numbers = (at for at, leaf in enumerate(leaves) if leaf.size == 1)
    real = (at for at in numbers if not leaves[at].dtype.startswith("complex"))
    return [metric for at in real if (metric := _metric(series, at))]


def _metric(series: CurrentSeries, leaf: int) -> Metric | None:
    name = "/".join(filter(None, [series.name, series.layout.leaves[leaf].path]))
    if (direction := goals.direction(name, series.described)) is None:
        return None
    is_goal = name in series.described and series.described[name].goal is not None
    words, every = goals.telling_words(name), set(goals.words(name))
    measure = goals.measure(words) or ""
    # In loss_value it is no critic's. In value_loss and loss/value it is.
    kind = _kind(measure, set(words), every - {"value"} if name.endswith("_value") else every)
    if is_goal and (kind != "loss" or direction != goals.direction(name)):
        kind = "loss" if measure in LOSSES else kind or "score"
    if series.is_of_another_group and not is_goal:
        return None
    # A sampler's parameter may have any name.
    if kind is None or (series.role and not is_goal and measure not in ("loss", "losses", "nll")):
        return None
    return Metric(
        series=series,
        leaf=leaf,
        name=name,
        kind=kind,
        measure=measure,
        sign=1 if direction == "min" else -1,
        stem=frozenset(words) - _WHOLE,
        is_goal=is_goal,
        is_held_out=bool(every & HELD_OUT),
        is_record=bool(every & RECORDS) and not is_goal,
    )


def _kind(measure: str, words: set[str], every: set[str]) -> Kind | None:
    """``words`` are the telling ones of a name, and ``every`` has all of them."""
    others = words - _WHOLE - {measure}
    if measure in LOSSES or measure == "elbo":
        if every & RIVALS:
            return "rival"
        return "loss" if others <= LOSSES | {"elbo"} else "term"
    if measure in (
        "score",
        "fid",
        "kid",
        "mmd",
        "swd",
    ):  # a discriminator's scores are no measure of quality
        return None if every & RIVALS - {"gan", "policy"} else "return"
    if measure in goals.RETURNS:
        return "return"
    is_own = not every & RIVALS and (measure in goals.SCORES or not others)
    return "score" if measure in _SCORES and is_own else None

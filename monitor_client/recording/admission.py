"""This module decides which rows a run has room for, and tells the user of the others."""

from collections.abc import Iterator

from monitor_client import notices
from monitor_core.protocol import chains, limits
from monitor_core.protocol.forms import Forms
from monitor_core.protocol.records import Block, Series


class Admission:
    def __init__(self) -> None:
        self._forms = Forms()
        self._series_count = 0
        self._fits: dict[str, int] = {}
        self._chains: dict[Series, chains.Ranges] = {}
        self._gaps = 0
        self._warn = notices.Once()

    def has_rows(self, name: str) -> bool:
        return name in self._fits

    def forms(self, name: str) -> list[Series]:
        return [series for series in self._chains if series.name == name]

    def sort(self, block: Block) -> Iterator[Block]:
        """Its rows by the series that they join, but for those over the limit."""
        for form, rows in self._forms.sort(block):
            if form or self._begin(rows):
                self._fits[block.series.name] = block.fit
                yield rows

    def _begin(self, block: Block) -> bool:
        series = block.series
        if self._series_count >= limits.SERIES:
            self._warn(
                "series",
                f"this run has {limits.SERIES:,} series, the limit, so rows of {series.name!r} and "
                "of other new ones are dropped and counted. Keep the name fixed, and pass the "
                "number that changes as step= or chain=.",
            )
            return False
        if self._fits.get(series.name) == block.fit:  # a fresh fit may well be of another model
            self._warn(
                ("sibling", series.name),
                f"{series.name!r} was recorded with a new shape, dtype or tree. Nothing is lost: "
                "each form is stored as a series of its own under that name. To keep them in "
                "one, record a value whose shape is fixed, such as a mean over the batch.",
            )
        self._forms.begin(block)
        self._series_count += 1
        return True

    def with_known_chains(self, block: Block) -> Block:
        """Without the rows of new chains that are over the limit."""
        before = self._chains.get(block.series, [])
        after, kept = chains.admit(before, block, lambda: limits.CHAIN_GAPS - self._gaps)
        self._chains[block.series] = after
        self._gaps += chains.gaps(after) - chains.gaps(before)
        if len(kept) < len(block):
            self._warn(
                "chains",
                f"the ids of this run's chains have {limits.CHAIN_GAPS:,} gaps, the limit, so rows "
                f"of new chains of {block.series.name!r} are dropped and counted. Number the "
                "chains 0, 1, 2 and so on, and record a seed or an id as a leaf.",
            )
        return kept

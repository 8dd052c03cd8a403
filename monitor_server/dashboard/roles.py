"""Tells the page what role each series has and which of its chains are current."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Self

from pydantic import BaseModel, Field

from monitor_core.analysis.axes import Labelling
from monitor_core.analysis.current import CurrentRun, CurrentSeries, Role
from monitor_core.protocol.records import Description
from monitor_server.runs.frozen import FrozenRun

_TURN_SECONDS = 0.1


class SeriesLabels(BaseModel):
    """Those that fit the leaves of a series, as text."""

    dims: dict[int, list[str | None]] = Field(description="By the leaf's place in the series.")
    coords: dict[str, list[str]]
    digest: str = Field(description="Changes whenever they do.")


class SeriesRole(BaseModel):
    folder: str
    role: Role | None = None
    superseded: bool = Field(default=False, description="Whether a later fit has taken its place.")
    is_cut: bool = Field(default=False, description="Whether a later attempt replaced some rows.")
    warmup_apart: bool = Field(default=False, description="Whether its warm-up is a series too.")
    chains: list[tuple[int, int]] = Field(description="With current rows, as [first, last].")
    labels: SeriesLabels | None = None

    @classmethod
    def of(cls, series: CurrentSeries) -> Self:
        fields = {name: getattr(series, name) for name in cls.model_fields}
        fields["labels"] = _as_text(series.labels) if series.labels.leaves else None
        return cls(**fields)


@lru_cache(maxsize=64)
def _as_text(labels: Labelling) -> SeriesLabels:
    return SeriesLabels(
        dims={at: [axis.dimension for axis in axes] for at, axes in labels.leaves.items()},
        coords={name: list(map(str, own)) for name, own in labels.coords.items()},
        digest=labels.digest,
    )


class Roles(BaseModel):
    series: list[SeriesRole] = Field(description="Those whose role has been worked out so far.")
    draws: str | None = Field(description="The folder that the Sampler tab opens with.")


class RoleSurvey:
    """Keeps a run's roles up to date. With thousands of series, that takes several turns."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, SeriesRole]] = {}
        """Each with the run's count of rows when it was worked out."""
        self._described: Mapping[str, Description] = {}

    def behind(self, run: FrozenRun) -> bool:
        count = run.row_count
        return run.described != self._described or any(self._seen(f) < count for f in run.rows)

    def advance(self, run: FrozenRun, current: CurrentRun) -> Roles:
        """Blocks. A series that cannot be read has no role, and its panels say why."""
        deadline, count, draws = time.monotonic() + _TURN_SECONDS, run.row_count, None
        if run.described != self._described:  # a role can follow from that of another series
            self._known = {folder: (0, role) for folder, (_, role) in self._known.items()}
            self._described = run.described
        for folder in sorted(run.rows, key=self._seen):
            try:
                self._known[folder] = count, SeriesRole.of(current[folder])
            except ConnectionError:
                raise
            except Exception:
                self._known[folder] = (
                    count,
                    SeriesRole(folder=folder, chains=list(run.chains[folder])),
                )
            if time.monotonic() > deadline:
                break
        with suppress(Exception):
            found = current.with_role("draws") or current.with_role("warmup")
            draws = found[0].folder if found else None
        series = [self._known[folder][1] for folder in run.rows if folder in self._known]
        return Roles(series=series, draws=draws)

    def _seen(self, folder: str) -> int:
        return self._known.get(folder, (-1,))[0]

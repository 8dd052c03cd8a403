"""A run's writers: which are connected, when their silence makes it lost, and how far each lags."""

import bisect
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from pydantic import BaseModel, Field

from monitor_core.protocol import limits
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.messages import Hello
from monitor_server.runs.ledger import Ledger

_MILESTONES = 512


class ProcessState(BaseModel):
    index: int
    host: str
    rows: int
    connected: bool
    lag: float = Field(description="Seconds behind the most advanced process.")


@dataclass(eq=False)
class ConnectedWriter:
    """A writer that has connected again is here twice, until its old connection closes."""

    hello: Hello
    supported_controls: frozenset[str] = frozenset()


class Writers:
    def __init__(self) -> None:
        self.connected: set[ConnectedWriter] = set()
        self.lags = Lags()

    @property
    def supported_controls(self) -> frozenset[str]:
        """The controls that any of their loops would act on."""
        return frozenset(name for writer in self.connected for name in writer.supported_controls)

    def processes(self, ledger: Ledger) -> list[ProcessState]:
        """The processes of the latest attempt, if it is a multi-host job."""
        connected = {writer.hello.writer for writer in self.connected}
        found = [
            ProcessState(
                index=entry.origin.process.index,
                host=entry.origin.host,
                rows=entry.rows,
                connected=writer in connected,
                lag=0 if entry.ending else self.lags.of(writer),
            )
            for writer, entry in ledger.record.commit.newest.items()
            if entry.origin.process
        ]
        return sorted(found, key=lambda process: process.index)


class LostTimer:
    """Marks a run as lost when its writers fall silent without an ending, until one is back.

    The caller passes the time. A method that returns a bool says whether it changed the status.
    """

    def __init__(self) -> None:
        self._lost_at = 0.0

    def expect_writer(self, now: float) -> None:
        """Gives the writers of a run that was left running the time to connect again."""
        self._lost_at = now + limits.DISCONNECTED_SECONDS

    def on_message(self, ledger: Ledger, hello: Hello, now: float) -> bool:
        if not ledger.is_unfinished(hello.writer):
            return False
        self._lost_at = now + limits.SILENT_SECONDS
        return hello.live and ledger.set_lost(False)

    def on_disconnect(self, ledger: Ledger, hello: Hello, now: float) -> None:
        """Call when the run's last connection has closed. A spool's process will not be back."""
        if hello.writer in ledger.record.commit.newest:
            self._lost_at = now + (limits.DISCONNECTED_SECONDS if hello.live else 0)

    def check(self, ledger: Ledger, now: float) -> bool:
        return now > self._lost_at and ledger.set_lost(True)


class Lags:
    """A process lags by the time that the front took from that process's step to its own.

    So one that computes slowly and one whose upload is slow both show, and a clock that is wrong
    does not. Only series and bars that a process records count for it.
    """

    def __init__(self) -> None:
        self._fronts: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)
        """The steps that some process was the first to reach, each with its time."""
        self._steps: dict[str, dict[Hashable, int]] = defaultdict(dict)
        self._skews: dict[str, float] = {}

    def note(self, writer: str, frame: Frame, now: float) -> None:
        # The frame that came quickest gives the best idea of the writer's clock.
        skew = self._skews[writer] = min(now - frame.metadata.time, self._skews.get(writer, now))
        for block in frame.blocks:
            step, _, wall_time, *_ = block.columns
            last = int(step.argmax())
            track = (block.series.name, block.fit)
            self._reach(writer, track, int(step[last]), float(wall_time[last]) + skew)
        for bar in frame.metadata.bars:
            self._reach(
                writer, ("bar", bar.name, bar.pass_number), bar.done, frame.metadata.time + skew
            )

    def of(self, writer: str) -> float:
        lag = 0.0
        for track, step in self._steps[writer].items():
            front = self._fronts[track]
            passed = front[bisect.bisect_left(front, step, key=lambda milestone: milestone[0])]
            lag = max(lag, front[-1][1] - passed[1])
        return lag

    def _reach(self, writer: str, track: Hashable, step: int, time: float) -> None:
        steps, front = self._steps[writer], self._fronts[track]
        steps[track] = max(step, steps.get(track, step))
        if not front or step > front[-1][0]:
            front.append((step, time))
            if len(front) > _MILESTONES:  # the older half loses every other one
                del front[1 : _MILESTONES // 2 : 2]

"""What every run keeps unasked: step time, memory, compilations, and what ``probe`` saw of a step.

These are no rows. They ride in frames that are sent anyway, and a bounded number of them stays in
the commit record. So they cost no file, and no result, chart or check of a scalar meets them.
"""

from typing import Annotated, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat

from monitor_core.protocol import limits

MOST_FUNCTIONS = 8
"""Of each kind that a finding could be about."""
NOTICEABLE_SECONDS = 0.004
"""A device that waits less at each step is not held up by its input."""

_Text = Annotated[str, AfterValidator(lambda text: text[: limits.NAME_CHARS])]
_Seconds = Annotated[FiniteFloat, Field(ge=0)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Step = Annotated[int, Field(ge=-(2**63), lt=2**63)] | None
"""The latest that the run had recorded by then."""


class Sample(NamedTuple):
    wall_time: FiniteFloat
    step: _Step
    step_seconds: _Seconds | None
    """The mean since the sample before."""
    host_bytes: _Count
    device_bytes: _Count | None
    """On the fullest of the process's devices. A CPU does not say."""


class Compilation(NamedTuple):
    wall_time: FiniteFloat
    step: _Step
    function: _Text
    seconds: _Seconds
    """With its tracing and lowering."""
    changed: _Text
    """For a wrapped step: how its arguments differ from those of its last compilation."""


_Timed = TypeVar("_Timed", Sample, Compilation)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True)


class Recompiled(_Model):
    """A function that has been compiled several times since the loop began."""

    function: _Text
    count: _Count
    late: _Count
    """How many of those fell in the second half of the steps so far."""
    seconds: _Seconds
    step: _Step
    """Of its second compilation."""
    changed: _Text


class ProbedStep(_Model):
    """What ``probe`` has seen of a step that Python calls."""

    function: _Text
    step: _Step = None
    """Where its first call was."""
    work_seconds: _Seconds = 0.0
    idle_seconds: _Seconds = 0.0
    """How long the device works at each call, and then has nothing to do. 0 unless it was timed."""
    same_key: _Text | None = None
    """The argument that its random numbers come from, if that has never changed. "" for none."""
    file: Annotated[str, AfterValidator(lambda text: text[: limits.PROSE_CHARS])] | None = None
    line: _Count | None = None
    """Where it draws those."""


class Loop(_Model):
    """The latest attempt's, so far."""

    steps: _Count = 0
    seconds: _Seconds = 0.0
    compiling: _Text | None = None
    """The function that JAX has been at work on for a while."""
    recompiled: Annotated[tuple[Recompiled, ...], Field(max_length=MOST_FUNCTIONS)] = ()
    probed: Annotated[tuple[ProbedStep, ...], Field(max_length=MOST_FUNCTIONS)] = ()


class System(_Model):
    """A frame has the samples and compilations that are new."""

    samples: Annotated[tuple[Sample, ...], Field(max_length=limits.SYSTEM_SAMPLES)] = ()
    compilations: Annotated[tuple[Compilation, ...], Field(max_length=limits.COMPILATIONS)] = ()
    loop: Loop = Loop()

    def __or__(self, later: Self) -> Self:
        samples = _by_time(self.samples, later.samples)
        while len(samples) > limits.SYSTEM_SAMPLES:
            crowding = lambda at: samples[at + 1].wall_time - samples[at - 1].wall_time
            del samples[min(range(1, len(samples) - 1), key=crowding)]
        compilations = longest(_by_time(self.compilations, later.compilations))
        return self.model_construct(
            samples=tuple(samples), compilations=compilations, loop=later.loop
        )


def longest(compilations: list[Compilation]) -> tuple[Compilation, ...]:
    """As many as a run keeps, in their order."""
    kept = set(sorted(compilations, key=lambda each: -each.seconds)[: limits.COMPILATIONS])
    return tuple(each for each in compilations if each in kept)


def _by_time(known: tuple[_Timed, ...], new: tuple[_Timed, ...]) -> list[_Timed]:
    """A frame that did not reach the spool's disk is followed by one that says the same."""
    return sorted(dict.fromkeys(known + new), key=lambda each: each.wall_time)

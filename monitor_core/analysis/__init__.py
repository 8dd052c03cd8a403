"""What a run's rows mean. The reader and the server share it, and it does no I/O of its own.

Reading many rows takes time, so such functions are generators that pause now and then. The server
runs them in turns, and ``finish`` runs one to its end.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Work: TypeAlias = Generator[None, None, _Result]


def finish(work: Work[_Result]) -> _Result:
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

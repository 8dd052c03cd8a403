"""Says which extra to install when a library that few users need is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'This needs {error.name}. Install it with: pip install "jax-monitor[{extra}]"'
        raise ModuleNotFoundError(advice, name=error.name) from None

"""A twin that is compiled ahead of time: its stages pass for those of the user's own function."""

from functools import partial
from typing import Any

from monitor_client.lifecycle import active

_OF_OUTPUTS = frozenset({"out_info", "output_shardings", "output_formats"})


def result_of(result: Any, outlet: Any, words: Any) -> Any:
    """Takes the outputs of a twin. Its rows are put aside for the writer's thread."""
    if outlet is not None:
        active.defer(outlet, (words,), (words,))
    return result


class Stage:
    """Stands for JAX's ``Traced``, ``Lowered`` or ``Compiled``, and hides the output of rows."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return result_of(*self._stage(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stage"), name)
        if name in ("lower", "compile"):
            return partial(_next, found)
        if name == "out_tree":
            return found.children()[0]
        return found[0] if name in _OF_OUTPUTS else found


def _next(advance: Any, /, *args: Any, **kwargs: Any) -> Stage:
    if "_private_parameters" in kwargs:  # jax.export passes them, and would keep the extra output
        raise ValueError(
            "jax.export cannot take a function that records. Export it with JAX_MONITOR_DISABLED=1."
        )
    return Stage(advance(*args, **kwargs))

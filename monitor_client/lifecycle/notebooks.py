"""Shows a page inside a notebook, and lets its cells be run again."""

import html
import sys
from collections.abc import Callable
from typing import Any

_FRAME_PIXELS = 640


def shell() -> Any:
    """The IPython shell that this code runs in, or None."""
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


def after_this_cell(action: Callable[[], None]) -> None:
    if (ipython := shell()) is None:
        return

    def once(*_: object) -> None:
        ipython.events.unregister("post_run_cell", once)
        action()

    ipython.events.register("post_run_cell", once)


def iframe(url: str) -> str | None:
    """With a link, for a browser that cannot reach the address from inside the notebook."""
    if not url:
        return None
    address = html.escape(url)
    return (
        f'<a href="{address}" target="_blank" rel="noopener">{address}</a>'
        f'<iframe src="{address}" title="jax-monitor" width="100%" height="{_FRAME_PIXELS}" '
        'style="border: 1px solid #8884"></iframe>'
    )

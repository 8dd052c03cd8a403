"""Watch a jitted JAX loop from a browser.

The names in ``__all__`` are the whole public interface. They load on first use, so that
reading a run does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from monitor_client.lifecycle import system_exit as _system_exit

if TYPE_CHECKING:
    from monitor_client import integrations
    from monitor_client.buffering import buffered
    from monitor_client.importing.calls import import_runs
    from monitor_client.lifecycle.exits import Stopped
    from monitor_client.lifecycle.runs import Run, run
    from monitor_client.lifecycle.serving import serve
    from monitor_client.nans.wrapper import trace_nans
    from monitor_client.probing.wrapper import probe
    from monitor_client.reading.arviz_data import to_arviz
    from monitor_client.reading.health import findings
    from monitor_client.reading.listing import list_runs
    from monitor_client.reading.xarray_tree import open_run
    from monitor_client.tracing.calls import is_traced, progress, snapshot
    from monitor_client.tracing.describing import describe
    from monitor_client.tracing.logging import log
    from monitor_client.tracing.media import Image, Video
    from monitor_client.tracing.stopping import should_stop
    from monitor_client.watching import watch
    from monitor_core.protocol.messages import Converged

__all__ = [
    "Converged",
    "Image",
    "Run",
    "Stopped",
    "Video",
    "buffered",
    "describe",
    "findings",
    "import_runs",
    "integrations",
    "is_traced",
    "list_runs",
    "log",
    "open_run",
    "probe",
    "progress",
    "run",
    "serve",
    "should_stop",
    "snapshot",
    "to_arviz",
    "trace_nans",
    "watch",
]

_HOMES = {
    "Stopped": "monitor_client.lifecycle.exits",
    "Run": "monitor_client.lifecycle.runs",
    "run": "monitor_client.lifecycle.runs",
    "serve": "monitor_client.lifecycle.serving",
    "Converged": "monitor_core.protocol.messages",
    "import_runs": "monitor_client.importing.calls",
    "findings": "monitor_client.reading.health",
    "to_arviz": "monitor_client.reading.arviz_data",
    "list_runs": "monitor_client.reading.listing",
    "open_run": "monitor_client.reading.xarray_tree",
    "buffered": "monitor_client.buffering",
    "is_traced": "monitor_client.tracing.calls",
    "progress": "monitor_client.tracing.calls",
    "snapshot": "monitor_client.tracing.calls",
    "log": "monitor_client.tracing.logging",
    "Image": "monitor_client.tracing.media",
    "Video": "monitor_client.tracing.media",
    "describe": "monitor_client.tracing.describing",
    "trace_nans": "monitor_client.nans.wrapper",
    "probe": "monitor_client.probing.wrapper",
    "should_stop": "monitor_client.tracing.stopping",
    "watch": "monitor_client.watching",
}

_system_exit.wrap_sys_exit()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "integrations":
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = _HOMES[name]
        try:
            value = globals()[name] = getattr(import_module(home), name)
        except ModuleNotFoundError:
            if ".reading." not in home:
                raise
            # A missing extra is an error only when called, so that help() and import * work.
            return lambda *args, **kwargs: getattr(import_module(home), name)(*args, **kwargs)
        return value


def __dir__() -> list[str]:
    return __all__

"""``run`` and ``Run``, with which a user opens and closes a run by hand."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Self

from monitor_client import connection, runtime
from monitor_client.lifecycle import active, metadata, notebooks, resuming, serving
from monitor_client.recording.recorder import Recorder
from monitor_client.recording.stop_on import StopOn
from monitor_core import interrupts, names, settings
from monitor_core.analysis.values import with_settings
from monitor_core.protocol.messages import Converged
from monitor_core.protocol.records import EVERY_SERIES, RunUpdate


class Run:
    """A run that is being recorded, as ``run()`` returns it.

    In a ``with`` statement it is closed at the end, and marked ``failed`` if there was an
    exception. As the last line of a notebook's cell, it shows its page or, once it is
    closed, a summary that stays in the saved notebook.

    >>> import monitor_client as mc
    >>> run = mc.run("by hand")
    >>> loss = mc.snapshot("loss", 0.5, step=0)
    >>> run.flush()
    >>> mc.open_run(run.url)["loss"]["value"].item()
    0.5
    >>> run.close()
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        if recorder:
            _handles[recorder] = self

    @property
    def id(self) -> str:
        """The run's folder in the store, and what ``run(resume=...)`` takes."""
        return self._recorder.await_id() if self._recorder else "disabled"

    @property
    def url(self) -> str:
        """The run's page or, with ``store``, its folder. Empty under ``JAX_MONITOR_DISABLED``."""
        return self._recorder.server.url_of(self.id) if self._recorder else ""

    def update(
        self, *, config: object = None, tags: Iterable[str] | None = None, note: str | None = None
    ) -> None:
        """Adds settings, and replaces the tags or the note. None leaves each as it is.

        While the run is open this travels with its rows, so it needs no server. Afterwards it
        goes straight to the server, and raises OSError if that fails.

        >>> import monitor_client as mc
        >>> with mc.run("tuned", config={"model": {"width": 64}}) as run:
        ...     run.update(config={"model": {"size": 4_160}}, tags=["best"], note="No warm-up.")

        Args:
            config: Settings, as for ``run``. Nested ones are merged with those that are there.
            tags: All the tags that the run is to have.
            note: Any text.
        """
        if not (recorder := self._recorder):
            return
        update = metadata.checked_update("update", config, tags, note)
        if update.config:
            whole = with_settings(recorder.config, update.config)
            recorder.config = metadata.checked_config("update", whole)
        if update != RunUpdate() and not recorder.update(update):
            path, sent = connection.run_path(recorder.id), update.model_dump_json(exclude_none=True)
            try:
                connection.request(recorder.server, "PATCH", path, sent=sent)
            except OSError as error:
                if interrupts.raised(error):
                    raise
                raise OSError(
                    f"update(): the run is closed, and its server could not change it: {error} "
                    "Call update() before the run closes, and it needs no server."
                ) from None

    def flush(self) -> None:
        """Waits for the loops that this thread has started, and until their rows are in Zarr.

        If no server takes them, it warns and returns. They then wait in the spool, on this disk.
        """
        if self._recorder:
            runtime.wait_for_rows()
            self._recorder.flush()

    def close(self) -> None:
        """Flushes, and marks the run finished. Harmless to repeat."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        if self._recorder:
            self._recorder.scoped = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._recorder:
            active.close_recorder(self._recorder, error)
            if error and (itself := interrupts.unwrap(error)) is not error:
                raise itself from None

    def __repr__(self) -> str:
        return f"<Run {self.url or self.id}>"

    def _repr_html_(self) -> str | None:
        if not (recorder := self._recorder) or recorder in active.opened():
            return notebooks.iframe(self.url) if "://" in self.url else None
        from monitor_client.reading import summary  # most runs are never read

        return summary.as_html(
            recorder.server, serving.store_of(recorder.server), self.id, recorder.config
        )


_in_notebook: dict[str | None, Recorder] = {}
_handles: weakref.WeakValueDictionary[Recorder, Run] = weakref.WeakValueDictionary()


def run(
    name: str | None = None,
    *,
    config: object = None,
    server: str | None = None,
    store: str | os.PathLike[str] | None = None,
    id: str | None = None,
    resume: str | None = None,
    tags: Iterable[str] = (),
    stop_on: Iterable[str | Converged] = (),
    chains: Mapping[str, object] | None = None,
) -> Run:
    """Opens a run. Rows go to it until it is closed, also from code that was compiled earlier.

    >>> import monitor_client as mc
    >>> with mc.run("sweep", config={"rate": 0.1}):
    ...     loss = mc.snapshot("loss", 0.5, step=0)

    Args:
        name: Any text. By default, the name of the script.
        config: The run's settings: a dict, a dataclass, an ``argparse.Namespace`` or the like.
        server: The server's address. By default ``JAX_MONITOR_URL``, or ``127.0.0.1:8765``.
        store: A folder to record into, with no server to start. Many jobs may share it. By default
            ``JAX_MONITOR_STORE``, which comes before ``JAX_MONITOR_URL``.
        id: Makes the run with this id or, if it exists, resumes it. It may have up to 64 lower-case
            letters, digits, ``-`` and ``_``.
        resume: The id of a run to go on with, as a new attempt.
        tags: Words to find the run by, as in the search ``tag=baseline``. A resumed run keeps its
            own unless some are given.
        stop_on: Kinds of finding, such as ``"non_finite"``, and a ``Converged``. When the server
            finds that one holds, ``should_stop()`` turns true, and a monitored fit by NumPyro,
            PyMC or NetKet ends.
        chains: For a sweep under ``vmap``, the settings that differ by lane, such as
            ``{"lr": rates, "seed": seeds}``. For nested ``vmap``s, each has their shape.
    """
    if settings.disabled():
        return Run(None)
    if name is not None:
        name = names.check("run", name)
    conditions, target = _check_stop_on(stop_on), settings.target("run", server, store)
    update = metadata.checked_update("run", None, tags, None)
    lanes = None if chains is None else metadata.checked_chains(chains)
    resuming.check_ids(id, resume)
    settings.check_store(target)
    runtime.wait_for_rows()  # rows of loops dispatched before now belong to the run before
    # When a cell is run again, nothing is left that could close the run that it opened before.
    if (earlier := _in_notebook.pop(name, None)) and not earlier.scoped:
        active.close_recorder(earlier, None)
    _close_abandoned()
    if given := id or resume:
        resuming.prepare(given, target, must_exist=id is None)
    follows = resuming.count_writers(id, target) if id else None
    recorder = active.open_recorder(
        name, config, target, given, conditions, by_id=id is not None, follows=follows
    )
    if lanes:
        recorder.describe(EVERY_SERIES, lanes)
    if update.tags:
        recorder.update(update)
    if notebooks.shell():
        _in_notebook[name] = recorder
    return Run(recorder)


def _close_abandoned() -> None:
    """Closes the runs that can get no more rows, as in a sweep that never closes one.

    A run whose ``Run`` is gone will not be closed by the program. So for good it takes the rows
    that would go to older runs of its thread, and to those of threads that have ended.
    """
    takers: set[threading.Thread] = set()
    for recorder in reversed(active.opened()):
        if (thread := recorder.thread) and recorder not in _handles:
            if thread in takers or (takers and not thread.is_alive()):
                active.close_recorder(recorder, None)
            takers.add(thread)


def _check_stop_on(given: object) -> StopOn:
    fix = 'Write it as stop_on=["non_finite", mc.Converged()].'
    if isinstance(given, str | Converged):
        given = [given]
    if not isinstance(given, Iterable):
        raise TypeError(f"run(): stop_on must be a list, not {given!r}. {fix}")
    kinds, criteria = set(), set()
    for each in given:
        if isinstance(each, Converged):
            criteria.add(Converged(float(each.ess), float(each.r_hat)))
        elif not isinstance(each, str):
            raise TypeError(f"run(): stop_on has {each!r}, which is not a condition. {fix}")
        elif each in (known := _kinds_of_finding()):
            kinds.add(each)
        else:
            raise ValueError(
                f"run(): stop_on has {each!r}, which is not a kind of finding. Choose from "
                f"{', '.join(known)}, or pass mc.Converged()."
            )
    if len(criteria) > 1:
        raise ValueError("run(): stop_on has more than one Converged. Keep one.")
    return StopOn(frozenset(kinds), next(iter(criteria), None))


def _kinds_of_finding() -> list[str]:
    from monitor_core.health import examination  # most runs never need the checks

    return examination.kinds()

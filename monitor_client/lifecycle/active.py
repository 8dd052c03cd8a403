"""The runs that are open in this process, and which of them each row goes to."""

import math
import os
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from monitor_client import compilations, job_server, notices, runtime
from monitor_client.lifecycle import exits, metadata, multihost
from monitor_client.recording.backlog import Packer
from monitor_client.recording.packed import CallSite, TracedDescription
from monitor_client.recording.recorder import Recorder
from monitor_client.recording.stop_on import StopOn
from monitor_core import interrupts, masking, settings
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Hello, Process
from monitor_core.protocol.records import INTERRUPTED, Array, Ending
from monitor_core.settings import Server


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: tuple[Recorder, ...] = ()
        self.closing: set[Recorder] = set()
        self.traced_descriptions: defaultdict[str, TracedDescription] = defaultdict(
            TracedDescription
        )
        self.compiled: deque[compilations.Compiled] = deque(maxlen=limits.COMPILATIONS)
        """While no run was open. A run that opens itself at its first row takes them."""
        self.exit: exits.Exit | None = None
        self.warn = notices.Once()


_state = _State()


def prepare() -> None:
    """Called at trace time, the last moment at which an error does not land in a running loop."""
    if not _state.open:
        settings.check()
    runtime.expect_rows()
    compilations.listen(_on_compiled)
    exits.register(_close_all)


def _on_compiled(event: compilations.Compiled) -> None:
    recorders, thread = _state.open, threading.current_thread()
    own = [each for each in recorders if each.thread is thread] or recorders
    (own[-1].system.compiled if own else _state.compiled).append(event)


def open_recorder(
    name: str | None,
    config: object,
    server: Server,
    resume: str | None,
    stop_on: StopOn,
    by_hand: bool = True,
    by_id: bool = False,
    follows: int | None = None,
) -> Recorder:
    """With ``by_id``, the run to ``resume`` is made if it does not exist."""
    writer, index = secrets.token_hex(8), runtime.process_index()
    process = None if index is None else Process(job=writer, index=index)
    hello = Hello(
        run=resume or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}",
        writer=writer,
        name=masking.name(name) if name else (None if resume else metadata.script_name()),
        first_name=metadata.script_name() if by_id else None,
        resumed=resume is not None and not by_id,
        by_id=by_id,
        follows=follows,
        restore=by_id,  # the id of a deleted run may be used again
        origin=metadata.origin(config, process),
        ticket=multihost.ticket(server, resume, by_hand, by_id) if process else None,
        criterion=stop_on.criterion,
    )
    exits.register(_close_all)
    if server.store:
        job_server.of(server.store, afresh=True)
    with _state.lock:
        recorder = Recorder(hello, server, lambda: _find_devices(hello), stop_on)
        _state.open = (*_state.open, recorder)
        recorder.system.compiled.extend(() if by_hand else _state.compiled.copy())
        _state.compiled.clear()
    compilations.listen(_on_compiled)
    exits.interruption.forget()
    if len(_state.open) > limits.QUIET_RUNS:
        _state.warn(
            "crowded",
            f"{len(_state.open)} runs are open, and each holds four of the process's file "
            "descriptors. Close a run when it is done: use `with mc.run(...):`, or run.close().",
        )
    if process and by_hand and not server.store:  # a store's server has yet to start
        recorder.await_id()
    return recorder


def _find_devices(hello: Hello) -> tuple[str, ...]:
    if hello.ticket is None and runtime.process_count() > 1:
        _state.warn(
            "early",
            "this run was opened before jax.distributed.initialize(), so each process has a run "
            "of its own. Call run() after it, and they share one.",
        )
    return runtime.devices()


def close_recorder(recorder: Recorder, error: BaseException | None) -> None:
    ending = exits.ending_for(error)
    interrupted = ending.status == "stopped" and not isinstance(error, exits.Stopped)
    try:
        if interrupted:
            runtime.wait_briefly()
        elif recorder in _state.open:
            interrupted = not runtime.wait_for_rows()
    except BaseException as interrupt:
        ending, interrupted = exits.ending_for(interrupt), True
        raise
    finally:
        if interrupted:
            exits.interruption.note()
        _close([recorder], ending, math.inf)
        if interrupted:  # closing may have taken longer than it is remembered
            exits.interruption.note()


def deliver(site: CallSite, lines: Array | Callable[[], Array], span: float = 0.0) -> None:
    """For a callback's rows. Called from inside the user's loop, so no fault may escape it."""
    try:
        lines = lines() if callable(lines) else lines
        while (recorder := current()) and not recorder.record(site, lines, span):
            _forget(recorder)
    except Exception as error:
        _report_fault(site, error)
    else:
        if recorder is None and _state.exit:
            _state.exit.on_late_row(_state.warn)


def defer(packer: Packer, values: Sequence[Any], on_device: Sequence[Any]) -> None:
    """The same for a call from Python. The arguments are as for ``Backlog.add``."""
    try:
        while (run := current()) and not run.backlog.add(packer, values, on_device):
            _forget(run)
    except Exception as error:
        _report_fault(packer.sites[0], error)
    else:
        if run is None and _state.exit:
            _state.exit.on_late_row(_state.warn)


def _report_fault(site: CallSite, error: Exception) -> None:
    if interrupts.raised(error):
        raise error
    _state.warn("fault", f"rows of {site.name!r} could not be recorded: {error!r}")


@runtime.also_wait
def _settle_backlogs() -> None:
    for recorder in _state.open:
        recorder.backlog.settle()


def traced_description(name: str) -> TracedDescription:
    """Shared by all that is traced under ``name`` until a run closes."""
    return _state.traced_descriptions[name]


def opened() -> tuple[Recorder, ...]:
    """The open runs, oldest first."""
    return _state.open


def current() -> Recorder | None:
    """The run that a row would go to now, opened if need be."""
    recorders = _state.open
    if len(recorders) == 1:
        return recorders[0]
    if recorders:
        return _choose(recorders)
    with _state.lock:
        if _state.open:
            return _state.open[-1]
        if _state.exit:
            return None
        if exits.interruption.recent:
            _state.warn(
                "interrupted",
                "rows of a loop that runs on after Ctrl-C or another signal are not recorded.",
            )
            return None
        recorder = open_recorder(None, None, settings.server(), None, StopOn(), by_hand=False)
        recorder.thread = None  # it belongs to no thread in particular
        return recorder


def _choose(recorders: tuple[Recorder, ...]) -> Recorder:
    """The newest run that this thread opened, or else the newest."""
    thread = threading.current_thread()
    for recorder in reversed(recorders):
        if recorder.thread is thread:
            return recorder
    if len({recorder.thread for recorder in recorders if recorder.thread}) > 1:
        _state.warn(
            "threads",
            "several threads have a run open, and JAX delivers rows on threads of its own, so "
            "such rows go to the newest run. Use one process for each run, or one run with "
            "different names or chains.",
        )
    return recorders[-1]


def _forget(recorder: Recorder) -> None:
    with _state.lock:
        _state.open = tuple(other for other in _state.open if other is not recorder)


def _close(recorders: Iterable[Recorder], ending: Ending, deadline: float) -> None:
    recorders = list(recorders)
    _state.traced_descriptions.clear()
    try:
        for recorder in recorders:
            if ending != INTERRUPTED and deadline == math.inf and not interrupts.running():
                recorder.replays.wait()
    finally:
        for recorder in recorders:
            recorder.replays.abandon()
            _state.closing.add(recorder)
            _forget(recorder)
            recorder.end(ending)
    for recorder in recorders:
        recorder.close(deadline)
        _state.closing.discard(recorder)


def _close_all(exit: exits.Exit) -> None:
    _state.exit = exit
    _close([*_state.open, *_state.closing], exit.ending, exit.deadline)


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, so it leaves the parent's runs alone."""
    global _state
    _inherited.append(_state)  # collecting it would close the parent's event loops
    _state = _State()


_inherited: list[_State] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

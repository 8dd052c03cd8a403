"""``import_runs``, which finds the runs in a source, stores each, and says what it left out."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from monitor_client import connection, notices
from monitor_client.importing import folders, storing
from monitor_client.importing.found import Candidate, FoundRun
from monitor_client.lifecycle import metadata
from monitor_client.recording.terminal import SafeTqdm
from monitor_core import names, settings
from monitor_core.names import printable
from monitor_core.protocol import limits
from monitor_core.protocol.records import Series
from monitor_core.settings import Server

_NAMED = 20
_TAKES = "Pass a folder of TensorBoard's logs, a netCDF file of ArviZ's, or ArviZ's data itself."


class Imported(NamedTuple):
    ids: list[str]
    faults: list[str]
    """Each names a file whose run was left out."""


def import_runs(
    source: object, *, server: str | None = None, store: str | os.PathLike[str] | None = None
) -> list[str]:
    """Stores TensorBoard's logs or ArviZ's fits as runs, and returns their ids.

    Importing again makes no second copy, and adds what has been logged since. A warning counts and
    names what is skipped, such as audio. A run with a damaged file is left out whole, with a
    warning that names the file, or with a ValueError if no other run could be read.

    >>> import numpy as np, xarray as xr, monitor_client as mc
    >>> posterior = xr.Dataset({"mu": (("chain", "draw"), np.arange(6.0).reshape(2, 3))})
    >>> ids = mc.import_runs(xr.DataTree.from_dict({"posterior": posterior}))
    >>> mc.import_runs(xr.DataTree.from_dict({"posterior": posterior})) == ids
    True

    Args:
        source: A folder, which is searched at every depth; an event file; a netCDF file; or an
            ``InferenceData`` or ``DataTree``. Each folder that has event files is one run.
        server: As for ``run``.
        store: As for ``run``.
    """
    ids, faults = import_to(source, settings.target("import_runs", server, store))
    for fault in faults:
        notices.warn(fault)
    return ids


def import_to(source: object, server: Server) -> Imported:
    candidates = _candidates(source)
    settings.check_store(server)
    connection.request(server, "GET", "api/access")  # before minutes of reading
    shown = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    command = ["jax-monitor", "import", names.valid(shown)] if shown else []
    ids: list[str] = []
    faults: list[str] = []
    total = sum(each.nbytes for each in candidates)
    options = {"unit": "B", "unit_scale": True, "disable": not total}
    with SafeTqdm(desc="jax-monitor: importing", total=total, **options) as bar:
        for candidate in candidates:
            end = bar.n + candidate.nbytes
            try:
                run = _within_limits(candidate.read(bar.update))
            except (ValueError, OSError) as error:
                faults.append(printable(str(error)))
                bar.update(end - bar.n)
                continue
            stored = storing.store(run, server, command, ids) if run.blocks or run.config else None
            ids += [stored.id] if stored else []
            with bar.external_write_mode():
                _report(run, stored, server)
    if not ids:
        raise ValueError(" ".join(faults) or f"{shown or 'It'} has nothing that can be imported.")
    return Imported(ids, faults)


def _candidates(source: object) -> list[Candidate]:
    """Each library is imported only if its files are there."""
    if not isinstance(source, str | os.PathLike):
        kinds = {each.__name__ for each in type(source).__mro__}
        if not kinds & {"InferenceData", "DataTree", "Dataset"}:
            raise TypeError(f"import_runs(): source is a {type(source).__name__}. {_TAKES}")
        from monitor_client.importing import arviz_fits

        return [arviz_fits.of_object(source)]
    if "://" in os.fspath(source):
        raise ValueError(f"{source} is not on this machine. Copy it to a folder, and import that.")
    if (
        not os.fspath(source)
        or not (path := Path(os.path.abspath(Path(source).expanduser()))).exists()
    ):
        raise FileNotFoundError(f"There is nothing at {os.fspath(source)!r}. {_TAKES}")
    logs, fits = folders.search(path)
    found = []
    if logs:
        from monitor_client.importing import tensorboard_logs

        found += tensorboard_logs.candidates(path if path.is_dir() else path.parent, logs)
    if fits:
        from monitor_client.importing import arviz_fits

        found += map(arviz_fits.of_file, fits)
    if not found:
        raise ValueError(f"{path} holds neither TensorBoard's events nor a fit. {_TAKES}")
    return found


def _within_limits(run: FoundRun) -> FoundRun:
    run.name = names.valid(run.name)[-limits.NAME_CHARS :]
    config = metadata.checked_config(f"{run.name}: import_runs", run.config)
    run.config = config if isinstance(config, dict) else {}
    kept: set[Series] = set(list(dict.fromkeys(b.series for b in run.blocks))[: limits.SERIES])
    for block in run.blocks:
        if block.series not in kept:
            run.skipped[f"{block.series.name} (over {limits.SERIES:,} series)"] += len(block)
    run.blocks = [block for block in run.blocks if block.series in kept]
    return run


def _report(run: FoundRun, stored: storing.Stored | None, server: Server) -> None:
    name = printable(run.name)
    if stored:
        rows = f"{stored.rows:,} {'' if stored.is_new else 'new '}row{'s' * (stored.rows != 1)}"
        done = "imported" if stored.is_new else "already there, with"
        notices.info(f"{name}: {done} {rows}: {server.url_of(stored.id)}")
    for remark in [*run.remarks, *_skipped(run.skipped)]:
        notices.warn(f"{name}: {printable(remark)}")


def _skipped(counts: Counter[str]) -> Iterable[str]:
    items = [f"{count:,} × {what}" for what, count in counts.items()]
    for start in range(0, len(items), _NAMED):
        yield f"skipped {'; '.join(items[start : start + _NAMED])}."

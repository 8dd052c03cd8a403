"""Parses the command line, and runs the command that it names.

Each command imports what it needs when it runs, so that none waits for another's libraries.
"""

import argparse
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monitor_client import connection, notices
from monitor_core import settings
from monitor_core.names import printable
from monitor_core.protocol.layout import LEASES, METADATA
from monitor_core.settings import Server

if TYPE_CHECKING:
    from monitor_core.store.files import Place

Command = Callable[[argparse.Namespace], int]

_DEFAULT_STORE = "runs"
_EXPLAINED = (OSError, ValueError, ImportError)
_RUN_HELP = "its id, folder or URL"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command: Callable[[argparse.Namespace], int] = arguments.command
    try:
        return command(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jax-monitor", description="Watch jitted JAX loops in a browser.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=metadata.version("jax-monitor"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[argparse.Namespace], int], about: str
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=run)
        return sub

    for sub in (
        add("serve", _serve, "Store runs, and serve the dashboard."),
        add("demo", _demo, "Serve, and record samplers, a NaN, a sweep and a network to watch."),
    ):
        sub.add_argument(
            "--store",
            default=settings.variable("STORE") or _DEFAULT_STORE,
            metavar="DIR|URL",
            help="or s3://bucket/prefix; default: JAX_MONITOR_STORE, or ./runs",
        )
        sub.add_argument("--guest", action="store_true", help=argparse.SUPPRESS)  # for mc.serve()
        sub.add_argument("--host", default=settings.DEFAULT_HOST, help="default: %(default)s")
        sub.add_argument(
            "--port", type=_port, default=settings.DEFAULT_PORT, help="default: %(default)s"
        )
        sub.add_argument(
            "--token",
            help="default: JAX_MONITOR_TOKEN, or one that it makes if it needs one",
        )
        sub.add_argument(
            "--read-token",
            metavar="TOKEN",
            help="a second token, which may only read; default: JAX_MONITOR_READ_TOKEN",
        )
        sub.add_argument(
            "--allow-host",
            action="append",
            default=[],
            metavar="NAME",
            help="a name under which a reverse proxy offers the server; may be repeated",
        )
        sub.add_argument(
            "--valkey",
            metavar="URL",
            help="joins the other servers of a bucket; default: JAX_MONITOR_VALKEY",
        )
        sub.add_argument(
            "--notify",
            action="append",
            metavar="URL",
            help="a webhook, or an address of Apprise's, to tell of findings and endings; may be "
            "repeated; default: JAX_MONITOR_NOTIFY",
        )
        sub.add_argument(
            "--public-url",
            type=_public_url,
            default=settings.variable("PUBLIC_URL") or None,
            metavar="URL",
            help="the dashboard's address, for the links in notices; default: "
            "JAX_MONITOR_PUBLIC_URL, or this server's own",
        )
        sub.add_argument(
            "--log-format", choices=["text", "json"], default="text", help="default: %(default)s"
        )

    sub = add("sync", _sync, "Send the rows that finished or killed processes left in the spool.")
    sub.add_argument("folder", nargs="?", type=Path, help="a spool; default: this machine's")
    sub.add_argument(
        "--server",
        metavar="URL",
        help="default: a run's own store, or JAX_MONITOR_URL, or where it was headed",
    )
    sub.add_argument(
        "--restore", action="store_true", help="bring deleted runs back, with their spooled rows"
    )
    _add_run_commands(add)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65_535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port. Use 1 to 65535, or 0 for any.")
    return int(text)


def _public_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text):
        raise argparse.ArgumentTypeError(
            "write it as https://host[:port][/path], with no token. The same goes for "
            "JAX_MONITOR_PUBLIC_URL."
        )
    return text.rstrip("/")


def _fail(error: object) -> int:
    notices.info(f"error: {error}")
    return 1


def _token(given: str | None, variable: str) -> str | None:
    token = given or settings.variable(variable)
    return settings.check_token(token) if token else None


def _serve(
    arguments: argparse.Namespace, on_listening: Callable[[Server], None] = lambda _: None
) -> int:
    from monitor_core.store.root import StoreError
    from monitor_server.cli.launch import LaunchError, LaunchOptions, serve

    try:
        token, read_token = (
            _token(arguments.token, "TOKEN"),
            _token(arguments.read_token, "READ_TOKEN"),
        )
    except ValueError as error:
        return _fail(error)
    if token and token == read_token:
        return _fail("--read-token is the same as --token, so its holders could write. Change one.")
    options = LaunchOptions(
        store=arguments.store,
        host=arguments.host,
        port=arguments.port,
        token=token,
        read_token=read_token,
        allowed_hosts=arguments.allow_host,
        valkey=arguments.valkey or settings.variable("VALKEY"),
        json_logs=arguments.log_format == "json",
        notify=arguments.notify or (settings.variable("NOTIFY") or "").split(),
        public_url=arguments.public_url,
        role="guest" if arguments.guest else "main",
    )
    try:
        serve(options, on_listening)
    except (LaunchError, StoreError) as error:
        return _fail(error)
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    """The sampler gets a process of its own, as a user's would: the server never imports JAX."""
    try:
        if settings.disabled():
            return _fail("JAX_MONITOR_DISABLED is set, so the demo would record nothing. Unset it.")
    except ValueError as error:
        return _fail(error)
    samplers: list[subprocess.Popen[bytes]] = []

    def start(server: Server) -> None:
        aimed = {"JAX_MONITOR_URL": server.url, "JAX_MONITOR_TOKEN": server.token or ""}
        aimed["JAX_MONITOR_STORE"] = ""
        command = [sys.executable, "-m", "monitor_client.demo"]
        samplers.append(subprocess.Popen(command, env=os.environ | aimed))

    # uvicorn raises a signal again once it has shut down; this makes that unwind the stack.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _serve(arguments, start)
    finally:
        for sampler in samplers:
            sampler.kill()
            sampler.wait()


def _sync(arguments: argparse.Namespace) -> int:
    from monitor_client.recording import sync

    root = arguments.folder or settings.spool_root()
    if arguments.folder and not root.is_dir():
        return _fail(f"{root} is not a folder. Pass the spool that you copied, or nothing.")
    try:
        os.listdir(root)
    except OSError as error:
        # The usual folder does not exist until a run has been spooled.
        if not isinstance(error, FileNotFoundError) or settings.variable("SPOOL"):
            fix = "" if arguments.folder else " Set JAX_MONITOR_SPOOL as it was for the run."
            return _fail(f"the spool {root} cannot be read ({error.strerror}).{fix}")
    try:
        server = settings.server(arguments.server) if arguments.server else None
        address = settings.variable("URL") and not server
        default = settings.server_of_url() if address else None
    except ValueError as error:
        return _fail(error)
    folders, faults = sync.spools(root), 0
    if not folders:
        notices.info(f"nothing waits in {root}")
    for folder, outcome in sync.send_all(folders, server, arguments.restore, default):
        notices.info(f"{folder.name}: {outcome.kind}: {outcome.detail}")
        faults += outcome.kind in ("failed", "damaged")
    return 1 if faults else 0


def _add_run_commands(add: Callable[[str, Command, str], argparse.ArgumentParser]) -> None:
    listing = add("runs", _reported(_list), "List the runs, newest first.")
    listing.add_argument(
        "query", metavar="SEARCH", nargs="?", default="", help="as on the page, such as 'loss<0.1'"
    )
    listing.add_argument(
        "--json", action="store_true", help="print JSON, with each run's config and results"
    )
    stop = add("stop", _reported(_stop), "Ask a run to stop, if it listens for that.")
    stop.add_argument("run", metavar="RUN", help=_RUN_HELP)
    remove = add("rm", _reported(_remove), "Delete runs that are not running, for good.")
    remove.add_argument("runs", metavar="RUN", nargs="+", help=_RUN_HELP)
    imports = add("import", _import, "Store TensorBoard's logs, or a netCDF file of ArviZ's.")
    imports.add_argument("paths", metavar="PATH", nargs="+", help="a folder or a file")
    export = add("export", _reported(_export), "Write a run's rows, its fit or a report to a file.")
    export.add_argument("run", metavar="RUN", help=_RUN_HELP)
    export.add_argument(
        "file", metavar="FILE", type=Path, help="ending in .npz, .csv, .nc or .html"
    )
    export.add_argument(
        "--series", action="append", metavar="NAME", help="default: all; may be repeated"
    )
    check = add("check", _check, "Print a run's findings, and exit with its verdict.")
    check.epilog = (
        "It exits with 0 if the run is well or has only warnings, 1 if it has problems or has "
        "failed, and 2 if it could not be judged."
    )
    check.add_argument("--strict", action="store_true", help="exit with 1 on warnings too")
    check.add_argument("run", metavar="RUN", help=_RUN_HELP)
    show = add("show", _reported(_show), "Show a run's status, bars, scalars and health.")
    show.add_argument("run", metavar="RUN", help=_RUN_HELP)
    show.add_argument("--follow", action="store_true", help="keep it current until the run ends")
    show.add_argument("--all", action="store_true", help="show every scalar and bar")
    for sub in (listing, stop, remove, imports, export, check, show):
        where = sub.add_mutually_exclusive_group()
        where.add_argument("--server", metavar="URL", help="default: JAX_MONITOR_URL")
        about = "a store's folder, with no server; default: JAX_MONITOR_STORE"
        about += ", or ./runs if no server answers" * (sub not in (stop, imports))
        where.add_argument("--store", metavar="DIR", help=about)


def _reported(action: Callable[[argparse.Namespace], None]) -> Command:
    @functools.wraps(action)
    def command(arguments: argparse.Namespace) -> int:
        try:
            action(arguments)
        except BrokenPipeError:  # as under `| head`
            return 0
        except _EXPLAINED as error:
            notices.info(f"error: {printable(str(error))}")
            return 1
        return 0

    return command


def _where(arguments: argparse.Namespace) -> Server | Path:
    if named := arguments.store or (not arguments.server and settings.variable("STORE")):
        if "://" in named:
            raise ValueError("--store takes a folder here. For a bucket, pass its --server.")
        if not (store := Path(named).expanduser()).is_dir():
            raise FileNotFoundError(f"{store} is not a folder. Pass the server's --store.")
        return store
    server = settings.server(arguments.server)
    if not (arguments.server or settings.variable("URL")) and Path(_DEFAULT_STORE).is_dir():
        try:
            connection.request(server, "GET", "api/health")
        except connection.NoServerError:
            notices.info(
                f"no server of yours answers at {server.url}, so this uses ./{_DEFAULT_STORE}"
            )
            return Path(_DEFAULT_STORE)
    return server


def _is_path(run: str) -> bool:
    return "/" in run or os.sep in run


def _find(run: str) -> tuple[Server | Path | None, str]:
    """The server or store that a run's URL or folder names, and its id. An id alone names none."""
    if not _is_path(run):
        return None, run
    from monitor_client.reading import sources
    from monitor_core.store.files import OnDisk

    place = sources.locate(run)
    if isinstance(place, sources.Served):
        return place.server, place.run_id
    if isinstance(place, OnDisk):
        folder = Path(os.path.normpath(place.path))
        return folder.parent, folder.name
    raise ValueError(f"{run} is in a bucket. Pass the run's id, and its server as --server.")


def _list(arguments: argparse.Namespace) -> None:
    from monitor_server.cli.terminal import Terminal

    where = _where(arguments)
    runs = _runs_in(where, arguments.query, arguments.json or bool(arguments.query))
    runs.sort(key=lambda run: (run["started"], run["id"]), reverse=True)
    if isinstance(where, Path):
        from monitor_client.reading import listing

        found = listing.damage_in(where, [run["id"] for run in runs if not run["damaged"]])
        for run in runs:
            run |= {"damaged": True, "trouble": found[run["id"]]} if run["id"] in found else {}
    if arguments.json:
        print(json.dumps(runs, indent=1))
        return
    table = []
    for run in runs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"]))
        status = "damaged" if run.get("damaged") else run["status"]
        table.append((run["id"], status, started, f"{run['rows']:,}", run["name"]))
    Terminal().print_table(["ID", "STATUS", "STARTED", "ROWS", "NAME"], table, numeric="ROWS")


def _runs_in(where: Server | Path, query: str, with_results: bool) -> list[dict[str, Any]]:
    from monitor_client.reading import listing, sources
    from monitor_core.analysis.values import named
    from monitor_core.store.files import OnDisk

    runs = list(listing.served_runs(where) if isinstance(where, Server) else _stored_runs(where))
    for run in runs:
        if with_results and run.get("results") is None:
            place = (
                sources.Served(where, run["id"])
                if isinstance(where, Server)
                else OnDisk(where / run["id"])
            )
            run["results"] = named(listing.compute_results(place))
    if not query:
        return runs
    listed = list(map(listing.from_server_item, runs))
    found = {run.id for run in listing.find(where, listed, query)}
    return [run for run in runs if run["id"] in found]


def _stored_runs(store: Path) -> Iterator[dict[str, Any]]:
    """Takes no lock, so it works beside a server."""
    from monitor_client.reading import health
    from monitor_core import lease
    from monitor_core.store import aside
    from monitor_core.store.files import OnDisk
    from monitor_core.store.record import RunRecord
    from monitor_server.runs import summaries

    lease.held((store / LEASES).glob("[!.]*"))  # so that no run's status need wait by itself
    for file in store.glob(f"*/{METADATA}"):
        try:
            record = RunRecord.of(aside.read_attributes((place := OnDisk(file.parent)).fetch))
            record.status = health.stored_status(place, record)
            run = summaries.of_record(file.parent.name, record)
        except (OSError, ValueError, KeyError, TypeError):
            run = summaries.of_damaged(file.parent.name, f"{file} cannot be read")
        yield summaries.RunItem.of(run, run.results).model_dump()


def _stop(arguments: argparse.Namespace) -> None:
    where, run_id = _find(arguments.run)
    if arguments.store and not where:
        where = _where(arguments)
    if isinstance(where, Path) and not arguments.server:
        where = settings.store(where)  # its own server passes the request to the run's
    server = where if isinstance(where, Server) else settings.server(arguments.server)
    connection.request(server, "POST", f"{connection.run_path(run_id)}/stop")
    notices.info(f"asked run {run_id} to stop.")


def _remove(arguments: argparse.Namespace) -> None:
    places: dict[Server | Path | None, list[str]] = {}
    for where, run_id in dict.fromkeys(map(_find, arguments.runs)):
        through_server = isinstance(where, Path) and arguments.server
        places.setdefault(None if through_server else where, []).append(run_id)
    for where, run_ids in places.items():
        _remove_from(where or _where(arguments), run_ids)


def _remove_from(where: Server | Path, run_ids: list[str]) -> None:
    from monitor_core.store.root import Store, StoreError

    if isinstance(where, Server):
        for run_id in run_ids:
            connection.request(where, "DELETE", connection.run_path(run_id))
            notices.info(f"deleted {run_id}")
        return
    present = {file.parent.name for file in where.glob(f"*/{METADATA}")}
    if absent := [run_id for run_id in run_ids if run_id not in present]:
        raise FileNotFoundError(
            f"{where} has no run with the id {absent[0]}. `jax-monitor runs` lists the ids."
        )
    try:
        store = Store(where)
    except StoreError as error:
        raise OSError(str(error)) from None
    try:
        for run_id in run_ids:
            if not (store.folder and store.folder.take_if_unused(run_id)):
                raise OSError(f"Run {run_id} is being written. Stop it, and then delete it.")
            store.delete(run_id)
            notices.info(f"deleted {run_id}")
    finally:
        store.close()


def _place(arguments: argparse.Namespace) -> "Place":
    from monitor_client.reading import sources

    if _is_path(arguments.run) or Path(arguments.run, METADATA).exists():
        return sources.locate(arguments.run)
    if isinstance(where := _where(arguments), Server):
        return sources.Served(where, arguments.run)
    return sources.locate(where / arguments.run)


def _check(arguments: argparse.Namespace) -> int:
    from monitor_server.cli import show

    try:
        return show.check(_place(arguments), arguments.strict)
    except Exception as error:  # Python would exit with 1, which says that the run has findings
        message = str(error) if isinstance(error, _EXPLAINED) else repr(error)
        notices.info(f"error: {printable(message)}")
        return show.UNKNOWN


def _show(arguments: argparse.Namespace) -> None:
    from monitor_server.cli import show

    show.show(_place(arguments), arguments.follow, arguments.all)


def _import(arguments: argparse.Namespace) -> int:
    """Prints the ids. It imports all that it can, and exits with 1 if that was not all."""
    from monitor_client.importing.calls import import_to

    failed = False
    for path in arguments.paths:
        try:
            ids, faults = import_to(
                path, settings.target("import", arguments.server, arguments.store)
            )
        except _EXPLAINED as error:
            ids, faults = [], [printable(str(error))]
        for run_id in ids:
            print(run_id)
        for fault in faults:
            failed = bool(_fail(fault))
    return int(failed)


def _export(arguments: argparse.Namespace) -> None:
    from monitor_server.cli import export

    written = export.write(_place(arguments), arguments.file, arguments.series or [])
    notices.info(f"wrote {written} to {arguments.file}")

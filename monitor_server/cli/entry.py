"""This module parses the command line, and runs the command that it names."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from monitor_client import notices
from monitor_client.recording import sync
from monitor_core import settings
from monitor_core.settings import Server
from monitor_server.cli import commands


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
        add("demo", _demo, "Serve, and record samplers, a NaN and a sweep to watch."),
    ):
        sub.add_argument(
            "--store",
            default="runs",
            metavar="DIR|URL",
            help="or s3://bucket/prefix; default: ./runs",
        )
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
        "--server", metavar="URL", help="default: JAX_MONITOR_URL, or where each run was headed"
    )
    sub.add_argument(
        "--restore", action="store_true", help="bring deleted runs back, with their spooled rows"
    )
    commands.add_to(add)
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
    notices.say(f"error: {error}")
    return 1


def _token(given: str | None, variable: str) -> str | None:
    token = given or settings.variable(variable)
    return settings.check_token(token) if token else None


def _serve(
    arguments: argparse.Namespace, on_listening: Callable[[Server], None] = lambda _: None
) -> int:
    # Imported here, so that sync and --help do not wait for FastAPI and Zarr.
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
        named = arguments.server or settings.variable("URL")
        server = settings.server(arguments.server) if named else None
    except ValueError as error:
        return _fail(error)
    folders, faults = sync.spools(root), 0
    if not folders:
        notices.say(f"nothing waits in {root}")
    for folder in folders:
        outcome = sync.send(folder, server, arguments.restore)
        notices.say(f"{folder.name}: {outcome.kind}: {outcome.detail}")
        faults += outcome.kind in ("failed", "damaged")
    return 1 if faults else 0

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from harness.processes import Server

PARTS = [
    "stepping",
    "logged",
    "loop",
    "training",
    "probing",
    "nans",
    "sampling",
    "accelerator",
    "storing",
    "workloads",
    "importing",
    "live",
    "scaling",
    "cluster",
    "folder",
    "judging",
    "unattended",
    "dashboard",
    "sweeps",
    "soak",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
parser.add_argument("--folder", default=".", help="on the disk to measure; default: here")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"unknown: {', '.join(unknown)}")

print("| work | measured | target | met |\n| --- | --- | --- | --- |", flush=True)
for part in arguments.parts or PARTS:
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=arguments.folder) as name:
        folder = Path(name).absolute()
        server = Server(folder).start()
        os.environ.update(JAX_MONITOR_URL=server.url, JAX_MONITOR_SPOOL=str(folder / "spool"))
        try:
            for line in importlib.import_module(f"benchmarks.{part}").measure(server):
                print(line, flush=True)
        finally:
            server.kill()

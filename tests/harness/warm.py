"""Imported by the fork server, so that each process of the fault test starts with this done."""

import gc
from importlib import import_module
from unittest import mock

import uvicorn

from monitor_client.lifecycle import metadata
from monitor_server.api.access import Policy
from monitor_server.api.app import create_app

for name in ("monitor_client.tracing.calls", "monitor_server.cli.launch", "harness.jobs"):
    import_module(name)
for name in ("monitor_client.lifecycle.runs", "encodings.idna", "uvicorn.loops.auto"):
    import_module(name)
uvicorn.Config(
    create_app(mock.MagicMock(), Policy(None, frozenset(), None)), log_config=None
).load()
metadata.origin(None, None)
gc.freeze()  # or each child's first collection would copy all of this memory

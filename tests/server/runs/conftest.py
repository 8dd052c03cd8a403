import pytest

from monitor_core.store.local import LocalFiles
from monitor_core.store.run import StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire


@pytest.fixture
def ledger(tmp_path):
    """Of a run called ``run`` that no writer has greeted yet."""
    return Ledger(StoredRun.create(LocalFiles(tmp_path / "run"), first_record(wire.hello("run"))))

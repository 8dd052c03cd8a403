import functools
import secrets

import pytest
from zarr.storage import ObjectStore

from monitor_server.cluster.bus import Broker, LocalBus
from monitor_server.cluster.valkey_bus import ValkeyBus

from harness.services import BUCKET, Seaweed, Valkey
from harness.stored import Stored


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as seaweed:
        yield seaweed


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


@pytest.fixture(params=["local", "valkey"])
def join(request):
    """Makes one server's bus."""
    if request.param == "local":
        return functools.partial(LocalBus, Broker())
    return functools.partial(ValkeyBus, request.getfixturevalue("valkey").url, secrets.token_hex())


class Bucket:
    """A store of its own in the shared S3 server."""

    def __init__(self, seaweed):
        self.url = f"s3://{BUCKET}/{secrets.token_hex(4)}/my store"
        self.seaweed = seaweed

    def objects(self, run_id=""):
        return self.seaweed.objects(f"{self.url}/{run_id}")

    def zarr(self, run_id):
        return ObjectStore(self.objects(run_id), read_only=True)

    def stored(self, run_id):
        return Stored(self.zarr(run_id))


@pytest.fixture(scope="session")
def new_bucket(seaweed):
    return lambda: Bucket(seaweed)


@pytest.fixture
def bucket(new_bucket, seaweed, monkeypatch, tmp_path):
    """Also points this process, and those that it starts, at the S3 server."""
    for name, value in {**seaweed.settings(), "XDG_CACHE_HOME": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)
    return new_bucket()

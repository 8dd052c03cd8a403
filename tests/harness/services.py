"""SeaweedFS, Valkey and Traefik as processes on loopback. tests/run installs them."""

import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import obstore
import trustme
import valkey
import yaml
from obstore.exceptions import BaseError
from obstore.store import S3Store

from harness.processes import ROOT, until

BUCKET = "runs"


def program(name):
    folders = [str(Path(sys.prefix, "programs", "bin")), os.environ.get("PATH", "")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not installed. `python3 tests/run` installs it."
    return found


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Service:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.popen = folder, None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        log = self.folder / "log"
        with log.open("a") as file:
            self.popen = subprocess.Popen(
                [str(part) for part in self.command()],
                env={"HOME": str(self.folder), **self.environment()},
                cwd=self.folder,
                stdout=file,
                stderr=file,
            )

        def ready():
            assert self.popen.poll() is None, log.read_text()
            return self.answers()

        try:
            until(ready)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def environment(self):
        return {}


@contextmanager
def paused(popen):
    popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        popen.send_signal(signal.SIGCONT)


class Seaweed(Service):
    def __init__(self, folder):
        super().__init__(folder)
        self._ports = free_ports(8)
        self.port = self._ports[0]
        self._keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secrets.token_hex()}

    def command(self):
        parts = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        return [
            *[program("weed"), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"],
            *[f"-{part}={port}" for part, port in zip(parts, self._ports, strict=True)],
            *["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"],
            *["-volume.max=64", "-s3.port.iceberg=0"],
            *["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"],
        ]

    def environment(self):
        return {**self._keys, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}

    def kill(self):
        super().kill()
        for port in self._ports:  # no flag moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def settings(self, port=None):
        """What a client needs in its environment. ``port`` is that of a proxy in between."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        endpoints = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], endpoint)
        return {**self._keys, **endpoints, "AWS_REGION": "us-east-1"}

    def objects(self, url=f"s3://{BUCKET}"):
        config = {name.lower(): value for name, value in self.settings().items()}
        name, _, prefix = url.removeprefix("s3://").strip("/").partition("/")
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store(name, prefix=prefix or None, config=config, **options)

    def answers(self):
        with suppress(BaseError, FileNotFoundError):
            # The first write makes the bucket, and the second waits out the master's warm-up.
            return [obstore.put(self.objects(), "ready", b"yes") for _ in range(2)]


class Valkey(Service):
    def __init__(self, folder, *flags):
        super().__init__(folder)
        self.port, cluster_port = free_ports(2)
        self._flags = ["--cluster-port", cluster_port, *flags]
        self.url = f"valkey://127.0.0.1:{self.port}"

    def command(self):
        place = ["--bind", "127.0.0.1", "--port", self.port]
        return [program("valkey-server"), *place, "--save", "", *self._flags]

    def answers(self):
        with suppress(valkey.ConnectionError), valkey.from_url(self.url) as client:
            return client.ping()


class Traefik(Service):
    """With the routes of docker-compose.yml, to the given servers."""

    def __init__(self, folder, servers):
        super().__init__(folder)
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
        routes = yaml.safe_load(compose["configs"]["routes"]["content"])
        (service,) = routes["http"]["services"].values()
        assert len(service["loadBalancer"]["servers"]) == len(servers)
        service["loadBalancer"]["servers"] = [{"url": server.url} for server in servers]
        (folder / "routes.yml").write_text(json.dumps(routes))

    def command(self):
        return [
            program("traefik"),
            f"--entryPoints.web.address=127.0.0.1:{self.port}",
            "--providers.file.filename=routes.yml",
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
        ]

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/health", trust_env=False).status_code == 200


class TlsProxy(Traefik):
    """Serves one server under a sub-path, with a certificate from the file ``authority``."""

    def __init__(self, folder, server, sub_path):
        Service.__init__(self, folder)
        (self.port,) = free_ports(1)
        self.url, self.authority = f"https://127.0.0.1:{self.port}{sub_path}", folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.authority)
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
        router = {"rule": f"PathPrefix(`{sub_path}/`)", "middlewares": ["strip"], "tls": {}}
        http = {
            "routers": {"monitor": {**router, "service": "monitor"}},
            "middlewares": {"strip": {"stripPrefix": {"prefixes": [sub_path]}}},
            "services": {"monitor": {"loadBalancer": {"servers": [{"url": server.url}]}}},
        }
        store = {"defaultCertificate": {"certFile": "own.pem", "keyFile": "own.pem"}}
        routes = {"http": http, "tls": {"stores": {"default": store}}}
        (folder / "routes.yml").write_text(json.dumps(routes))

    def answers(self):
        trust = ssl.create_default_context(cafile=self.authority)
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/health", trust_env=False, verify=trust).is_success

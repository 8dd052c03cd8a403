"""One server, with its store in a real S3 server."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import obstore
import pytest
import xarray

import monitor_client as mc

from harness import damage, wire
from harness.processes import Server, cli, until
from harness.proxy import Proxy
from harness.stored import assert_same_bits
from harness.wire import Wire, block


@pytest.fixture(scope="module")
def lone(tmp_path_factory, seaweed, new_bucket):
    """Its requests to S3 pass through ``lone.proxy``."""
    bucket = new_bucket()
    with Proxy(seaweed.port) as proxy:
        settings = seaweed.settings(proxy.port)
        server = Server(tmp_path_factory.mktemp("lone"), store=bucket.url, env=settings)
        server.bucket, server.proxy = bucket, proxy
        try:
            yield server.start()
        finally:
            server.kill()
    assert "Traceback" not in server.process.stderr
    assert settings["AWS_SECRET_ACCESS_KEY"] not in server.process.stderr


@pytest.mark.usefixtures("bucket")
def test_a_run_in_a_bucket_is_laid_out_as_on_disk_and_opens_straight_from_there(lone, server):
    odd = np.array([-0.0, np.nan, np.inf], np.float32)

    def step(_, i):
        mc.snapshot("größe/#1", {"odd": odd, "flag": i > 2, "none": np.zeros(0)}, i)
        mc.snapshot("large", jnp.arange(2.0**20 + 5) + i, i, every=3)
        return None, None

    runs = []
    for each in (server, lone):
        with mc.run("same", server=each.url) as run:
            jax.lax.scan(step, None, jnp.arange(5))
        runs.append(run)
    on_disk, url = server.store / runs[0].id, f"{lone.bucket.url}/{runs[1].id}"

    def contents(tree):
        arrays = ((node.name, *item) for node in tree.subtree for item in node.variables.items())
        return {
            (folder, name): (array.dims, array.dtype, array.attrs, array.values.tobytes())
            for folder, name, array in arrays
            if name != "wall_time"
        }

    plain = [
        xarray.open_datatree(source, engine="zarr", consolidated=False)
        for source in (on_disk, lone.bucket.zarr(runs[1].id))
    ]
    assert contents(plain[0]) == contents(plain[1])
    assert_same_bits(plain[1]["größe._1"]["odd"].values, np.tile(odd, (5, 1)))
    for source in (url, runs[1].url):
        assert contents(mc.open_run(source)) == contents(mc.open_run(on_disk))
        assert mc.findings(source) == mc.findings(on_disk)


def test_an_outage_withholds_acknowledgements_says_why_and_loses_nothing(lone):
    with Wire(lone) as writer:
        writer.commit(1, block([0]))
        lone.proxy.refusing = True
        lone.proxy.cut()
        try:
            writer.send(2, block([1]), flush=True)
            receipt = writer.receipt(lambda receipt: receipt.trouble)
            assert (receipt.acked, "bucket cannot be reached" in receipt.trouble) == (1, True)
            until(lambda: lone.http.get("/api/health").status_code == 503)
            assert lone.http.get("/api/alive").status_code == 200
            assert lone.http.get("/api/runs/another").status_code == 503
            assert [run["rows"] for run in lone.runs() if run["id"] == writer.id] == [2]
            with Wire(lone) as newcomer:
                assert "AWS_" in newcomer.welcome.refusal
        finally:
            lone.proxy.refusing = False

        writer.commit(3, block([2]), ending=wire.FINISHED)

    assert lone.bucket.stored(writer.id)["x"].step.tolist() == [0, 1, 2]
    until(lambda: lone.http.get("/api/health").status_code == 200)


@pytest.mark.parametrize("key", ["..%2Fother%2Fzarr.json", "x//zarr.json", "%00", "nothing"])
def test_a_key_never_leaves_its_run(lone, key):
    run_id = wire.store_run(lone, run="other", resumed=True)

    assert lone.http.get(f"/api/runs/{run_id}/zarr/{key}").status_code == 404
    assert lone.http.get(f"/api/runs/{key}").status_code == 404


@pytest.mark.thorough
def test_two_thousand_runs_are_listed_whole_and_each_is_read_once(lone, bucket, new_server):
    record = obstore.get(lone.bucket.objects(wire.store_run(lone)), "zarr.json").bytes()
    objects, ids = bucket.objects(), {f"run-{n}" for n in range(2000)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id_: obstore.put(objects, f"{id_}/zarr.json", record), ids))
    obstore.put(objects, "damaged/zarr.json", b"[")
    obstore.put(objects, "half-deleted/x/zarr.json", record)
    always_relist = "from monitor_server.cluster import registry; registry._RELIST_SECONDS = 0"

    with Proxy(bucket.seaweed.port) as proxy:
        settings = bucket.seaweed.settings(proxy.port)
        server = new_server(store=bucket.url, env=settings, prelude=always_relist).start()
        for _ in range(3):
            assert {run["id"] for run in server.runs()} == ids | {"damaged"}

    reads = [request for request in proxy.requests if b"/run-" in request.partition(b"?")[0]]
    assert len(reads) == len(set(reads)) == 2000
    assert any(b"continuation-token" in request for request in proxy.requests)


def test_wrong_credentials_are_refused_at_the_start(bucket):
    result = cli("serve", "--port", 0, "--store", bucket.url, AWS_SECRET_ACCESS_KEY="wrong")

    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "SignatureDoesNotMatch" in result.stderr
    assert "AWS_" in result.stderr


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(
            harm, marks=() if harm in ("last chunk", "cut chunk") else pytest.mark.thorough
        )
        for harm in damage.HARMS
    ],
)
def test_a_run_that_has_lost_objects_says_so_and_is_not_written_to(lone, tmp_path, harm):
    run_id, (key, cut) = damage.store(lone), damage.HARMS[harm]
    objects = lone.bucket.objects(run_id)
    whole = bytes(objects.get(key).bytes())
    objects.put(key, cut(whole)) if cut else objects.delete(key)
    before = objects.list().collect()

    damage.assert_told(lone, run_id, key, f"{lone.bucket.url}/{run_id}", tmp_path)

    assert objects.list().collect() == before
    objects.put(key, whole)
    damage.assert_sound(lone, run_id)

import io

import numpy as np

from harness import runs
from harness.stored import assert_same_bits


def test_a_download_has_each_step_once_in_order_and_a_safe_name(server):
    values = np.random.default_rng(0).random((5, 2)).astype("f2")
    name = '../a"\r\nb: é'
    run_id = runs.store(server, runs.rows([2, 0, 1, 0, 7], values, name, chain=[0, 0, 0, 0, 1]))
    (layout,) = server.run(run_id)["layouts"]

    def download(**query):
        query = {"folder": layout["folder"], "leaf": 0, **query}
        return server.http.get(f"/api/runs/{run_id}/leaf.npy", params=query)

    assert_same_bits(np.load(io.BytesIO(download().content)), values[[3, 2, 0]])
    assert_same_bits(np.load(io.BytesIO(download(chain=1, step=7).content)), values[4])
    assert download().headers["content-disposition"].endswith("''a...b..%C3%A9-chain0.npy")
    assert download(step=7).json() == {"detail": "The series has no row of chain 0 at step 7."}
    assert download(leaf=1).status_code == 404

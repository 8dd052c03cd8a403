"""What the page gets of a text, a table, an image or a video."""

import base64
import zlib

import numpy as np
import pytest

from harness import runs
from harness.runs import media


@pytest.fixture
def ask(server):
    def stored(*blocks):
        run_id = runs.store(server, *blocks)
        path = f"/api/runs/{run_id}/media"
        return lambda **query: server.http.get(
            path, params={"folder": "x", "leaf": 0} | query
        ).json()

    return stored


def frames(answer):
    pixels = answer["pixels"]
    data = np.frombuffer(zlib.decompress(base64.b64decode(pixels["data"])), np.uint8)
    return data.reshape(pixels["frames"], pixels["height"], pixels["width"], 4)


def test_a_step_gets_the_current_row_at_or_before_it(ask):
    old, new = media([0, 10, 20, 30], list("abcd"), "text"), media([20], ["new"], "text", fit=1)
    at = ask(old, new)

    assert [at(step=step)["text"] for step in (-5, 0, 19, 20, 99)] == ["a", "a", "b", "new", "new"]
    assert [at(step=10)[key] for key in ("first", "previous", "next", "last")] == [0, 0, 20, 20]
    assert "another chain" in at(chain=3)["detail"]
    assert "no such text" in at(leaf=1)["detail"]


def test_videos_of_different_lengths_are_one_history(ask):
    clips = {0: 2, 1: 5, 2: 2, 3: 7}
    at = ask(*(media([i], np.full((1, n, 4, 4), i, "u1"), "video") for i, n in clips.items()))

    for step, length in clips.items():
        assert frames(at(step=step))[..., 0].tolist() == np.full((length, 4, 4), step).tolist()
    assert at()["step"] == 3


@pytest.mark.parametrize(
    ("pair", "greys", "stretch"),
    [
        (np.float32([0, 0.2]), [0, 51], None),
        (np.uint8([0, 1]), [0, 1], None),
        (np.int32([10, 20]), [10, 20], None),
        (np.array([False, True]), [0, 255], None),
        (np.int32([0, 1]), [0, 255], [0, 1]),
        (np.float32([-0.6, 1]), [51, 255], [-1, 1]),
        (np.float64([-1e308, 1e308]), [0, 255], [-1e308, 1e308]),
        (np.float32([np.nan, 1]), [226, 255], None),
    ],
)
def test_a_picture_is_brightened_only_with_a_sign(ask, pair, greys, stretch):
    answer = ask(media([0], pair.reshape(1, 1, 2), "image"))()

    assert (frames(answer)[0, 0, :, 0].tolist(), answer["pixels"]["stretch"]) == (greys, stretch)


def test_a_batch_is_a_grid_in_reading_order_whichever_axis_has_the_channels(ask):
    batch = np.random.default_rng(0).integers(256, size=(1, 5, 3, 4, 4), dtype="u1")

    (grid,) = frames(ask(media([0], batch, "image", channel_axis=-3))())

    assert grid.shape == (9, 14, 4)
    assert grid[5:, 5:9, :3].tolist() == batch[0, 4].transpose(1, 2, 0).tolist()
    assert not grid[5:, 10:, 3].any()


def test_a_card_gets_fewer_pixels_and_says_so(ask):
    at = ask(media([0], np.zeros((1, 70, 100, 100), "u1"), "image"))

    sizes = [[at(large=large)["pixels"][key] for key in ("shown", "stride")] for large in (0, 1)]

    assert sizes == [[64, 2], [70, 1]]


def test_no_picture_makes_the_browser_fetch_or_run_anything(ask):
    at = ask(media([0, 1], ["picture.png", "data:image/svg+xml;base64,"], "image"))

    assert ["not a PNG" in at(step=step)["detail"] for step in (0, 1)] == [True, True]

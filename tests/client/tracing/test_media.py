"""Text, tables, figures, images and videos, from ``log`` to the store and back."""

import csv
import io
import json
import threading
from urllib.request import urlopen

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import xarray
from matplotlib.figure import Figure

import monitor_client as mc
from monitor_client.tracing import encoding
from monitor_core.protocol import limits
from monitor_server.cli import main

from harness.processes import cli
from harness.stored import Stored, assert_same_bits

TEXTS = ["", "plain", "é😀\0", "=1+1\n<b>x</b>\x1b[2J", "x" * limits.TEXT_BYTES]


def picture(url):
    with urlopen(url) as file:
        return np.asarray(PIL.Image.open(file))


def test_text_comes_back_as_strings_from_every_reader(record, server):
    texts = TEXTS + [f"sample {n}" for n in range(70)]  # more than a chunk
    stored = record(lambda: [mc.log({"sample": text}) for text in texts])

    assert stored["sample"].value.tolist() == texts
    assert (stored.attrs["format"], stored.group["sample/value"].attrs["kind"]) == (2, "text")
    for source in (stored.folder, f"{server.url}/runs/{stored.id}"):
        assert mc.open_run(source)["sample"]["value"].sel(chain=0).values.tolist() == texts
    with xarray.open_datatree(stored.folder, engine="zarr", consolidated=False) as tree:
        assert tree["sample"]["value"].values.tolist() == texts


def test_a_run_of_numbers_and_arrays_keeps_the_first_format(record):
    assert record(lambda: mc.log({"x": 1.0, "i": mc.Image(np.eye(4))})).attrs["format"] == 1


def test_text_waits_in_the_spool_while_there_is_no_server(script, server, spool, nowhere):
    script("mc.log({'sample': 'caf\\xe9 \\udc80'})", url=nowhere).finish()
    (folder,) = spool.iterdir()

    assert cli("sync", url=server.url, spool=spool).returncode == 0

    stored = Stored(server.store / folder.name.partition(".")[0])
    assert stored["sample"].value.tolist() == ["café \\udc80"]


def test_a_table_keeps_its_numbers_its_index_and_what_json_lacks(record):
    frame = pd.DataFrame(
        {
            "p": np.float32([0.1, np.nan]),
            "tiny": [1.234567890123456e-300, -np.inf],
            "id": [2**62 + 1, 0],
            "day": pd.to_datetime(["2026-01-02", None]),
            "loss": [jnp.float32(0.5), None],
        },
        index=pd.Index(["cat", "dog"], name="label"),
    )

    stored = record(lambda: mc.log({"table": frame, "texts": ["a", "b"], "empty": pd.DataFrame()}))

    assert json.loads(stored["table"].value[0]) == {
        "columns": ["label", "p", "tiny", "id", "day", "loss"],
        "data": [
            ["cat", 0.1, 1.234567890123456e-300, 2**62 + 1, "2026-01-02 00:00:00", 0.5],
            ["dog", None, "-Infinity", 0, None, None],
        ],
    }
    texts = pd.read_json(io.StringIO(stored["texts"].value[0]), orient="split")
    assert texts["text"].tolist() == ["a", "b"]


def test_pictures_of_any_size_are_one_series_and_are_compressed_off_the_loop(record, monkeypatch):
    threads, png = set(), encoding._png
    monkeypatch.setattr(encoding, "_png", lambda p: threads.add(threading.get_ident()) or png(p))
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)

    def loop():
        image, figure = PIL.Image.fromarray(pixels), Figure((2, 1), dpi=50, facecolor="red")
        axes = figure.subplots()
        for value in (image, mc.Image(image.convert("CMYK")), figure, axes):
            mc.log({"picture": value})
        image.paste(0, (0, 0, 7, 5))
        figure.set_facecolor("blue")

    first, converted, *figures = map(picture, record(loop)["picture"].value)

    assert_same_bits(first, pixels)
    assert_same_bits(converted, pixels)
    assert [(each.shape, *each[0, 0]) for each in figures] == [((50, 100, 4), 255, 0, 0, 255)] * 2
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    ("kind", "shape", "channel_axis"),
    [
        (mc.Image, (5, 3), None),
        (mc.Image, (5, 6, 3), -1),
        (mc.Image, (3, 5, 6), -3),
        (mc.Image, (4, 5, 6), None),
        (mc.Image, (8, 1, 5, 6), -3),
        (mc.Video, (3, 5, 6), None),
        (mc.Video, (9, 3, 5, 6), -3),
        (mc.Video, (2, 9, 5, 6, 4), -1),
    ],
)
def test_the_channels_are_found_last_or_first(kind, shape, channel_axis):
    assert kind(np.zeros(shape)).meaning.channel_axis == channel_axis


def test_images_and_videos_keep_their_kind_and_their_bits_on_every_way(record):
    x = jax.random.uniform(jax.random.key(0), (3, 5, 6))

    @jax.jit
    def step(x):
        mc.log({"logged": mc.Video(x, fps=25), "listed": [mc.Image(each) for each in x]}, 0)
        jax.vmap(lambda x: mc.snapshot("stacked", {"x": mc.Image(x)}, 0, stack=True))(x)
        return {"returned": mc.Image(x)}

    def loop():
        mc.log(step(x) | {"frames": mc.Video(list(np.asarray(x)))}, 0)
        for i in range(2):
            mc.snapshot("eager", mc.Image(x), i)

    stored = record(loop)

    leaves = {name: group.attrs["leaves"][0] for name, group in stored.group.groups()}
    assert {n: (x["kind"], x.get("channel_axis"), x.get("fps")) for n, x in leaves.items()} == {
        "logged": ("video", None, 25),
        "frames": ("video", None, 4),
        "listed": ("image", None, None),
        "stacked": ("image", None, None),
        "returned": ("image", -3, None),
        "eager": ("image", -3, None),
    }
    for name, leaf in leaves.items():
        assert_same_bits(stored[name].leaves[leaf["path"]][-1], x)


def test_videos_of_many_lengths_start_over_together_and_draw_no_warning(record, server, caplog):
    clips = [(0, 2), (1, 3), (2, 4), (0, 5), (1, 6)]
    stored = record(lambda: [mc.log({"v": mc.Video(np.zeros((n, 8, 8)))}, i) for i, n in clips])

    newest = server.http.get(f"/api/runs/{stored.id}/media?folder=v_4&leaf=0").json()

    assert (newest["first"], newest["last"], newest["pixels"]["frames"]) == (0, 1, 6)
    assert "new shape" not in caplog.text


def huge(*shape):
    return np.broadcast_to(np.uint8(0), shape)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: "é" * (limits.TEXT_BYTES // 2 + 1), ValueError, r"'x' is over.*1 MiB.*text\["),
        (lambda: pd.DataFrame(huge(10**6, 2)), ValueError, "2,000,000 cells.*head"),
        (lambda: ["x" * limits.MIB] * 17, ValueError, "16 MiB for a table"),
        (lambda: Figure((100, 100), dpi=500), ValueError, "50,000 × 50,000 pixels.*dpi"),
        (lambda: PIL.Image.new("1", (5000, 5000)), ValueError, "pixels.*thumbnail"),
        (lambda: mc.Image(huge(10**5, 10**5)), ValueError, "pixels, over the limit"),
        (lambda: mc.Video(huge(5000, 8, 8)), ValueError, r"5,000 frames.*\[::2\]"),
        (lambda: mc.Image(np.zeros(9)), ValueError, r"shape \(9,\). Pass \(height"),
        (lambda: mc.Image(np.zeros((9, 9, 2))), ValueError, "1, 3 or 4 channels"),
        (lambda: mc.Image("cat.png"), TypeError, "PIL.Image.open"),
        (lambda: mc.Image(np.zeros((9, 9), complex)), TypeError, "complex128"),
        (lambda: mc.Video(np.zeros((2, 9, 9)), fps=0), ValueError, "fps must be"),
        (lambda: jax.tree.map(np.ravel, mc.Image(np.eye(3))), ValueError, r"shape \(9,\)"),
    ],
)
def test_what_is_wrong_or_past_a_limit_is_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        mc.log({"x": make()})


@pytest.mark.parametrize("value", ["text", Figure(), pd.DataFrame(), PIL.Image.new("L", (2, 2))])
def test_snapshot_points_to_log(value):
    with pytest.raises(TypeError, match=r"mc\.log\("):
        mc.snapshot("x", value, 0)


def test_text_stays_text_in_files_and_in_the_terminal(record, server, tmp_path, capsys):
    texts = ["=1+1", "é\nnext\x1b[2J", "x" * 300 + "\x1b]0;title\a"]
    values = {"table": pd.DataFrame({"a": [1]}), "image": mc.Image(np.zeros((200, 200)))}
    stored = record(lambda: [mc.log({"sample": t, "loss": 0.5} | values) for t in texts])

    for arguments in (["export", "a.csv"], ["export", "a.npz"], ["show"]):
        files = [str(tmp_path / name) for name in arguments[1:]]
        assert main([arguments[0], str(stored.folder), *files]) == 0

    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [(row["series"], row["value"]) for row in csv.DictReader(file)]
    assert [value for name, value in cells if name == "sample"][:2] == ["'=1+1", "é\nnext\\x1b[2J"]
    assert {name: value for name, value in cells if name != "sample"} == {
        "loss": "0.5",
        "table": '{"columns": ["a"], "data": [[1]]}',
        "image": "image; export to .npz for it",
    }
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["sample/value"].tolist() == texts
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    for part in ("sample, step 2:", "x…", "table, step 2: 1 × 1 table", "image [200, 200]"):
        assert part in shown

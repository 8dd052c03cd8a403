import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor_core.protocol import frame, messages
from monitor_core.protocol.frame import ProtocolError

from harness import strategies, wire
from harness.stored import assert_same_bits

SOUND = wire.encode(3, wire.block([1, 2], {"a": np.ones((2, 3), "f4"), "b": np.ones(2, bool)}))


def sealed(manifest, payload=b"", version=1, number=1):
    """A frame with a true checksum, written from docs/formats/frame.md and not with our code."""
    rest = struct.pack("<IIQQ", version, len(manifest), len(payload), number) + manifest + payload
    return b"JXMF" + struct.pack("<I", zlib.crc32(rest)) + rest


def manifest(rows=1, **leaf):
    series = {"name": "x", "leaves": [{"path": "", "dtype": "int16", "shape": [], **leaf}]}
    return json.dumps({"blocks": [{"series": series, "rows": rows}], "news": {}}).encode()


@given(st.lists(strategies.blocks(), max_size=3), st.integers(1, 2**63 - 1))
def test_a_frame_comes_back_bit_for_bit(blocks, number):
    back = frame.decode(wire.encode(number, *blocks, produced=7))

    assert (back.number, back.metadata.produced) == (number, 7)
    for got, sent in zip(back.blocks, blocks, strict=True):
        assert got.series == sent.series
        for columns in zip(got.columns, sent.columns, strict=True):
            assert_same_bits(*columns)


def test_the_documented_layout_is_what_is_read():
    (block,) = frame.decode(sealed(manifest(), struct.pack("<qi4xdh6x", 5, 2, 1.5, -3))).blocks

    assert [column.tolist() for column in block.columns] == [[5], [2], [1.5], [-3]]


def two_strings(ends, data):
    index = struct.pack("<2q2i2d", 0, 1, 0, 0, 1.5, 2.5)
    payload = index + struct.pack("<2Q8s", *ends, data)
    return sealed(manifest(2, dtype="string", kind="text"), payload, version=2)


def test_strings_have_the_documented_layout_and_only_they_raise_the_version():
    (block,) = frame.decode(two_strings([2, 5], "éabc".encode())).blocks

    assert block.values[0].tolist() == ["é", "abc"]
    assert [data[8] for data in (SOUND, wire.encode(1, block))] == [1, 2]


@pytest.mark.parametrize("ends", [[5, 2], [1, 5], [2, 2**64 - 1]])
def test_strings_with_wrong_ends_are_refused(ends):
    with pytest.raises(ProtocolError):
        frame.decode(two_strings(ends, "éabc".encode()))


def test_every_truncation_and_every_flipped_bit_is_refused():
    spoilt = [SOUND[:length] for length in range(len(SOUND))] + [SOUND + b"\0"]
    for bit in range(8 * len(SOUND)):
        spoilt.append((int.from_bytes(SOUND) ^ 1 << bit).to_bytes(len(SOUND)))

    for data in spoilt:
        with pytest.raises(ProtocolError):
            frame.decode(data)


@pytest.mark.parametrize(
    "lie",
    [
        manifest(rows=10**12),
        manifest(rows=0),
        manifest(shape=[2**15, 2**15]),
        manifest(shape=[0, 2**62, 2**62]),
        manifest(shape=[-1]),
        manifest(dtype="object"),
        b"[" * 100_000,
        b"\x80\x04N.",
    ],
    ids=lambda lie: repr(lie[-60:]),
)
def test_a_lying_manifest_is_refused_and_allocates_nothing_large(lie):
    data = sealed(lie, bytes(32))
    tracemalloc.start()
    with pytest.raises(ProtocolError):
        frame.decode(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 1_000_000


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@st.composite
def mutated(draw, value):
    """``value`` with one part replaced by anything."""
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else []
    )
    if not keys or draw(st.integers(0, 9)) == 0:
        return draw(json_values)
    key, copy = draw(st.sampled_from(keys)), value.copy()
    copy[key] = draw(mutated(value[key]))
    return copy


END = frame.HEADER_BYTES + frame.read_header(SOUND).manifest_bytes


@settings(max_examples=1000)
@given(mutated(json.loads(SOUND[frame.HEADER_BYTES : END])), st.none() | st.binary(max_size=120))
def test_a_fuzzed_frame_with_a_true_checksum_is_refused_or_consistent(fuzzed, payload):
    payload = SOUND[END:] if payload is None else payload
    try:
        decoded = frame.decode(sealed(json.dumps(fuzzed).encode(), payload))
    except ProtocolError:
        return
    assert sum(block.nbytes for block in decoded.blocks) <= len(payload)
    for block in decoded.blocks:
        assert [c.shape for c in block.columns] == [
            (len(block), *c.shape) for c in block.series.columns
        ]


def test_a_later_version_is_refused_with_the_fix():
    with pytest.raises(ProtocolError, match=r"version 3.*upgrade"):
        frame.decode(sealed(manifest(), version=3))
    with pytest.raises(ProtocolError, match=r"protocol 3.*upgrade"):
        messages.parse_hello('{"version": 3}')

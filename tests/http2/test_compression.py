"""HPACK, held to the hpack package."""

import random

import hpack
import pytest

from sidecar.http2.compression import Decoder, Encoder
from sidecar.http2.frames import COMPRESSION_ERROR, ENHANCE_YOUR_CALM, ConnectionFault

NAMES = [b":status", b":path", b"www-authenticate", b"grpc-status", b"a", b"n" * 200]
VALUES = [b"", b"200", b"/", b"0"]
# At the edges of an integer's bytes, and of a table.
LENGTHS = [1, 1, 2, 126, 127, 128, 254, 255, 256, 3039, 3040, 4063, 4064, 16510, 16511]


def as_theirs(fields):
    return [
        (hpack.NeverIndexedHeaderTuple if secret else hpack.HeaderTuple)(*pair) for *pair, secret in fields
    ]


def as_ours(headers):
    return [(*header, not header.indexable) for header in headers]


@pytest.mark.parametrize("seed", range(8))
def test_both_directions_stay_in_step_as_the_tables_change(seed):
    rng, their_encoder, their_decoder = random.Random(seed), hpack.Encoder(), hpack.Decoder(1 << 20)
    encoder, decoder = Encoder(), Decoder(1 << 20)
    # With many short ones, a table is full by their number before it is by their size.
    usual = [(rng.choice(NAMES), rng.choice(VALUES), False) for _ in range(5)]
    usual += [(b"a", b"%d" % number, False) for number in range(seed * 25)]
    for step in range(1000):
        fields = rng.choices(usual, k=rng.randint(0, 4))
        if rng.random() < 0.05:
            fields.append((rng.choice(NAMES), rng.randbytes(rng.choice(LENGTHS)), rng.random() < 0.5))
        for size in {700: [9000, 500, 4096], 800: [300, 60], 900: [0]}.get(step, []):
            their_encoder.header_table_size = min(size, 4096)
            their_decoder.max_allowed_table_size = size
            encoder.limit_table(size)
        block = their_encoder.encode(as_theirs(fields), huffman=len(fields) < 4 and len(str(fields)) < 2000)
        decoded = decoder.decode(block)
        assert decoded == fields
        assert as_ours(their_decoder.decode(encoder.encode(decoded), raw=True)) == fields
        decoded.append((b"added", b"by a relay", False))


def test_a_field_that_was_sent_before_takes_one_byte_unless_it_is_secret():
    encoder, usual, secret = Encoder(), (b"user-agent", b"grpc", False), (b"user-agent", b"grpc", True)
    encoder.encode([usual, secret])
    for number in range(1000):
        encoder.encode([(b":path", b"/%d" % number, False), (b"large", b"%04d" % number * 1000, False)])
    assert (encoder.encode([usual]), encoder.encode([secret])) == (b"\xbe", b"\x1f\x2b\x04grpc")


@pytest.mark.parametrize(
    "blocks",
    [
        pytest.param([b"\x80"], id="index 0"),
        pytest.param([b"\xbe"], id="an index past the table"),
        pytest.param([b"\x7e\x00"], id="a name past the table"),
        pytest.param([b"\x41\x01a", b"\x20\xbe"], id="an entry that a smaller table dropped"),
        pytest.param([b"\x41\x01a", b"\x41\x7f\x81\x1f" + bytes(4096), b"\xbe"], id="or a huge entry did"),
        pytest.param([b"\x3f\xe2\x1f"], id="a table of 4097"),
        pytest.param([b"\x82\x20"], id="a size after a field"),
        pytest.param([b"\x01\x02a"], id="a cut string"),
        pytest.param([b"\xff\x80"], id="a cut integer"),
        pytest.param([b"\x01\x7f" + b"\xff" * 100], id="an endless integer"),
        pytest.param([b"\x01\x84\xff\xff\xff\xff"], id="Huffman's end of string"),
    ],
)
def test_what_is_not_valid_is_refused(blocks):
    decoder = Decoder(1 << 20)
    for block in blocks[:-1]:
        decoder.decode(block)
    with pytest.raises(ConnectionFault) as fault:
        decoder.decode(blocks[-1])
    assert fault.value.code == COMPRESSION_ERROR


def test_a_short_block_cannot_stand_for_a_head_above_the_limit():
    decoder = Decoder(10_000)
    decoder.decode(hpack.Encoder().encode([(b"a", bytes(967))]))  # which counts for 1,000
    assert len(decoder.decode(b"\xbe" * 10)) == 10
    with pytest.raises(ConnectionFault) as fault:
        decoder.decode(b"\xbe" * 11)
    assert fault.value.code == ENHANCE_YOUR_CALM

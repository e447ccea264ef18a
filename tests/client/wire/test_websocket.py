"""The parser and the headers, against the websockets library's frames."""

import numpy as np
import pytest
from websockets.frames import Frame, Opcode

from tapewire.errors import InvalidValue
from tapewire.wire import websocket

SIZES = [0, 1, 125, 126, 127, 65_535, 65_536, 300_000]


def parsed(stream, rng, limit=10**6):
    parser, found, rest = websocket.Parser(limit), [], memoryview(stream)
    while rest:
        space = parser.space()
        count = min(len(space), len(rest), int(rng.choice([1, 3, 1000, 10**6])))
        space[:count], rest = rest[:count], rest[count:]
        found += [(opcode, bytes(payload)) for opcode, payload in parser.messages(count)]
    return found


@pytest.mark.parametrize("seed", range(10))
def test_messages_come_out_whole_wherever_the_stream_is_cut(seed):
    rng, frames, expected = np.random.default_rng(seed), [], []
    for size in rng.choice(SIZES, 20):
        data, cut = rng.bytes(size), rng.integers(size + 1)
        if rng.random() < 0.3:
            frames += [Frame(Opcode.BINARY, data[:cut], fin=False), Frame(Opcode.PING, b"hi")]
            frames.append(Frame(Opcode.CONT, data[cut:]))
            expected.append((websocket.PING, b"hi"))
        else:
            frames.append(Frame(Opcode.BINARY, data))
        expected.append((websocket.BINARY, data))
    assert parsed(b"".join(x.serialize(mask=seed % 2) for x in frames), rng) == expected


@pytest.mark.parametrize("size", SIZES)
def test_a_header_is_the_librarys(size):
    frame = Frame(Opcode.BINARY, bytes(size))
    assert websocket.header(websocket.BINARY, size, False) + frame.data == frame.serialize(
        mask=False
    )
    assert frame.serialize(mask=True).startswith(
        websocket.header(websocket.BINARY, size, True)[:-4]
    )


@pytest.mark.parametrize(
    ("stream", "fault"),
    [
        (b"\x81\x01a", "not binary"),
        (b"\x80\x01a", "not binary"),
        (b"\xc2\x01a", "not binary"),
        (b"\x02\x01a\x82\x01a", "not binary"),
        (b"\x82\x7f" + b"\xff" * 8, "longer than 100"),
        (b"\x02\x40" + bytes(64) + b"\x00\x40", "longer than 100"),
    ],
)
def test_a_bad_frame_is_refused(stream, fault):
    with pytest.raises(InvalidValue, match=fault):
        parsed(stream, np.random.default_rng(0), limit=100)

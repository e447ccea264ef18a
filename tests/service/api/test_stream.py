import pytest
from websockets.exceptions import ConnectionClosedError

from tapewire.remote.dial import dial
from tapewire.wire import commands as c
from tapewire.wire import frames
from tapewire.wire.replies import Done, Failed


@pytest.fixture
def socket(server):
    with dial(server.url, None)[0] as socket:
        yield socket


@pytest.mark.parametrize("frame", [b"\xc1", "text", frames.encode_commands(5, [c.Sync()])])
def test_a_broken_frame_closes_the_stream_with_the_reason(socket, frame):
    socket.send(frame)
    with pytest.raises(ConnectionClosedError, match=r"1002.*(malformed|expected command 0)"):
        socket.recv(10)


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        (c.Register("f", "{}"), "InvalidValue"),
        (c.Call("nope", [], [], "cpu:0"), "NotFound"),
        (c.Call("x", [], [], "cpu:0"), "InvalidValue"),
        (c.Read(["nope"]), "NotFound"),
        (c.Read(["x"], (0, 9)), "InvalidValue"),
        (c.Chunk("x", memoryview(b"!"), False), "InvalidValue"),
        (c.Upload("y", "object", (), "cpu:0"), "InvalidType"),
        (c.Upload("y", "int8", (2**55,), "cpu:0"), "ResourceExhausted"),
        (
            c.OpenVariable(
                "v", c.Inline("int32", (2,), memoryview(b"!")), "cpu:0", None, True, "error"
            ),
            "InvalidValue",
        ),
        (c.Gradient("x", [], [], [], [], ()), "InvalidValue"),
    ],
)
def test_a_bad_command_fails_alone(socket, command, kind):
    socket.send(
        frames.encode_commands(0, [c.Upload("x", "int8", (0,), "cpu:0"), command, c.Sync()])
    )
    replies = []
    while len(replies) < 2:
        replies += frames.decode_replies(socket.recv(10))
    failed, done = sorted(replies, key=lambda x: x.command)
    assert (type(failed), failed.command, failed.kind, done) == (Failed, 1, kind, Done(2))

"""Opening the WebSocket to a server, with an error that says why if that fails."""

from __future__ import annotations

import socket
import ssl
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from tapewire.errors import InvalidValue, Unauthenticated, Unavailable, quote
from tapewire.wire import frames, websocket
from tapewire.wire.replies import Welcome

_TIMEOUT = 10.0
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


def _stream_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and not parts.username:
            return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path.rstrip('/')}/v1/stream"
    except ValueError:
        pass
    raise InvalidValue(f"a server's URL looks like http://host:8470, not {quote(url)}")


def _shake_hands(link: socket.socket, protocol: ClientProtocol, token: str | None) -> Welcome:
    """It reads a byte at a time, so that all that follows the welcome stays in the socket."""

    def receive(into: memoryview) -> memoryview:
        if not link.recv_into(into, 1):
            raise ValueError("it closed the connection")
        return into[:1]

    request = protocol.connect()
    if token:
        request.headers["Authorization"] = f"Bearer {token}"
    protocol.send_request(request)
    link.sendall(b"".join(protocol.data_to_send()))
    parser = websocket.Parser(frames.CHUNK_BYTES)
    while not protocol.events_received() and protocol.handshake_exc is None:
        protocol.receive_data(bytes(receive(parser.space())))
    if protocol.handshake_exc is not None:
        raise protocol.handshake_exc
    while not (messages := [*parser.messages(len(receive(parser.space())))]):
        pass
    opcode, payload = messages[0]
    if opcode == websocket.CLOSE:
        raise ValueError(bytes(payload[2:]).decode(errors="replace"))
    match frames.decode_replies(payload):
        case [Welcome() as welcome]:
            return welcome
    raise ValueError("it is not a Tapewire server")


def dial(url: str, token: str | None) -> tuple[socket.socket, Welcome]:
    """A blocking socket, on which the next bytes start a WebSocket frame."""
    if token and not all("!" <= x <= "~" for x in token):
        raise Unauthenticated("a token is printable ASCII without spaces")
    address, link = _stream_url(url), None
    try:
        uri = parse_uri(address)
        link = socket.create_connection((uri.host, uri.port), _TIMEOUT)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if uri.secure:
            link = ssl.create_default_context().wrap_socket(link, server_hostname=uri.host)
        protocol = ClientProtocol(uri, subprotocols=[Subprotocol(frames.PROTOCOL)])
        welcome = _shake_hands(link, protocol, token)
        link.settimeout(None)
        return link, welcome
    except (OSError, ValueError, WebSocketException) as error:
        if link is not None:
            link.close()
        if isinstance(error, InvalidStatus) and error.response.status_code == 401:
            fault = (
                "refused the token" if token else "needs a token: pass one, or set TAPEWIRE_TOKEN"
            )
            raise Unauthenticated(f"the server at {url} {fault}") from None
        raise Unavailable(f"cannot connect to {url}: {error}") from None

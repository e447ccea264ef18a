"""Opening the WebSocket to a server, with an error that says why if that fails."""

from __future__ import annotations

import logging
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.typing import Subprotocol

from tapewire.errors import InvalidValue, Unauthenticated, Unavailable, quote
from tapewire.wire import frames
from tapewire.wire.replies import Welcome

_TIMEOUT = 10.0
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_quiet = logging.Logger(__name__, logging.CRITICAL)  # a lost connection is raised, not logged


def _stream_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and not parts.username:
            return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path.rstrip('/')}/v1/stream"
    except ValueError:
        pass
    raise InvalidValue(f"a server's URL looks like http://host:8470, not {quote(url)}")


def dial(url: str, token: str | None) -> tuple[ClientConnection, Welcome]:
    if token and not all("!" <= x <= "~" for x in token):
        raise Unauthenticated("a token is printable ASCII without spaces")
    address, socket = _stream_url(url), None
    try:
        socket = connect(
            address,
            subprotocols=[Subprotocol(frames.PROTOCOL)],
            additional_headers={"Authorization": f"Bearer {token}"} if token else None,
            compression=None,
            proxy=None,
            open_timeout=_TIMEOUT,
            close_timeout=1,
            ping_interval=None,
            max_size=frames.MAX_FRAME_BYTES,
            logger=_quiet,
            legacy=True,
        )
        match frames.decode_replies(socket.recv(_TIMEOUT, decode=False)):
            case [Welcome() as welcome]:
                return socket, welcome
        raise ValueError("it is not a Tapewire server")
    except (OSError, ValueError, WebSocketException) as error:
        if socket is not None:
            socket.close()
        if isinstance(error, InvalidStatus) and error.response.status_code == 401:
            fault = (
                "refused the token" if token else "needs a token: pass one, or set TAPEWIRE_TOKEN"
            )
            raise Unauthenticated(f"the server at {url} {fault}") from None
        raise Unavailable(f"cannot connect to {url}: {error}") from None

"""Opening the WebSocket to a user's private server, through a login for each connection."""

from __future__ import annotations

import socket

from websockets.uri import WebSocketURI

from tapewire.errors import Unavailable
from tapewire.remote.dial import Cut, Dialer
from tapewire.ssh.address import Address
from tapewire.ssh.greeting import Action
from tapewire.ssh.login import Unreachable, log_in, log_in_unattended
from tapewire.wire.replies import Welcome


class SshDialer(Dialer):
    """A dialer for an `ssh://` URL. Without a `token`, it uses the one that each login gives.

    Only its first connection may start a server, since a new one would not have the session.
    """

    def __init__(self, url: str, token: str | None) -> None:
        self._machine, self._has_own_token = Address.parse(url), bool(token)
        super().__init__("http://localhost", token)
        self.url, self._has_a_session = url, False

    def first(self) -> tuple[socket.socket, Welcome]:
        """Open the first connection. If the server has just begun to stop, start the next one."""
        try:
            opened = super().first()
        except Unavailable as error:
            if not str(error).endswith("the server is stopping"):
                raise
            opened = super().first()
        self._has_a_session = True
        return opened

    def _open(self, uri: WebSocketURI, timeout: float) -> socket.socket:
        try:
            if self._has_a_session:
                link, token = log_in_unattended(self._machine)
            else:
                link, token = log_in(self._machine, Action.START)
        except Unreachable as error:
            raise Cut(str(error)) from None
        if not self._has_own_token:
            self._headers["Authorization"] = f"Bearer {token}"
        link.settimeout(timeout)
        return link

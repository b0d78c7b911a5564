"""Notices that the agent has reconnected to RabbitMQ, and so may have missed messages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from scanner.neutron.common.interfaces import Loop


class _Connection(NamedTuple):
    channel: Any
    connected: bool


class Reconnects:
    """oslo.messaging has no signal for it, but each listener gets a new channel."""

    def __init__(self, loop: Loop, own_servers: list[Any]) -> None:
        """`own_servers` listen beside those of the loop, and may come later."""
        self._loop = loop
        self._own_servers = own_servers
        self._channels: dict[Any, Any] = {}

    def is_connected(self) -> bool:
        return all(connection.connected for _, connection in self._connections())

    def has_happened(self) -> bool:
        """Tell whether any listener has reconnected since the last call."""
        happened = False
        for server, connection in self._connections():
            if channel := connection.channel:
                happened |= self._channels.setdefault(server, channel) is not channel
                self._channels[server] = channel
        return happened

    def _connections(self) -> Iterator[tuple[Any, _Connection]]:
        for server in (*getattr(self._loop.connection, "servers", ()), *self._own_servers):
            with contextlib.suppress(AttributeError):  # not listening now, or not RabbitMQ
                connection = server.listener._poll_style_listener.conn.connection
                yield server, _Connection(connection.channel, connection.connection.connected)

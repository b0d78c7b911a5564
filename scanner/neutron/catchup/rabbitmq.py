"""Notices that the agent has reconnected to RabbitMQ, and so may have missed messages."""

from __future__ import annotations

import contextlib
from typing import Any


class Reconnects:
    """oslo.messaging has no signal for it, but each listener gets a new channel."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._channels: dict[Any, Any] = {}

    def has_happened(self) -> bool:
        """Tell whether any listener has reconnected since the last call."""
        happened = False
        for server in getattr(self._loop.connection, "servers", ()):
            with contextlib.suppress(AttributeError):  # not listening now, or not RabbitMQ
                if channel := server.listener._poll_style_listener.conn.connection.channel:
                    happened |= self._channels.setdefault(server, channel) is not channel
                    self._channels[server] = channel
        return happened

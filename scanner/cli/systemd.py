"""Readiness and watchdog messages, as in sd_notify(3)."""

from __future__ import annotations

import logging
import os
import socket

from scanner.core.text import describe

LOG = logging.getLogger(__name__)


def notify(message: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        LOG.warning("Cannot notify systemd: %s", describe(error))


def watchdog_interval() -> float | None:
    """Return the seconds between pings, or None if no watchdog watches this process."""
    usec = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(usec) / 3e6 if ours and usec.isdigit() and int(usec) else None

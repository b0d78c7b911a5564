"""Sleeping on descriptors and being woken, with or without eventlet."""

from __future__ import annotations

import _socket
import contextlib
import importlib
import select
import sys
import time
from collections.abc import Sequence
from typing import Any

_LONGEST_SLEEP = 86400.0  # poll() takes a C int of milliseconds


def unpatched(module: str) -> Any:
    """Return a standard module as it was before eventlet patched it."""
    patcher = sys.modules.get("eventlet.patcher")
    return patcher.original(module) if patcher else importlib.import_module(module)


def wait_readable(fds: Sequence[int], timeout: float | None) -> list[int]:
    """Return those of `fds` that are readable, after at most `timeout` seconds."""
    if timeout is not None:
        timeout = max(0.0, min(timeout, _LONGEST_SLEEP))
    # Eventlet removes poll(); only its select() copes with descriptors past 1023.
    if not hasattr(select, "poll"):
        return list(select.select(fds, (), (), timeout)[0])
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else timeout * 1000)]


class Deadline:
    """A timeout that several waits share. None never runs out."""

    def __init__(self, timeout: float | None) -> None:
        if timeout != timeout:
            raise ValueError("timeout is not a number")
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        if self._end is None:
            return None
        return max(0.0, min(self._end - time.monotonic(), 1e9))


class WakeupFd:
    """Like `threading.Event`, but a descriptor: it is readable from `set` until `clear`.

    It takes no lock, so any thread or signal handler may set it.
    """

    def __init__(self) -> None:
        # A socket that is connected to itself takes one descriptor, where a pipe takes
        # two. Eventlet leaves _socket alone, so these calls never yield.
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self.socket.bind("")
        self.socket.connect(self.socket.getsockname())

    def fileno(self) -> int:
        return self.socket.fileno()

    def set(self) -> None:
        with contextlib.suppress(OSError):  # already set, or closed
            self.socket.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # empty now, or closed
            while True:
                self.socket.recv(1)

    def close(self) -> None:
        self.socket.close()

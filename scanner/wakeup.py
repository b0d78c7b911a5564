"""Sleeping on descriptors and being woken, with or without eventlet."""

from __future__ import annotations

import importlib
import io
import os
import select
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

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


class Descriptor(Protocol):
    """What owns one descriptor: a socket, or a `WakeupFd`."""

    def fileno(self) -> int: ...
    def detach(self) -> int: ...
    def close(self) -> None: ...


class WakeupFd:
    """Like `threading.Event`, but a descriptor: it is readable from `set` until `clear`.

    It takes no lock, so any thread or signal handler may set it.
    """

    def __init__(self) -> None:
        # SELinux lets Neutron's agent open its own pipes, but not send itself a datagram.
        # Opened again for both reading and writing, a pipe takes only one descriptor.
        ends = os.pipe()
        try:
            fd = os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR | os.O_NONBLOCK)
        finally:
            for end in ends:
                os.close(end)
        # Eventlet leaves FileIO alone, so its calls never yield.
        pipe = io.FileIO(fd, "r+", closefd=False)
        self._pipe: io.FileIO | None = pipe
        # The descriptor goes with the last reference, so that a `set` that meets
        # a `close` cannot write to a number that has been reused.
        self._closer = weakref.finalize(pipe, os.close, fd)
        # The stubs of the last mypy for Python 3.9 take this for read-only.
        self._closer.atexit = False  # type: ignore[misc, unused-ignore]

    def fileno(self) -> int:
        return pipe.fileno() if (pipe := self._pipe) else -1

    def set(self) -> None:
        if pipe := self._pipe:
            pipe.write(b"\0")  # to a full pipe it writes nothing

    def clear(self) -> None:
        if pipe := self._pipe:
            pipe.readall()

    def detach(self) -> int:
        """Like `close`, but leave the descriptor to the caller."""
        fd = self.fileno()
        self._closer.detach()
        self.close()
        return fd

    def close(self) -> None:
        self._pipe = None

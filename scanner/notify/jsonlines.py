"""Events as JSON lines, in a file or on stdout."""

from __future__ import annotations

import contextlib
import os
import select
import stat
from collections.abc import Sequence
from pathlib import Path

from scanner.notify.event import Event, Sink


def write_all(fd: int, data: bytes) -> None:
    """Write without Python's buffer, whose lock a stuck reader would hold at exit."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # whoever shares the descriptor made it non-blocking
            select.select((), (fd,), ())


class JsonLinesSink(Sink):
    """Appends one line for each event to `path`, or to stdout if it is None.

    A file that was moved, deleted or truncated is noticed before each write.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path).absolute()
        self._fd: int | None = None

    def deliver(self, events: Sequence[Event]) -> None:
        lines = "".join(f"{event.to_json()}\n" for event in events).encode()
        if self._path is None:
            write_all(1, lines)
            return
        try:
            write_all(self._open(self._path), lines)
        except OSError:
            self.close()  # opening again mends a line that was cut short
            raise

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open(self, path: str | os.PathLike[str]) -> int:
        if self._fd is not None:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._fd), os.stat(path)):
                    return self._fd
            self.close()
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        if stat.S_ISREG(os.fstat(self._fd).st_mode):
            with contextlib.suppress(PermissionError):
                _finish_last_line(path, self._fd)
        return self._fd


def _finish_last_line(path: str | os.PathLike[str], fd: int) -> None:
    """Take back half a line left by a full disk or a kill; its event comes again."""
    with open(path, "rb") as file:
        start = file.seek(max(0, os.fstat(fd).st_size - 4096))
        tail = file.read()
    rest = tail.rpartition(b"\n")[2]
    if rest and b'{"seq": '.startswith(rest[:8]):
        os.ftruncate(fd, start + len(tail) - len(rest))
    elif rest:  # somebody else's text stays
        write_all(fd, b"\n")

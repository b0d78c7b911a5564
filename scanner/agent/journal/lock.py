"""The lock that keeps a second agent off a state file."""

from __future__ import annotations

import os
from pathlib import Path

from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable


class StateLock:
    """Held from its creation until `close`."""

    def __init__(self, path: Path) -> None:
        import fcntl  # not on every system that may ask for --help

        name = printable(path)
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "it is a directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            # A file of its own: closing any descriptor of the database drops SQLite's locks.
            self._fd = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise ScannerError(f"cannot use state file {name}: {describe(error)}") from None
        self._pid = os.getpid()
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._fd)
            raise ScannerError(f"another agent is running on state file {name}") from None

    def close(self) -> None:
        import fcntl

        # A forked child shares the lock. It must neither keep it for us nor give it up for us.
        if os.getpid() == self._pid:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)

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

        self._pid = os.getpid()
        self._fds: list[int] = []
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "it is a directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            # Both files, so that deleting one lets nobody in. The state file comes second,
            # as closing a descriptor of it would drop SQLite's locks for this whole process.
            for file, mode in ((f"{path}.lock", 0o600), (str(path), 0o644)):
                self._fds.append(os.open(file, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, mode))
                fcntl.flock(self._fds[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            where = f"state file {printable(path)}"
            if isinstance(error, BlockingIOError):
                raise ScannerError(f"another agent is running on {where}") from None
            raise ScannerError(f"cannot use {where}: {describe(error)}") from None

    def close(self) -> None:
        import fcntl

        for fd in self._fds:
            # A forked child shares the lock. It must neither keep it nor give it up for us.
            if os.getpid() == self._pid:
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

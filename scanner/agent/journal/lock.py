"""The lock that keeps a second agent off a state file."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.netlink.paths import is_same_file

_TRIES, _PAUSE = 10, 0.02


class StateLock:
    """Held from its creation until `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pid = os.getpid()
        self._fds: list[int] = []
        try:
            # Both files, so that deleting one lets nobody in. The state file comes second,
            # as closing a descriptor of it would drop SQLite's locks for this whole process.
            self._fds.append(self._take(f"{path}.lock", 0o600))
            self._fds.append(self._take(str(path), 0o644))
        except ScannerError:
            self.close()
            raise

    def renew(self) -> None:
        """Make and lock the .lock file again, if it was deleted or replaced."""
        file = f"{self._path}.lock"
        if not is_same_file(file, os.fstat(self._fds[0])):
            old, self._fds[0] = self._fds[0], self._take(file, 0o600)
            os.close(old)

    def close(self) -> None:
        import fcntl  # not on every system that may ask for --help

        for fd in self._fds:
            # A forked child shares the lock. It must neither keep it nor give it up for us.
            if os.getpid() == self._pid:
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def _take(self, file: str, mode: int) -> int:
        where = f"state file {printable(self._path)}"
        try:
            if self._path.is_dir():
                raise IsADirectoryError(0, "it is a directory")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            for _ in range(_TRIES):  # since `is_held` has the lock for an instant
                with contextlib.suppress(BlockingIOError):
                    return _open_locked(file, os.O_CREAT, mode, shared=False)
                time.sleep(_PAUSE)
        except OSError as error:
            raise ScannerError(f"cannot use {where}: {describe(error)}") from None
        raise ScannerError(f"another agent is running on {where}")


def is_held(path: Path) -> bool:
    """Tell whether an agent has this state file, as far as this user can see."""
    for file in (f"{path}.lock", str(path)):
        try:
            os.close(_open_locked(file, 0, 0, shared=True))
        except BlockingIOError:
            return True
        except OSError:
            continue
    return False


def _open_locked(file: str, flags: int, mode: int, shared: bool) -> int:
    import fcntl

    fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK | flags, mode)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd

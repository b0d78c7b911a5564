"""A ports file, read again whenever it changes."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable

from scanner.agent.port import Port
from scanner.agent.portsjson import parse_ports
from scanner.config.textfile import UnreadableError, read_text
from scanner.core.errors import ConfigError
from scanner.core.text import and_so, describe, printable

LOG = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
POLL_SECONDS = 0.25
_CLOCK_GRAIN = 0.05
_REST_FACTOR = 5  # so that a large file that keeps failing takes a fifth of a core at most


class PortsFile:
    """Neutron's JSON for ports. With `host`, only the ports bound to it count."""

    def __init__(self, path: str | os.PathLike[str], host: str | None = None) -> None:
        self.path = os.path.abspath(path)
        self.host = host

    def read(self) -> list[Port]:
        """Return the bound ports, or raise an error that gives file, line and cause."""
        with contextlib.suppress(MemoryError):
            return parse_ports(read_text(self.path, MAX_BYTES), self.path, self.host)
        # Out here, where the failed attempt's memory is free again.
        raise UnreadableError(f"{printable(self.path)}: not enough memory to read it")


class PortsFileWatcher:
    """Hands each good version of a file to `apply`; a bad one changes nothing.

    It polls, which also sees a swapped symlink, a late mount and NFS.
    """

    def __init__(self, apply: Callable[[list[Port]], None], count: Callable[[], int]) -> None:
        self.file: PortsFile | None = None
        self.error: str | None = None
        self._apply = apply
        self._count = count
        self._seen: object = None
        self._retry_at = math.inf  # set while a version that is unchanged may yet be read
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def follow(self, file: PortsFile | None) -> None:
        with self._lock:
            self.file, self.error, self._seen = file, None, None
        self.poll()
        if file is not None and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="l2-scanner-ports", daemon=True)
            self._thread.start()

    def poll(self) -> None:
        with self._lock:
            if self.file is None:
                return
            try:
                status = os.stat(self.file.path)
                seen: object = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
                # A second write within one tick of the file's clock would look the same.
                recent = abs(time.time() - status.st_ctime) < _CLOCK_GRAIN
            except OSError as error:
                seen, recent = error.errno, False
            if seen != self._seen or time.monotonic() >= self._retry_at:
                self._seen = None if recent else seen
                self._load(self.file)

    def close(self) -> None:
        self._stopping.set()

    def _load(self, file: PortsFile) -> None:
        error, began = None, time.monotonic()
        self._retry_at = math.inf
        try:
            self._apply(file.read())
        except Exception as caught:
            is_known = isinstance(caught, ConfigError)
            if not is_known or isinstance(caught, UnreadableError):
                self._retry_at = began + _REST_FACTOR * (time.monotonic() - began)
            cause = str(caught) if is_known else f"{printable(file.path)}: {describe(caught)}"
            count = self._count()
            kept = f"keeping the {count} {'port' if count == 1 else 'ports'} read before"
            error = and_so(cause, kept if count else "no port is bound meanwhile")
        if error and error != self.error:  # out here, or oslo.log would repeat the exception
            LOG.error("%s", error)
        elif self.error and not error:
            LOG.warning("The ports file is good again")
        self.error = error

    def _run(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            try:
                self.poll()
            except Exception:
                LOG.exception("Cannot read the ports file")

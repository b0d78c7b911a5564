"""Lets threads, tasks and signal handlers share one source of link changes."""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from scanner.core.errors import ClosedError, KernelError, ScannerError
from scanner.core.text import describe
from scanner.netlink.monitor import LinkSource
from scanner.netlink.waker import Waker
from scanner.wakeup import Deadline, wait_readable

if TYPE_CHECKING:
    from asyncio import Future

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_HINTS: dict[object, str] = {
    errno.EMFILE: "; each takes up to four, so raise `ulimit -n`",
    errno.ENOENT: "; is /proc mounted?",
}


class Feed:
    """A scanner's source, waker, lock and reader thread, in one process."""

    def __init__(self, source: LinkSource, waker: Waker) -> None:
        self.source = source
        self.waker = waker
        self.lock = threading.RLock()  # re-entrant, so that a signal handler may mark or close
        self._reading = False
        self._tasks: dict[object, set[Future[None]]] = {}  # asleep, by event loop
        self._reader: threading.Thread | None = None

    def start_reader(self) -> None:
        self.waker.enter()
        self._reader = threading.Thread(target=self._read, name="l2-scanner", daemon=True)
        self._reader.start()

    def require_open(self) -> None:
        if self.waker.closed:
            raise ClosedError("the scanner is closed")

    def read_then(self, action: Callable[[], T]) -> T:
        """Run `action` under the lock, with the tracker equal to the kernel."""
        with self.lock:
            if self._reading:  # the interrupted call would put old messages on top of new ones
                raise ScannerError("a signal handler may call only mark_updated and close")
            self.waker.enter()
            try:
                self._reading = True
                self.require_open()
                self.source.read()
                return action()
            finally:
                self._reading = False
                self.waker.update()
                self.waker.leave()

    def fileno(self) -> int:
        with self.lock:
            self.require_open()
            try:
                return self.waker.fileno()
            except OSError as error:
                raise as_kernel_error(error) from None

    def sleep(self, deadline: Deadline) -> None:
        """Return when there may be changes, at a close, or at the deadline."""
        self._before_sleep()
        try:
            self.require_open()  # only now: from here on a close leaves the descriptors open
            self.waker.sleep(deadline)
        finally:
            self._after_sleep()

    async def sleep_in_task(self) -> None:
        import asyncio  # here, as it is slow to load and its caller has loaded it

        loop = asyncio.get_running_loop()
        ready = loop.create_future()
        self._before_sleep()
        try:
            fd = self.fileno()
            # An event loop has one reader for a descriptor, so its tasks must share it.
            sleepers = self._tasks.setdefault(loop, set())
            sleepers.add(ready)
            try:
                loop.add_reader(fd, _wake_all, sleepers)
                await ready
            finally:
                sleepers.remove(ready)
                if not sleepers:
                    del self._tasks[loop]
                    loop.remove_reader(fd)
        finally:
            self._after_sleep()

    def close(self) -> None:
        with self.lock:
            if self.waker.closed:
                return
            self.waker.enter()
            self.waker.close()
            self.waker.leave()
        if self._reader is not None:
            # A signal handler may hold its lock, or run in eventlet's hub, which cannot wait.
            with contextlib.suppress(AssertionError, RuntimeError):
                self._reader.join(timeout=1)

    def _before_sleep(self) -> None:
        """Keep the descriptors open and true, without the lock, until `_after_sleep`."""
        with self.lock:
            self.waker.enter(to_sleep=True)
            self.waker.update()

    def _after_sleep(self) -> None:
        with self.lock:
            self.waker.leave(to_sleep=True)

    def _read(self) -> None:
        """The background thread."""
        messages = self.source.sockets[0].fileno()
        while not self.waker.closed:
            wait_readable([messages], None)
            try:
                self.read_then(lambda: None)
            except Exception:
                if not self.waker.closed:
                    LOG.exception("Cannot read link changes; trying again")
                    time.sleep(0.5)
        with self.lock:
            self.waker.leave()


def _wake_all(sleepers: set[Future[None]]) -> None:
    for ready in sleepers:
        if not ready.done():
            ready.set_result(None)


def as_kernel_error(error: OSError) -> ScannerError:
    if isinstance(error, ScannerError):
        return error
    hint = _HINTS.get(error.errno, "")
    return KernelError(error.errno, f"cannot open a scanner: {describe(error)}{hint}")

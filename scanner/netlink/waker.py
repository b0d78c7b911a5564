"""Waking a scanner's callers, and the lifetime of its descriptors."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from scanner.netlink.monitor import LinkSource
from scanner.wakeup import Deadline, Descriptor, WakeupFd, unpatched, wait_readable


class Waker:
    """Owns a scanner's descriptors, in one process. The feed's lock guards all but `sleep`.

    A sleeper wakes when the source has messages. But another thread may have read
    those already, so a second descriptor is kept readable while changes wait in
    the tracker. The descriptors are closed when the last call that uses them has
    left, so that nobody sleeps on a number that has been reused.
    """

    def __init__(
        self, source: LinkSource, has_changes: Callable[[], bool], has_reader: bool
    ) -> None:
        """`has_reader` says that a thread of the scanner's own waits on the source."""
        self.closed = False
        self._source = source
        self._has_changes = has_changes
        self._calls = 0  # that are under way
        self._sleepers = 0  # in `sleep`, and one for good once `fileno` has been asked for
        self._one_sleeper = threading.Lock()  # eventlet allows one waiter on a descriptor
        self._changes_fd = WakeupFd()
        self._changes_fd_is_set = False
        self.epoll: Any = None
        self._fds = [self._changes_fd.fileno()]
        if not has_reader:
            self._fds.append(source.sockets[0].fileno())
        self.descriptors: list[Descriptor] = [*source.sockets, self._changes_fd]

    def enter(self, to_sleep: bool = False) -> None:
        self._calls += 1
        self._sleepers += to_sleep

    def leave(self, to_sleep: bool = False) -> None:
        self._sleepers -= to_sleep
        self._calls -= 1
        if self.closed and self._calls:
            self._source.make_readable()  # for the reader thread
        elif self.closed:
            for resource in (*self.descriptors, self.epoll):
                if resource is not None:
                    resource.close()

    def update(self) -> None:
        """Make the descriptors tell the truth. That costs system calls, so only for a sleeper."""
        while self._sleepers:  # again and again, as a signal handler may mark or close in here
            wanted = self.closed or self._source.needs_dump or self._has_changes()
            if wanted == self._changes_fd_is_set:
                return
            if wanted:
                self._changes_fd.set()
            else:
                self._changes_fd.clear()
            self._changes_fd_is_set = wanted

    def sleep(self, deadline: Deadline) -> None:
        """Return when there may be changes, at a close, or at the deadline."""
        left = deadline.left()
        if self._one_sleeper.acquire(timeout=-1 if left is None else left):
            try:
                wait_readable(self._fds, deadline.left())
            finally:
                self._one_sleeper.release()

    def fileno(self) -> int:
        """Return one descriptor that stands for both."""
        if self.epoll is None:
            self.epoll = unpatched("select").epoll()
            self.register_with(self.epoll)
            self._sleepers += 1
            self.update()
        return int(self.epoll.fileno())

    def close(self) -> None:
        """Wake every sleeper. The last of them to leave frees the descriptors."""
        self.closed = True
        self.update()

    def forget_callers(self) -> None:
        """In a forked child: go on with the parent's descriptors, but without its threads."""
        self._one_sleeper = threading.Lock()
        self._calls, self._sleepers = 0, int(self.epoll is not None)

    def register_with(self, epoll: Any) -> None:
        # The source is here even beside a reader thread, which may not have run yet.
        for sock in (self._changes_fd, self._source.sockets[0]):
            epoll.register(sock.fileno(), unpatched("select").EPOLLIN)

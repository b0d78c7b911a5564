"""Waking a scanner's callers, and the lifetime of its descriptors."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from scanner.netlink.monitor import LinkSource
from scanner.wakeup import Deadline, WakeupFd, unpatched, wait_readable

# Objects whose descriptor is now somebody else's, and which would close it when collected.
_NEVER_CLOSED: list[object] = []


class Waker:
    """Owns a scanner's descriptors, in one process. The scanner's lock guards all but `sleep`.

    A sleeper wakes when the source has messages. But another thread may have read
    those already, so a second descriptor is kept readable while changes wait in
    the tracker. The descriptors are closed when the last call that uses them has
    left, so that nobody sleeps on a number that has been reused.
    """

    def __init__(
        self, source: LinkSource, has_changes: Callable[[], bool], has_reader: bool
    ) -> None:
        """`has_reader` says that a thread of the scanner's own waits on the source."""
        self.pid = os.getpid()
        self.closed = False
        self._source = source
        self._has_changes = has_changes
        self._calls = 0  # that are under way
        self._sleepers = 0  # in `sleep`, and one for good once `fileno` has been asked for
        self._one_sleeper = threading.Lock()  # eventlet allows one waiter on a descriptor
        self._changes_fd = WakeupFd()
        self._changes_fd_is_set = False
        self._epoll: Any = None
        self._fds = [self._changes_fd.fileno()]
        if not has_reader:
            self._fds.append(source.sockets[0].fileno())
        sockets = [*source.sockets, self._changes_fd.socket]
        self._inodes = {sock: _inode(sock.fileno()) for sock in sockets}

    def enter(self, to_sleep: bool = False) -> None:
        self._calls += 1
        self._sleepers += to_sleep

    def leave(self, to_sleep: bool = False) -> None:
        self._sleepers -= to_sleep
        self._calls -= 1
        if self.closed and self._calls:
            self._source.make_readable()  # for the reader thread
        elif self.closed:
            for resource in (*self._inodes, self._epoll):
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
        if self._epoll is None:
            self._epoll = unpatched("select").epoll()
            self._register_with(self._epoll)
            self._sleepers += 1
            self.update()
        return int(self._epoll.fileno())

    def close(self) -> None:
        """Wake every sleeper. The last of them to leave frees the descriptors."""
        self.closed = True
        self.update()

    def owner_has_ended(self) -> bool:
        """In a forked child: tell whether the parent has left, as a daemon's does."""
        try:
            with open(f"/proc/{self.pid}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    def is_intact(self) -> bool:
        """In a forked child: a daemon may have closed all descriptors, and reused the numbers."""
        return all(_inode(sock.fileno()) == inode for sock, inode in self._inodes.items())

    def adopt(self) -> None:
        """In a forked child: go on with the parent's descriptors, but without its threads."""
        self._one_sleeper = threading.Lock()
        self._calls, self._sleepers = 0, int(self._epoll is not None)
        self.pid = os.getpid()

    def hand_over(self, successor: Waker | None) -> None:
        """In a forked child: let go of the parent's descriptors, without disturbing the parent."""
        self.closed = True
        epoll, self._epoll = self._epoll, None
        if epoll is not None and not self.is_intact():
            _NEVER_CLOSED.append(epoll)
        elif epoll is not None and successor is not None:
            successor._take_epoll(epoll, is_shared=not self.owner_has_ended())
        for sock, inode in self._inodes.items():
            fd = sock.detach()
            if _inode(fd) == inode:
                os.close(fd)

    def _take_epoll(self, epoll: Any, is_shared: bool) -> None:
        """Keep the descriptor that `fileno` gave before the fork working."""
        self.fileno()
        if is_shared:  # only its number, or parent and child would wake each other
            os.dup2(self._epoll.fileno(), epoll.fileno(), inheritable=False)
        else:  # itself, as the caller may have registered it with an epoll of its own
            self._register_with(epoll)
        self._epoll.close()
        self._epoll = epoll

    def _register_with(self, epoll: Any) -> None:
        # The source is here even beside a reader thread, which may not have run yet.
        for sock in (self._changes_fd, self._source.sockets[0]):
            epoll.register(sock.fileno(), unpatched("select").EPOLLIN)


def _inode(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None

"""Follows a fork: a child must not read its parent's sockets, or each would miss messages."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from scanner.core.errors import ScannerError
from scanner.netlink.feed import Feed
from scanner.netlink.monitor import Stats
from scanner.netlink.waker import Waker

# Objects whose descriptor is now somebody else's, and which would close it when collected.
_NEVER_CLOSED: list[object] = []


class FeedPerProcess:
    """Gives each process a feed of its own, at its first call. A new one starts with a dump."""

    def __init__(self, open_feed: Callable[[], Feed], stats: Stats, background: bool) -> None:
        self._open_feed = open_feed
        self._stats = stats
        self._background = background
        self._locks: dict[int, threading.RLock] = {}  # by pid, as a fork may copy one that is held
        self._use(open_feed())

    def own(self) -> Feed:
        """Return the calling process's feed."""
        if self._pid != os.getpid():
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if self._pid != os.getpid():  # no other thread was first
                    self._use(self._successor())
        return self.last

    def close(self) -> None:
        if self._pid == os.getpid():
            self.last.close()
        else:
            self._let_go(None)

    def _use(self, feed: Feed) -> None:
        self._inodes = {owner: _inode(owner.fileno()) for owner in feed.waker.descriptors}
        if self._background:
            feed.start_reader()
        self.last = feed  # in a child that has made no call yet, the parent's
        self._pid = os.getpid()

    def _successor(self) -> Feed:
        inherited = self.last
        inherited.require_open()
        try:
            if inherited.source.is_stale():
                raise ScannerError("the scanner's namespace has lost its name")
            feed = self._open_feed()
        except ScannerError:
            # A daemon may have dropped the right to enter the namespace.
            if not (self._parent_has_ended() and self._is_intact()):
                raise
            inherited.waker.forget_callers()
            return Feed(inherited.source, inherited.waker)
        self._stats.resyncs += 1
        self._let_go(feed.waker)
        return feed

    def _let_go(self, successor: Waker | None) -> None:
        """Give up the parent's descriptors, without disturbing the parent."""
        waker = self.last.waker
        waker.closed = True
        epoll, waker.epoll = waker.epoll, None
        if epoll is not None and not self._is_intact():
            _NEVER_CLOSED.append(epoll)
        elif epoll is not None and successor is not None:
            self._pass_on(epoll, successor)
        for owner, inode in self._inodes.items():
            fd = owner.detach()
            if _inode(fd) == inode:
                os.close(fd)

    def _pass_on(self, epoll: Any, successor: Waker) -> None:
        """Keep the descriptor that `fileno` gave before the fork working."""
        new_fd = successor.fileno()
        if self._parent_has_ended():  # itself, as the caller may have it in an epoll of its own
            successor.register_with(epoll)
        else:  # only its number, or parent and child would wake each other
            os.dup2(new_fd, epoll.fileno(), inheritable=False)
        successor.epoll.close()
        successor.epoll = epoll

    def _parent_has_ended(self) -> bool:
        try:
            with open(f"/proc/{self._pid}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    def _is_intact(self) -> bool:
        """A daemon may have closed all descriptors, and reused the numbers."""
        return all(_inode(owner.fileno()) == inode for owner, inode in self._inodes.items())


def _inode(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None

"""Keeps a tracker equal to the kernel: subscribe, dump, read, recover."""

from __future__ import annotations

import _socket
import contextlib
import errno
import logging
import types

from scanner.core.link import Link
from scanner.core.text import describe
from scanner.core.tracker import Tracker
from scanner.netlink import messages
from scanner.netlink.channel import DATAGRAM_BYTES, Channel, open_socket
from scanner.netlink.messages import NLM_F_DUMP, NLM_F_DUMP_INTR, RTM_GETLINK
from scanner.netlink.namespace import Netns

LOG = logging.getLogger(__name__)

DEFAULT_BUFFER = 16 * 1024 * 1024
_SO_RCVBUFFORCE = 33
_RTMGRP_LINK = 1
_LEAST_QUEUED_BYTES = 512  # what the kernel charges a socket for any one message
_MOST_DUMPS = 3


class Stats(types.SimpleNamespace):
    """Counters over a scanner's life."""

    events: int  # link messages read, in scope or not
    overflows: int  # times the kernel dropped messages
    resyncs: int  # dumps after the first
    interrupted_dumps: int  # dumps during which links came or went


class Monitor:
    """Feeds `tracker`. There is one way back from any fault: dump again."""

    def __init__(
        self,
        tracker: Tracker,
        prefixes: messages.Prefixes,
        netns: Netns,
        receive_buffer: int | None,
    ) -> None:
        self.stats = Stats(events=0, overflows=0, resyncs=0, interrupted_dumps=0)
        self.behind = False  # messages were lost, and no dump has made up for it
        self._tracker = tracker
        self._prefixes = prefixes
        with contextlib.ExitStack() as undo:
            self._socket = undo.enter_context(contextlib.closing(open_socket(netns)))
            # A dump on the subscribed socket would be cut short by an overflow.
            self._channel = undo.enter_context(contextlib.closing(Channel(netns)))
            self._buffer = self._size_buffer(receive_buffer or DEFAULT_BUFFER)
            self._socket.setblocking(False)
            self._socket.bind((0, _RTMGRP_LINK))
            self._sync()
            undo.pop_all()

    def fileno(self) -> int:
        return self._socket.fileno()

    def catch_up(self) -> None:
        """Take in every change whose system call has returned. Never waits."""
        lost, self.behind = self.behind, True  # stays set if an exception cuts this short
        queued: list[messages.Update] = []
        whole = self._drain(queued)
        self._apply(queued)
        if lost or not whole:
            self.stats.resyncs += 1
            self._sync()
        else:
            self.behind = False

    def close(self) -> None:
        self._socket.close()
        self._channel.close()

    def _size_buffer(self, size: int) -> int:
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
        except PermissionError:  # the kernel caps this one at net.core.rmem_max
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, size)
        return self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF)

    def _drain(self, into: list[messages.Update]) -> bool:
        """Read what is queued, and tell whether nothing is missing from it."""
        whole = True
        # A bound, so that a storm cannot hold the caller; it covers a full queue.
        budget = self._buffer // _LEAST_QUEUED_BYTES + 2
        while budget := budget - 1:
            try:
                for kind, _, _, body in messages.split(self._socket.recv(DATAGRAM_BYTES)):
                    self.stats.events += 1
                    if update := messages.read_link(kind, body, self._prefixes):
                        into.append(update)
            except BlockingIOError:
                break
            except messages.MalformedError as error:
                LOG.warning("Listing all links again: %s", describe(error))
                whole = False
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self.stats.overflows += 1
                LOG.warning(
                    "The netlink socket overflowed its %d bytes; listing all links again. "
                    "If this is frequent, raise receive_buffer or net.core.rmem_max.",
                    self._buffer,
                )
                if whole:  # the kernel drops in silence until the queue is read empty
                    budget += self._buffer // _LEAST_QUEUED_BYTES
                whole = False
        return whole

    def _sync(self) -> None:
        links: dict[int, Link] = {}
        queued: list[messages.Update] = []
        whole = True
        self._channel.abandon()
        # Under churn no dump is ever clean, and replaying the queue mends that.
        # But on older kernels an interrupted dump can also skip a link that did
        # not change, so a few of them are merged.
        for _ in range(_MOST_DUMPS):
            interrupted = False
            replies = self._channel.request(RTM_GETLINK, NLM_F_DUMP, messages.DUMP_REQUEST)
            for count, (kind, flags, body) in enumerate(replies):
                interrupted |= bool(flags & NLM_F_DUMP_INTR)
                update = messages.read_link(kind, body, self._prefixes)
                if update and update[1]:
                    links[update[0]] = update[1]
                if whole and count % 32 == 0:
                    whole = self._drain(queued)
            self.stats.interrupted_dumps += interrupted
            if not interrupted or not whole:
                break
        whole = whole and self._drain(queued)
        if whole:
            self._tracker.replace(links.values())
            self._apply(queued)
        else:
            # With a gap in it the queue could undo what the dump knows. Ahead of
            # the first dump it would also salt stamps that must be bare.
            self._apply(queued if self._tracker.tick else [])
            self._tracker.replace(links.values())
        self.behind = not whole

    def _apply(self, updates: list[messages.Update]) -> None:
        for ifindex, link in updates:
            self._tracker.update(ifindex, link)

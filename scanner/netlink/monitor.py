"""Keeps a tracker equal to the kernel: subscribe, dump, read, recover."""

from __future__ import annotations

import _socket
import contextlib
import errno
import logging
import os
import types
from typing import Protocol, runtime_checkable

from scanner.core.link import Link
from scanner.core.scope import Scope
from scanner.core.text import describe
from scanner.core.tracker import Tracker
from scanner.netlink import messages, namespace
from scanner.netlink.channel import DATAGRAM_BYTES, Channel, open_socket
from scanner.netlink.messages import NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, RTM_GETLINK
from scanner.netlink.namespace import Netns
from scanner.netlink.paths import is_same_file
from scanner.wakeup import Descriptor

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


class LinkSource(Protocol):
    """What feeds a scanner's tracker: a `Monitor`, or its twin in `scanner.testing`."""

    needs_dump: bool  # messages were lost, and no dump has made up for it
    sockets: list[Descriptor]  # for its owner to close; the first is readable with messages

    def read(self) -> None:
        """Give the tracker every change whose system call has returned. Never waits."""

    def make_readable(self) -> None:
        """End the sleep of whoever waits for messages."""

    def is_stale(self) -> bool:
        """Tell whether the namespace's name or path has stopped leading to it."""


@runtime_checkable
class InMemory(Protocol):
    """A namespace that is not the kernel's: `scanner.testing.FakeNamespace`."""

    def open_source(self, tracker: Tracker, scope: Scope, stats: Stats) -> LinkSource: ...


class Monitor:
    """The kernel's `LinkSource`. There is one way back from any fault: dump again."""

    def __init__(
        self, tracker: Tracker, scope: Scope, stats: Stats, netns: Netns, receive_buffer: int | None
    ) -> None:
        self.needs_dump = False
        self._tracker = tracker
        self._scope = scope
        self._stats = stats
        self._netns = netns
        with contextlib.ExitStack() as undo:

            def open_sockets() -> None:
                self._socket = undo.enter_context(contextlib.closing(open_socket(None)))
                # A dump on the subscribed socket would be cut short by an overflow.
                self._channel = undo.enter_context(contextlib.closing(Channel(None)))
                self._identity = None if netns is None else os.stat(namespace.OWN)

            namespace.inside(netns, open_sockets)
            self._buffer = self._size_buffer(receive_buffer or DEFAULT_BUFFER)
            self._socket.setblocking(False)
            self._socket.bind((0, _RTMGRP_LINK))
            self._dump()
            undo.pop_all()
        self.sockets: list[Descriptor] = [self._socket, self._channel.socket]

    def read(self) -> None:
        # It stays set if an exception cuts this short.
        needed_dump, self.needs_dump = self.needs_dump, True
        queued: list[messages.Update] = []
        complete = self._drain(queued)
        self._apply(queued)
        if needed_dump or not complete:
            self._stats.resyncs += 1
            self._dump()
        else:
            self.needs_dump = False

    def make_readable(self) -> None:
        # The kernel answers this with an error. SELinux may deny the plainer NLMSG_NOOP.
        with contextlib.suppress(OSError):
            self._socket.send(messages.frame(RTM_GETLINK, 0, 0, messages.link_request(0)))

    def is_stale(self) -> bool:
        if self._netns is None or self._identity is None:
            return False
        # Our sockets keep the old namespace alive, so no new one can have its inode.
        return not is_same_file(namespace.path_of(self._netns), self._identity)

    def _size_buffer(self, size: int) -> int:
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
        except PermissionError:  # the kernel caps this one at net.core.rmem_max
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, size)
        return self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF)

    def _drain(self, into: list[messages.Update]) -> bool:
        """Read what is queued, and tell whether nothing is missing from it."""
        complete = True
        # A bound, so that a storm cannot hold the caller; it covers a full queue.
        reads_left = self._buffer // _LEAST_QUEUED_BYTES + 1
        while reads_left:
            reads_left -= 1
            try:
                for kind, _, _, body in messages.split(self._socket.recv(DATAGRAM_BYTES)):
                    self._stats.events += 1
                    if update := messages.read_link(kind, body, self._scope):
                        into.append(update)
            except BlockingIOError:
                break
            except messages.MalformedError as error:
                LOG.warning("Listing all links again: %s", describe(error))
                complete = False
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._stats.overflows += 1
                LOG.warning(
                    "The netlink socket overflowed its %d bytes; listing all links again. "
                    "If this is frequent, raise receive_buffer or net.core.rmem_max.",
                    self._buffer,
                )
                if complete:  # the kernel drops in silence until the queue is read empty
                    reads_left += self._buffer // _LEAST_QUEUED_BYTES
                complete = False
        return complete

    def _dump(self) -> None:
        """List all links, and then replay the messages that queued meanwhile."""
        links: dict[int, Link] = {}
        queued: list[messages.Update] = []
        complete = True
        self._channel.discard_replies()
        # Under churn every dump is interrupted, and replaying the queue mends that.
        # But on older kernels an interrupted dump can also skip a link that did
        # not change, so a few of them are merged.
        for _ in range(_MOST_DUMPS):
            interrupted = False
            replies = self._channel.request(RTM_GETLINK, NLM_F_DUMP, messages.DUMP_REQUEST)
            for count, (kind, flags, body) in enumerate(replies):
                interrupted |= bool(flags & NLM_F_DUMP_INTR)
                update = messages.read_link(kind, body, self._scope)
                if update and update[1]:
                    links[update[0]] = update[1]
                if complete and count % 32 == 0:
                    complete = self._drain(queued)
            self._stats.interrupted_dumps += interrupted
            if not interrupted or not complete:
                break
        complete = complete and self._drain(queued)
        if not complete:
            # With a gap in it the queue could undo what the dump knows, so it goes first.
            # Not before the very first dump, whose stamps must be the bare ifindexes.
            self._apply(queued if self._tracker.tick else [])
            queued = []
        if interrupted:
            for ifindex in self._tracker.by_index.keys() - links.keys():
                links.update(self._ask_for(ifindex))
        self._tracker.replace(links.values())
        self._apply(queued)
        self.needs_dump = not complete

    def _ask_for(self, ifindex: int) -> dict[int, Link]:
        """Return the link of `ifindex`, if it still exists and is in scope."""
        try:
            request = messages.link_request(ifindex)
            (kind, _, body), _ = self._channel.request(RTM_GETLINK, NLM_F_ACK, request)
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return {}
        update = messages.read_link(kind, body, self._scope)
        return {ifindex: update[1]} if update and update[1] else {}

    def _apply(self, updates: list[messages.Update]) -> None:
        for ifindex, link in updates:
            self._tracker.update(ifindex, link)

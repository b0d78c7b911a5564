"""`DeviceScanner`: the diff, the tracker and netlink behind one object."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from scanner.core import scans
from scanner.core.diff import DeviceInfo
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.link import Link, name_to_bytes
from scanner.core.prefixes import check_prefixes
from scanner.core.scans import Changes
from scanner.core.tracker import SteadyTracker, Tracker
from scanner.netlink.monitor import Monitor, Stats
from scanner.netlink.namespace import Netns
from scanner.wakeup import Bell, Deadline, unpatched, wait_readable

LOG = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RECEIVE_BUFFER = 2**30 - 1  # the kernel doubles it into a C int


class DeviceScanner:
    """Reports the devices that were added, updated and removed between scans.

    :param prefixes: the link names to take; None takes all but loopback.
    :param key: "name" or "mac": what a device is called.
    :param netns: the name or path of a network namespace; None is the caller's.
    :param receive_buffer: the socket's buffer in bytes; None asks for 16 MiB.
    :param background: read on a thread, so that a busy caller loses no events.

    Any thread may call any method, but one consumer scans.
    """

    _mac_tracker = Tracker

    def __init__(
        self,
        prefixes: Iterable[str] | None = ("tap",),
        key: str = "name",
        netns: Netns = None,
        receive_buffer: int | None = None,
        background: bool = False,
    ) -> None:
        names = check_prefixes(prefixes)
        if key not in ("name", "mac"):
            raise ConfigError(f'key must be "name" or "mac", not {key!r}')
        if receive_buffer is not None and not (
            isinstance(receive_buffer, int) and 0 < receive_buffer <= MAX_RECEIVE_BUFFER
        ):
            raise ConfigError(
                f"receive_buffer must be 1 to {MAX_RECEIVE_BUFFER} bytes, not {receive_buffer!r}"
            )
        self._by_mac = key == "mac"
        self._tracker = self._mac_tracker(key) if self._by_mac else Tracker(key)
        encoded = None if names is None else tuple(map(name_to_bytes, names))
        self._monitor = Monitor(self._tracker, encoded, netns, receive_buffer)
        self._lock = threading.RLock()  # re-entrant, so a signal handler may mark or close
        self._reading = False
        self._sleeper = threading.Lock()  # eventlet allows one waiter on a descriptor
        self._marks: set[str] = set()
        self._users = 0
        self._listeners = 0  # calls of wait() in progress, and one for good after fileno()
        self._closed = False
        self._ringing = False
        self._news = Bell()
        self._closing = Bell()
        self._epoll: Any = None
        self._fds = [self._news.fileno()]
        self._reader = None
        if background:
            self._users += 1
            self._reader = threading.Thread(target=self._read, name="l2-scanner", daemon=True)
            self._reader.start()
        else:
            self._fds.append(self._monitor.fileno())

    def __enter__(self) -> DeviceScanner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        """Counters: `events`, `overflows`, `resyncs` and `interrupted_dumps`."""
        return self._monitor.stats

    def scan_devices(
        self, previous: Mapping[str, Any] | None = None, sync: bool = False
    ) -> DeviceInfo:
        """Return the changes since `previous`, up to the instant of this call."""
        return self._fresh(lambda: self._scan(scans.whole, previous, sync))

    def scan_changes(self) -> Changes:
        """Return only the news since the last scan, at a cost that does not grow with the host."""
        return self._fresh(lambda: self._scan(scans.changes))

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once the next scan has something to report.

        Returns False at the timeout, or if the scanner is closed meanwhile.
        """
        deadline = Deadline(timeout)
        with self._lock:
            self._require_open()
            self._users += 1
            self._listeners += 1
        try:
            while True:
                with self._lock:
                    if self._closed:
                        return False
                    self._caught_up(lambda: None)
                    if self._ring_if_news(awake=1):
                        return True
                left = deadline.left()
                if left == 0:
                    return False
                if self._sleeper.acquire(timeout=-1 if left is None else left):
                    try:
                        wait_readable(self._fds, deadline.left())
                    finally:
                        self._sleeper.release()
        finally:
            with self._lock:
                self._listeners -= 1
                self._leave()

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever `wait(0)` would be true.

        It may be readable for a link out of scope too; `wait(0)` or a scan quiets it.
        """
        with self._lock:
            self._require_open()
            if self._epoll is None:
                select = unpatched("select")
                self._epoll = select.epoll()
                # The socket is here even beside a reader, which may not have run yet.
                for source in (self._news, self._monitor):
                    self._epoll.register(source.fileno(), select.EPOLLIN)
                self._listeners += 1
                self._ring_if_news()
            return int(self._epoll.fileno())

    def mark_updated(self, *devices: str) -> None:
        """Put those of `devices` that exist in the next scan's `updated`."""
        for device in devices:
            if not isinstance(device, str):
                raise TypeError(f"a device is a string, not {device!r}; unpack several with *")
        with self._lock:
            self._require_open()
            self._marks.update(map(self._spelling, devices))
            self._ring_if_news()

    def get_all_devices(self) -> set[str]:
        """Return the devices that exist now."""
        return self._fresh(self._tracker.current.copy)

    def get_devices_modified_timestamps(self, devices: Iterable[str]) -> dict[str, int | None]:
        """Return the stamp of each of `devices`; None for one that does not exist."""
        devices = [devices] if isinstance(devices, str) else list(devices)
        stamps = self._tracker.stamps
        return self._fresh(lambda: {d: stamps.get(self._spelling(d)) for d in devices})

    def close(self) -> None:
        """Wake any waiter and free the sockets. Closing twice is harmless."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._users += 1
            self._news.ring()
            self._closing.ring()
        if self._reader is not None:
            # A signal handler may hold its lock, or run in eventlet's hub, which cannot wait.
            with contextlib.suppress(AssertionError, RuntimeError):
                self._reader.join(timeout=1)
        with self._lock:
            self._leave()

    def _spelling(self, device: str) -> str:
        return device.lower() if self._by_mac else device

    def _fresh(self, action: Callable[[], T]) -> T:
        """Catch up with the kernel, then run `action` under the lock."""
        with self._lock:
            self._require_open()
            self._users += 1
            try:
                return self._caught_up(action)
            finally:
                if self._listeners:
                    self._ring_if_news()
                self._leave()

    def _caught_up(self, action: Callable[[], T]) -> T:
        if self._reading:  # the interrupted call would put old messages on top of new ones
            raise ScannerError("a signal handler may call only mark_updated and close")
        try:
            self._reading = True
            self._monitor.catch_up()
            return action()
        finally:
            self._reading = False

    def _scan(self, take: Callable[..., T], *args: Any) -> T:
        marks = self._marks.copy()  # a signal handler may add to them meanwhile
        scan = take(self._tracker, marks, *args)
        self._marks -= marks
        self._tracker.mark_scanned()
        return scan

    def _ring_if_news(self, awake: int = 0) -> bool:
        """Tell whether there is news. The bell costs system calls, so it rings only if heard."""
        while True:  # a signal handler may mark or close at any point in here
            news = self._tracker.has_news() or not self._tracker.current.isdisjoint(self._marks)
            ring = (news and self._listeners > awake) or self._monitor.behind or self._closed
            if ring == self._ringing:
                return news
            (self._news.ring if ring else self._news.clear)()
            self._ringing = ring

    def _require_open(self) -> None:
        if self._closed:
            raise ScannerError("the scanner is closed")

    def _leave(self) -> None:
        # The last one out closes, so no thread sleeps on a reused descriptor.
        self._users -= 1
        if self._closed and not self._users:
            for resource in (self._monitor, self._news, self._closing, self._epoll):
                if resource is not None:
                    resource.close()

    def _read(self) -> None:
        while not self._closed:
            wait_readable([self._monitor.fileno(), self._closing.fileno()], None)
            try:
                self._fresh(lambda: None)
            except Exception:
                if not self._closed:
                    LOG.exception("Cannot read link changes; trying again")
                    wait_readable([self._closing.fileno()], 1)
        with self._lock:
            self._leave()


class LoopScanner(DeviceScanner):
    """What this package's own loops need beyond the public interface."""

    # A stray link with a running port's MAC must not unplug that port.
    _mac_tracker = SteadyTracker

    def settle(self, quiet: float, longest: float) -> None:
        """Let a burst of changes end, so that its many messages make one scan."""
        end, seen = time.monotonic() + longest, None
        while self.wait(0) and seen != self.stats.events and time.monotonic() < end:
            seen = self.stats.events
            time.sleep(quiet)

    def links_now(self, devices: Iterable[str] | None = None) -> dict[str, Link]:
        """Return the links of `devices` or of all, taking nothing from the next scan."""
        links = self._tracker.links
        if devices is None:
            return self._fresh(links.copy)
        return self._fresh(lambda: {d: links[d] for d in devices if d in links})

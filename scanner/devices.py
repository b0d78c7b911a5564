"""`DeviceScanner`: the library's front door."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast

from scanner.core import scans
from scanner.core.diff import DeviceInfo
from scanner.core.errors import ClosedError, ConfigError
from scanner.core.link import Link
from scanner.core.scans import Changes
from scanner.core.scope import DEFAULT_PREFIXES, Scope
from scanner.core.tracker import Tracker
from scanner.netlink.feed import Feed, as_kernel_error
from scanner.netlink.fork import FeedPerProcess
from scanner.netlink.monitor import InMemory, LinkSource, Monitor, Stats
from scanner.netlink.namespace import Netns, anchored
from scanner.netlink.waker import Waker
from scanner.wakeup import Deadline

MAX_RECEIVE_BUFFER = 2**30 - 1  # the kernel doubles it into a C int
_FOR_EVER = Deadline(None)

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Scan = TypeVar("_Scan", DeviceInfo, Changes)


def _up_to_date(method: _Method) -> _Method:
    """Run a scanner's method under its lock, with the tracker equal to the kernel."""

    @functools.wraps(method)
    def call(self: DeviceScanner, *args: Any, **kwargs: Any) -> Any:
        return self._feeds.own().read_then(lambda: method(self, *args, **kwargs))

    return cast(_Method, call)


class DeviceScanner:
    """Reports the devices that were added, updated and removed between scans.

    :param prefixes: the starts of the link names to take; "*" or None takes all but loopback.
        The default is "tap", or any name if `kinds` is given.
    :param key: "name" or "mac": what a device is called.
    :param netns: the name or path of a network namespace; None is the caller's.
    :param receive_buffer: the socket's buffer in bytes; None asks for 16 MiB.
    :param background: read on a thread, so that a busy caller seldom overflows the buffer.
    :param kinds: take only links of these kinds, such as "tun" or "veth".
    :param also_report: "carrier" or "mac", to have a change of those in `changed` too.

    Any thread may call any method, but one consumer scans.
    """

    _ends_wait_loop_cleanly = True

    def __init__(
        self,
        prefixes: Iterable[str] | None = DEFAULT_PREFIXES,
        key: Literal["name", "mac"] = "name",
        netns: Netns | InMemory = None,
        receive_buffer: int | None = None,
        background: bool = False,
        *,
        kinds: Iterable[str] | None = None,
        also_report: Iterable[Literal["carrier", "mac"]] = (),
    ) -> None:
        self._scope = Scope(prefixes, kinds)
        extra_fields = [also_report] if isinstance(also_report, str) else list(also_report)
        _check_arguments(key, receive_buffer, extra_fields)
        self._by_mac = key == "mac"
        self._tracker = Tracker(key, extra_fields)
        self._netns = netns if isinstance(netns, InMemory) else anchored(netns)
        self._receive_buffer, self._background = receive_buffer, background
        self._stats = Stats(events=0, overflows=0, resyncs=0, interrupted_dumps=0)
        self._marks: set[str] = set()
        self._in_wait_loop = self._scan_is_promised = False  # both follow a wait that was true
        self._feeds = FeedPerProcess(self._open, self._stats, background)

    def __enter__(self) -> DeviceScanner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> DeviceScanner:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Changes]:
        """Yield what is there, and then each change, until the scanner is closed."""
        return _Loop(self)

    def __aiter__(self) -> AsyncIterator[Changes]:
        """The same for `async for`. A task that is cancelled loses no change."""
        return _Loop(self)

    @property
    def stats(self) -> Stats:
        """Counters: `events`, `overflows`, `resyncs` and `interrupted_dumps`."""
        return self._stats

    def scan_devices(
        self, previous: Mapping[str, Any] | None = None, sync: bool = False
    ) -> DeviceInfo:
        """Return the changes since `previous`, up to the instant of this call."""
        return self._scan(lambda: self._take_info(previous, sync))

    def scan_changes(self) -> Changes:
        """Return only the changes since the last scan. The cost does not grow with the host."""
        return self._scan(self._take_changes)

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once the next scan has something to report.

        Returns False at the timeout, or if the scanner is closed meanwhile. A close that
        follows a True lets one more scan through, and then makes the next wait return False.
        """
        deadline = Deadline(timeout)
        if not self._in_wait_loop:
            self._feeds.last.require_open()
        self._in_wait_loop = self._scan_is_promised = False
        with contextlib.suppress(ClosedError):
            while not self._has_changes_now():
                if deadline.left() == 0:
                    return False
                self._feeds.own().sleep(deadline)
            self._in_wait_loop = self._scan_is_promised = self._ends_wait_loop_cleanly
            return True
        return False

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever `wait(0)` would be true.

        It may be readable for a link out of scope too; `wait(0)` or a scan quiets it.
        """
        return self._feeds.own().fileno()

    def mark_updated(self, *devices: str) -> None:
        """Put those of `devices` that exist in the next scan's `updated`."""
        for device in devices:
            if not isinstance(device, str):
                raise TypeError(f"a device is a string, not {device!r}; unpack several with *")
        feed = self._feeds.own()
        with feed.lock:
            feed.require_open()
            self._marks.update(map(self._normalize, devices))
            feed.waker.update()

    @_up_to_date
    def get_all_devices(self) -> set[str]:
        """Return the devices that exist now."""
        return self._tracker.current.copy()

    def get_devices_modified_timestamps(self, devices: Iterable[str]) -> dict[str, int | None]:
        """Return the stamp of each of `devices`; None for one that does not exist."""
        return self._stamps_of([devices] if isinstance(devices, str) else list(devices))

    def is_stale(self) -> bool:
        """Tell whether `netns` was deleted or made again. This scanner stays on the old one."""
        return self._feeds.last.source.is_stale()

    def close(self) -> None:
        """End every wait and loop, and free the sockets. Closing twice is harmless."""
        self._feeds.close()

    def _open(self) -> Feed:
        tracker, scope, stats, netns = self._tracker, self._scope, self._stats, self._netns
        try:
            with contextlib.ExitStack() as undo:
                if isinstance(netns, InMemory):
                    source: LinkSource = netns.open_source(tracker, scope, stats)
                else:
                    source = Monitor(tracker, scope, stats, netns, self._receive_buffer)
                for sock in source.sockets:
                    undo.callback(sock.close)
                waker = Waker(source, self._has_changes, self._background)
                undo.pop_all()
        except OSError as error:
            raise as_kernel_error(error) from None
        return Feed(source, waker)

    def _scan(self, take: Callable[[], _Scan]) -> _Scan:
        is_promised, self._scan_is_promised = self._scan_is_promised, False
        try:
            return self._feeds.own().read_then(take)
        except ClosedError:
            if not is_promised:
                raise
        with self._feeds.last.lock:
            return take()

    def _take_info(self, previous: Mapping[str, Any] | None, sync: bool) -> DeviceInfo:
        marks = self._marks.copy()  # a signal handler may add to them meanwhile
        info = scans.whole(self._tracker, marks, previous, sync)
        self._end_scan(marks)
        return info

    def _take_changes(self, all_as_added: bool = False) -> Changes:
        marks = self._marks.copy()
        changes = scans.changes(self._tracker, marks, all_as_added)
        self._end_scan(marks)
        return changes

    @_up_to_date
    def _stamps_of(self, devices: list[str]) -> dict[str, int | None]:
        return {device: self._tracker.stamps.get(self._normalize(device)) for device in devices}

    @_up_to_date
    def _has_changes_now(self) -> bool:
        return self._has_changes()

    def _end_scan(self, marks: set[str]) -> None:
        self._marks -= marks
        self._tracker.mark_scanned()

    def _has_changes(self) -> bool:
        return self._tracker.has_changes() or not self._tracker.current.isdisjoint(self._marks)

    def _normalize(self, device: str) -> str:
        return device.lower() if self._by_mac else device


class LoopScanner(DeviceScanner):
    """What this package's own loops need beyond the public interface."""

    _ends_wait_loop_cleanly = False  # our loops learn of a close from the error

    def settle(self, quiet: float, longest: float) -> None:
        """Let a burst of changes end, so that its many messages make one scan."""
        end, seen = time.monotonic() + longest, None
        while self.wait(0) and seen != self.stats.events and time.monotonic() < end:
            seen = self.stats.events
            time.sleep(quiet)

    @_up_to_date
    def links_now(self, devices: Iterable[str] | None = None) -> dict[str, Link]:
        """Return the links of `devices` or of all, taking nothing from the next scan."""
        links = self._tracker.links
        return links.copy() if devices is None else {d: links[d] for d in devices if d in links}

    def can_see(self, name: str) -> bool:
        return self._scope.takes_name(name.encode())


class _Loop:
    """For `for` and `async for`. A generator would end for good at one interrupted step."""

    def __init__(self, scanner: DeviceScanner) -> None:
        self._scanner = scanner
        self._started = False

    def __iter__(self) -> _Loop:
        return self

    def __aiter__(self) -> _Loop:
        return self

    def __next__(self) -> Changes:
        with contextlib.suppress(ClosedError):
            while True:
                if self._started:
                    self._scanner._feeds.own().sleep(_FOR_EVER)
                if (changes := self._scan()) is not None:
                    return changes
        raise StopIteration

    async def __anext__(self) -> Changes:
        # Nothing is awaited between a scan and its return, so a cancellation cannot lose it.
        with contextlib.suppress(ClosedError):
            while True:
                if self._started:
                    await self._scanner._feeds.own().sleep_in_task()
                if (changes := self._scan()) is not None:
                    return changes
        raise StopAsyncIteration

    def _scan(self) -> Changes | None:
        """Return the next scan, unless it is not the first and is empty."""
        scanner, is_first = self._scanner, not self._started
        changes = scanner._feeds.own().read_then(lambda: scanner._take_changes(is_first))
        self._started = True
        return changes if changes or is_first else None


def _check_arguments(key: str, receive_buffer: int | None, also_report: list[Any]) -> None:
    if key not in ("name", "mac"):
        raise ConfigError(f'key must be "name" or "mac", not {key!r}')
    if receive_buffer is not None and not (
        isinstance(receive_buffer, int) and 0 < receive_buffer <= MAX_RECEIVE_BUFFER
    ):
        raise ConfigError(
            f"receive_buffer must be 1 to {MAX_RECEIVE_BUFFER} bytes, not {receive_buffer!r}"
        )
    for field in also_report:
        if field not in ("carrier", "mac"):
            raise ConfigError(f'also_report takes "carrier" and "mac", not {field!r}')

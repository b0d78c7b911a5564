"""`DeviceScanner`: the library's front door."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast

from scanner.core import scans
from scanner.core.diff import DeviceInfo
from scanner.core.errors import ClosedError, ConfigError, KernelError, ScannerError
from scanner.core.link import Link
from scanner.core.scans import Changes
from scanner.core.scope import Scope
from scanner.core.text import describe
from scanner.core.tracker import SteadyTracker, Tracker
from scanner.netlink.monitor import InMemory, LinkSource, Monitor, Stats
from scanner.netlink.namespace import Netns
from scanner.netlink.waker import Waker
from scanner.wakeup import Deadline, wait_readable

LOG = logging.getLogger(__name__)

MAX_RECEIVE_BUFFER = 2**30 - 1  # the kernel doubles it into a C int
_FOR_EVER = Deadline(None)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _up_to_date(method: _Method) -> _Method:
    """Run a scanner's method under its lock, with the tracker equal to the kernel."""

    @functools.wraps(method)
    def call(self: DeviceScanner, *args: Any, **kwargs: Any) -> Any:
        self._follow_fork()
        with self._lock:
            if self._reading:  # the interrupted call would put old messages on top of new ones
                raise ScannerError("a signal handler may call only mark_updated and close")
            self._waker.enter()
            try:
                self._reading = True
                self._require_open()
                self._source.read()
                return method(self, *args, **kwargs)
            finally:
                self._reading = False
                self._waker.update()
                self._waker.leave()

    return cast(_Method, call)


class DeviceScanner:
    """Reports the devices that were added, updated and removed between scans.

    :param prefixes: the link names to take; None takes all but loopback.
    :param key: "name" or "mac": what a device is called.
    :param netns: the name or path of a network namespace; None is the caller's.
    :param receive_buffer: the socket's buffer in bytes; None asks for 16 MiB.
    :param background: read on a thread, so that a busy caller seldom overflows the buffer.
    :param kinds: take only links of these kinds, such as "tun" or "veth".
    :param also_report: "carrier" or "mac", to have a change of those in `changed` too.

    Any thread may call any method, but one consumer scans.
    """

    _mac_tracker = Tracker

    def __init__(
        self,
        prefixes: Iterable[str] | None = ("tap",),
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
        self._tracker = (self._mac_tracker if self._by_mac else Tracker)(key, extra_fields)
        self._netns, self._receive_buffer, self._background = netns, receive_buffer, background
        self._stats = Stats(events=0, overflows=0, resyncs=0, interrupted_dumps=0)
        self._marks: set[str] = set()
        self._fork_locks: dict[int, threading.RLock] = {}  # by pid
        self._new_lock()
        self._open()
        self._start_reader()

    def __enter__(self) -> DeviceScanner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Changes]:
        """Yield what is there, and then each change, until the scanner is closed."""
        changes = self._changes_unless_closed(all_as_added=True)
        while changes is not None:
            yield changes
            changes = self._next_changes()

    def __aiter__(self) -> AsyncIterator[Changes]:
        """The same for `async for`. A task that is cancelled loses no change."""
        return _AsyncChanges(self)

    @property
    def stats(self) -> Stats:
        """Counters: `events`, `overflows`, `resyncs` and `interrupted_dumps`."""
        return self._stats

    @_up_to_date
    def scan_devices(
        self, previous: Mapping[str, Any] | None = None, sync: bool = False
    ) -> DeviceInfo:
        """Return the changes since `previous`, up to the instant of this call."""
        marks = self._marks.copy()  # a signal handler may add to them meanwhile
        info = scans.whole(self._tracker, marks, previous, sync)
        self._end_scan(marks)
        return info

    def scan_changes(self) -> Changes:
        """Return only the changes since the last scan. The cost does not grow with the host."""
        return self._scan_changes(all_as_added=False)

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once the next scan has something to report.

        Returns False at the timeout, or if the scanner is closed meanwhile.
        """
        deadline = Deadline(timeout)
        self._require_open()
        with contextlib.suppress(ClosedError):
            while not self._has_changes_now():
                if deadline.left() == 0:
                    return False
                self._sleep(deadline)
            return True
        return False

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever `wait(0)` would be true.

        It may be readable for a link out of scope too; `wait(0)` or a scan quiets it.
        """
        self._follow_fork()
        with self._lock:
            self._require_open()
            try:
                return self._waker.fileno()
            except OSError as error:
                raise _as_kernel_error(error) from None

    def mark_updated(self, *devices: str) -> None:
        """Put those of `devices` that exist in the next scan's `updated`."""
        for device in devices:
            if not isinstance(device, str):
                raise TypeError(f"a device is a string, not {device!r}; unpack several with *")
        self._follow_fork()
        with self._lock:
            self._require_open()
            self._marks.update(map(self._normalize, devices))
            self._waker.update()

    @_up_to_date
    def get_all_devices(self) -> set[str]:
        """Return the devices that exist now."""
        return self._tracker.current.copy()

    def get_devices_modified_timestamps(self, devices: Iterable[str]) -> dict[str, int | None]:
        """Return the stamp of each of `devices`; None for one that does not exist."""
        return self._stamps_of([devices] if isinstance(devices, str) else list(devices))

    def is_stale(self) -> bool:
        """Tell whether `netns` was deleted or made again. This scanner stays on the old one."""
        return self._source.is_stale()

    def close(self) -> None:
        """End every wait and loop, and free the sockets. Closing twice is harmless."""
        if self._waker.pid != os.getpid():
            self._waker.hand_over(None)
            return
        with self._lock:
            if self._waker.closed:
                return
            self._waker.enter()
            self._waker.close()
            self._waker.leave()
        if self._reader is not None:
            # A signal handler may hold its lock, or run in eventlet's hub, which cannot wait.
            with contextlib.suppress(AssertionError, RuntimeError):
                self._reader.join(timeout=1)

    def _open(self) -> None:
        """Open the descriptors, which cannot be shared with another process."""
        tracker, scope, stats, netns = self._tracker, self._scope, self._stats, self._netns
        try:
            with contextlib.ExitStack() as undo:
                if isinstance(netns, InMemory):
                    self._source: LinkSource = netns.open_source(tracker, scope, stats)
                else:
                    self._source = Monitor(tracker, scope, stats, netns, self._receive_buffer)
                for sock in self._source.sockets:
                    undo.callback(sock.close)
                self._waker = Waker(self._source, self._has_changes, self._background)
                undo.pop_all()
        except OSError as error:
            raise _as_kernel_error(error) from None

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # re-entrant, so that a signal handler may mark or close
        self._reading = False
        self._reader: threading.Thread | None = None

    def _start_reader(self) -> None:
        if self._background:
            self._waker.enter()
            self._reader = threading.Thread(target=self._read, name="l2-scanner", daemon=True)
            self._reader.start()

    def _follow_fork(self) -> None:
        """In a forked child, stop sharing the parent's sockets. The new ones start with a dump."""
        if self._waker.pid == os.getpid():
            return
        with self._fork_locks.setdefault(os.getpid(), threading.RLock()):
            inherited = self._waker
            if inherited.pid == os.getpid():  # another thread was first
                return
            self._require_open()
            self._new_lock()
            with self._lock:
                try:
                    if self.is_stale():
                        raise ScannerError("the scanner's namespace has lost its name")
                    self._open()
                except ScannerError:
                    # A daemon may have dropped the right to enter the namespace.
                    if not (inherited.owner_has_ended() and inherited.is_intact()):
                        raise
                    inherited.adopt()
                else:
                    self._stats.resyncs += 1
                    inherited.hand_over(self._waker)
                self._start_reader()

    def _before_sleep(self) -> Waker:
        """Keep the descriptors open and true, without the lock, until `_after_sleep`."""
        self._follow_fork()
        with self._lock:
            self._waker.enter(to_sleep=True)
            self._waker.update()
            return self._waker

    def _after_sleep(self, waker: Waker) -> None:
        with self._lock:
            waker.leave(to_sleep=True)

    def _sleep(self, deadline: Deadline) -> None:
        waker = self._before_sleep()
        try:
            self._require_open()  # only now: from here on a close leaves the descriptors open
            waker.sleep(deadline)
        finally:
            self._after_sleep(waker)

    @_up_to_date
    def _scan_changes(self, all_as_added: bool) -> Changes:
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

    def _changes_unless_closed(self, all_as_added: bool) -> Changes | None:
        try:
            return self._scan_changes(all_as_added)
        except ClosedError:
            return None

    def _next_changes(self) -> Changes | None:
        try:
            while True:
                self._sleep(_FOR_EVER)
                if changes := self.scan_changes():
                    return changes
        except ClosedError:
            return None

    def _has_changes(self) -> bool:
        return self._tracker.has_changes() or not self._tracker.current.isdisjoint(self._marks)

    def _normalize(self, device: str) -> str:
        return device.lower() if self._by_mac else device

    def _require_open(self) -> None:
        if self._waker.closed:
            raise ClosedError("the scanner is closed")

    def _read(self) -> None:
        """The background thread."""
        waker, messages = self._waker, self._source.sockets[0].fileno()
        while not waker.closed:
            wait_readable([messages], None)
            try:
                self._has_changes_now()
            except Exception:
                if not waker.closed:
                    LOG.exception("Cannot read link changes; trying again")
                    time.sleep(0.5)
        with self._lock:
            waker.leave()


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

    @_up_to_date
    def links_now(self, devices: Iterable[str] | None = None) -> dict[str, Link]:
        """Return the links of `devices` or of all, taking nothing from the next scan."""
        links = self._tracker.links
        return links.copy() if devices is None else {d: links[d] for d in devices if d in links}

    def can_see(self, name: str) -> bool:
        return self._scope.takes_name(name.encode())


class _AsyncChanges:
    """Not a generator, since one cancelled step would end that for good."""

    def __init__(self, scanner: DeviceScanner) -> None:
        self._scanner = scanner
        self._started = False

    def __aiter__(self) -> _AsyncChanges:
        return self

    async def __anext__(self) -> Changes:
        # Nothing is awaited between a scan and its return, so a cancellation cannot lose it.
        try:
            if not self._started:
                self._started = True
                return self._scanner._scan_changes(all_as_added=True)
            while True:
                await self._sleep()
                if changes := self._scanner.scan_changes():
                    return changes
        except ClosedError:
            raise StopAsyncIteration from None

    async def _sleep(self) -> None:
        import asyncio  # here, as it is slow to load and its caller has loaded it

        loop = asyncio.get_running_loop()
        ready = loop.create_future()

        def on_readable() -> None:
            if not ready.done():
                ready.set_result(None)

        waker = self._scanner._before_sleep()
        try:
            fd = self._scanner.fileno()
            loop.add_reader(fd, on_readable)
            try:
                await ready
            finally:
                loop.remove_reader(fd)
        finally:
            self._scanner._after_sleep(waker)


def _as_kernel_error(error: OSError) -> ScannerError:
    if isinstance(error, ScannerError):
        return error
    hint = "; each takes up to four, so raise `ulimit -n`" if error.errno == errno.EMFILE else ""
    return KernelError(error.errno, f"cannot open a scanner: {describe(error)}{hint}")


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

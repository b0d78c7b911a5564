"""The one loop: wait, settle, scan, reconcile, commit, notify."""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Callable

from scanner.agent.bindings import Bindings
from scanner.agent.reconciler import Reconciler
from scanner.core.diff import DeviceInfo
from scanner.core.scans import Changes
from scanner.core.text import listing
from scanner.devices import LoopScanner
from scanner.wakeup import WakeupFd, wait_readable

LOG = logging.getLogger(__name__)

_QUIET, _LONGEST_SETTLE = 0.001, 0.02
# Work is cut into slices, so that a burst's first ports do not wait for its
# last, and retries get the smaller one, so that they never crowd out changes.
_QUEUE_SLICE, _RETRY_SLICE = 0.01, 0.001
_STUCK_AFTER = 5.0
_PATROL_SECONDS = 2.0


class Loop:
    """Runs on one thread; other threads only `wake`, `stop` and `flush`."""

    def __init__(
        self,
        devices: LoopScanner,
        bindings: Bindings,
        reconciler: Reconciler,
        commit: Callable[[], float | None],
        on_scan: Callable[[DeviceInfo], object] | None,
        patrol: Callable[[], None] | None,
    ) -> None:
        """`commit` returns the time at which it wants to be called again, if any.

        `patrol` is called every two seconds, to look for damage of which no message tells.
        """
        self.retry_requested = False
        self._devices = devices
        self._bindings = bindings
        self._reconciler = reconciler
        self._commit = commit
        self._on_scan = on_scan
        self._patrol = patrol
        self._patrol_at = time.monotonic() + _PATROL_SECONDS
        self._last_scan: dict[str, object] | None = None
        self._wakeup = WakeupFd()
        self._busy_since: float | None = None
        self._stopping = False
        self._ended = False
        self._new_flushes: collections.deque[threading.Event] = collections.deque()
        # Callers of `flush` that a pass has seen, each with the ticket that it waits for.
        self._flushes: collections.deque[tuple[int, threading.Event]] = collections.deque()

    def run(self) -> None:
        try:
            fds = [self._devices.fileno(), self._wakeup.fileno()]
            while not self._stopping:
                self._busy_since = time.monotonic()
                wake_at = self._pass()
                self._busy_since = None
                if self._reconciler.first_ticket() is None and not self._stopping:
                    wait_readable(fds, None if wake_at is None else wake_at - time.monotonic())
                    self._devices.settle(_QUIET, _LONGEST_SETTLE)
        finally:
            self._ended = True
            for done in [*self._new_flushes.copy(), *(done for _, done in self._flushes)]:
                done.set()

    def wake(self) -> None:
        self._wakeup.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def flush(self, timeout: float | None) -> bool:
        """Wait until all that happened before this call has been acted on."""
        done = threading.Event()
        self._new_flushes.append(done)
        self.wake()
        return not self._ended and done.wait(timeout) and not self._ended

    def stuck(self) -> str | None:
        """Return an error if one pass has gone on for far too long."""
        since = self._busy_since
        if since is None or self._ended or (seconds := time.monotonic() - since) < _STUCK_AFTER:
            return None
        return f"the loop has been stuck for {seconds:.0f} s, in the wiring or in writing its log"

    def close(self) -> None:
        self._wakeup.close()

    def _pass(self) -> float | None:
        reconciler = self._reconciler
        self._wakeup.clear()
        flushes = [self._new_flushes.popleft() for _ in range(len(self._new_flushes))]
        try:
            if self.retry_requested:
                self.retry_requested = False
                reconciler.retry_now()
            # Bindings first: whoever binds a port may have just made its device.
            reconciler.enqueue(self._bindings.take_touched())
            self._scan()
        finally:
            self._flushes.extend((reconciler.tickets, done) for done in flushes)
        reconciler.work_queue(_QUEUE_SLICE)
        commit_at = self._commit()
        due = reconciler.next_timer()
        if due is not None and due <= time.monotonic():
            self._scan()  # timers must see what the queue's work just did
            reconciler.work_timers(_RETRY_SLICE)
            commit_at = self._commit()
        first = reconciler.first_ticket()
        while self._flushes and (first is None or self._flushes[0][0] < first):
            self._flushes.popleft()[1].set()
        times = commit_at, reconciler.next_timer(), self._patrol_if_due()
        return min((t for t in times if t is not None), default=None)

    def _patrol_if_due(self) -> float | None:
        """Return the time of the next one."""
        if self._patrol is None:
            return None
        if time.monotonic() >= self._patrol_at:
            self._patrol()
            self._patrol_at = time.monotonic() + _PATROL_SECONDS
        return self._patrol_at

    def _scan(self) -> None:
        if self._reconciler.scanned and not self._devices.wait(0):
            return
        if self._on_scan is None:
            changes = self._devices.scan_changes()
        else:  # a whole scan, as the caller would get from a scanner of its own
            info = self._devices.scan_devices(self._last_scan)
            self._last_scan = {key: value.copy() for key, value in info.items()}  # it may edit
            kinds = info["added"], info["updated"], info["removed"], info.replugged, info.changed
            # The reconciler has no use for the links that went.
            changes = Changes(*kinds, info.links, info["timestamps"], removed_links={})
        self._reconciler.take(changes)
        if LOG.isEnabledFor(logging.DEBUG):
            sets = changes.added, changes.updated, changes.removed, changes.changed
            LOG.debug(
                "Scan: added [%s] updated [%s] removed [%s] changed [%s]", *map(listing, sets)
            )
        if self._on_scan is not None:
            try:
                self._on_scan(info)
            except Exception:
                LOG.exception("on_scan raised")

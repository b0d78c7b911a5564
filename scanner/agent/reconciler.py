"""Takes devices in turn: gather the facts, decide, wire, record."""

from __future__ import annotations

import collections
import heapq
import logging
import time
from collections.abc import Iterable

from scanner.agent import decide
from scanner.agent.bindings import Bindings
from scanner.agent.decide import Action, Facts, Plan, State
from scanner.agent.port import BRIDGE_PREFIX, Port
from scanner.agent.store import Store
from scanner.agent.tally import Tally
from scanner.agent.wiring import Fit, Wiring
from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.retry import Clock, RetryLedger, RetryPolicy
from scanner.core.scans import Changes
from scanner.core.text import describe, printable
from scanner.devices import LoopScanner

LOG = logging.getLogger(__name__)

_Queue = collections.OrderedDict[str, tuple[int, float]]  # device -> ticket and time, oldest first


class Reconciler:
    """Has no thread and never sleeps; the loop gives it scans and time."""

    def __init__(
        self,
        devices: LoopScanner,
        bindings: Bindings,
        wiring: Wiring,
        store: Store,
        clock: Clock = time.monotonic,
    ) -> None:
        self.attach_grace = 0.0
        self.ledger: RetryLedger[str] = RetryLedger(RetryPolicy(), clock)
        self.tickets = 0  # handed out so far
        self.tally = Tally()
        # Links have their own queue, so that a VM that boots does not wait
        # behind a large ports file.
        self._link_news: _Queue = collections.OrderedDict()
        self._port_news: _Queue = collections.OrderedDict()
        self.scanned = False
        self._seen: dict[str, tuple[Link, int]] = {}  # with their stamps, as of the last scan
        self._devices = devices
        self._bindings = bindings
        self._wiring = wiring
        self._store = store
        self._clock = clock
        self._first_start: set[str] = set()
        self._outlived_loss: set[str] = set()
        self._changed: set[str] = set()
        self._timers: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # may hold timers that were replaced
        self._add(self._link_news, store.states)

    def take(self, news: Changes) -> None:
        """Take the next scan."""
        if not self.scanned and self._store.is_new:
            self._first_start = set(news.added)
        self.scanned = True
        there = news.added | news.updated | news.changed
        self._seen.update((d, (news.links[d], news.timestamps[d])) for d in there)
        for device in news.removed:
            del self._seen[device]
        self._outlived_loss |= news.updated - news.replugged
        self._changed |= news.changed
        self._add(self._link_news, there | news.removed)

    def enqueue(self, devices: Iterable[str]) -> None:
        self._add(self._port_news, devices)

    def first_ticket(self) -> int | None:
        """Return the oldest ticket that is still queued; None if all have been served."""
        queues = self._link_news, self._port_news
        return min((next(iter(queue.values()))[0] for queue in queues if queue), default=None)

    def retry_now(self) -> None:
        self.ledger.expedite()
        for device in self.ledger.failures:
            self._set_timer(device, self._clock())

    def next_timer(self) -> float | None:
        while self._heap and self._timers.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def work_queue(self, seconds: float) -> None:
        """Take devices with news for about `seconds`, and at least one of each queue."""
        end = self._clock() + seconds
        for queue in (self._link_news, self._port_news):
            while queue:
                device, (_, seen) = queue.popitem(last=False)
                self._link_news.pop(device, None)
                self._port_news.pop(device, None)
                self._step(device, seen)
                if self._clock() >= end:
                    break

    def work_timers(self, seconds: float) -> None:
        """Take devices whose time has come. The last scan must be fresh."""
        start = self._clock()
        while (due := self.next_timer()) is not None and due <= start:
            device = heapq.heappop(self._heap)[1]
            del self._timers[device]
            self._step(device, start)
            if self._clock() >= start + seconds:
                return

    def _add(self, queue: _Queue, devices: Iterable[str]) -> None:
        self.tickets += 1
        entry = self.tickets, self._clock()
        for device in sorted(devices):
            queue.setdefault(device, entry)

    def _step(self, device: str, seen: float) -> None:
        now = self._facts(device)
        if self._bindings.managed and device.startswith(BRIDGE_PREFIX):
            self._bridge_changed(device, now)
            return
        was = self._store.states.get(device, State())
        if decide.is_new_problem(was, now):
            self.ledger.forget(device)
        plan = decide.decide(was, now, self.attach_grace)
        if plan.action is Action.NONE:
            if plan.look_again_at is None:
                self.ledger.forget(device)
        elif not self.ledger.wait_for(device) or self._leaks(device, now):
            error = self._attempt(plan, now.link)
            if self._devices.get_devices_modified_timestamps([device])[device] != now.stamp:
                # It went or was rebuilt meanwhile, which the next scan will tell.
                wired = now.port if plan.action is Action.WIRE else was.wired
                plan = Plan(was._replace(wired=wired), [], look_again_at=self._clock())
            else:
                plan = self._conclude(device, plan, error)
        self._changed.discard(device)
        self._store.stage(device, plan.state, plan.notes)
        self.tally.count(device, plan.state, plan.notes, seen, self._clock())
        failure = self.ledger.failures.get(device)
        times = [
            plan.look_again_at,
            failure and plan.action is not Action.NONE and failure.retry_at,
        ]
        self._set_timer(device, min((t for t in times if isinstance(t, float)), default=None))
        if plan.action is Action.UNWIRE and plan.state.wired is None:
            self._step(device, seen)  # there may be a next port to wire

    def _facts(self, device: str) -> Facts:
        bound, port = self._bindings.of(device)
        link, stamp = self._seen.get(device, (None, None))
        facts = Facts(
            bound,
            port,
            link,
            stamp,
            self._inspect(port, link) if port and link else Fit.WIRED,
            device in self._first_start,
            device in self._outlived_loss,
            self._clock(),
        )
        self._first_start.discard(device)
        self._outlived_loss.discard(device)
        return facts

    def _inspect(self, port: Port, link: Link) -> Fit:
        try:
            return self._wiring.inspect(port, link)
        except Exception:
            LOG.debug("Cannot inspect %s, so it is wired again", port.device, exc_info=True)
            return Fit.ADJUST

    def _bridge_changed(self, bridge: str, now: Facts) -> None:
        # Its ports get no message of their own when it is renamed or set down.
        self._changed.discard(bridge)
        if now.link is None or not now.link.up or now.link.kind != "bridge":
            self.enqueue(self._bindings.on_bridge(bridge))

    def _leaks(self, device: str, now: Facts) -> bool:
        """Tell whether somebody just set up an admin-down port, which no backoff may delay."""
        return bool(
            device in self._changed
            and now.link
            and now.link.up
            and now.port
            and not now.port.admin_state_up
        )

    def _attempt(self, plan: Plan, link: Link | None) -> Exception | None:
        port = plan.state.wired if plan.action is Action.UNWIRE else plan.state.port
        assert port is not None
        try:
            if plan.action is Action.WIRE:
                assert link is not None
                # A new MAC is no news to a scan, so the one seen may be old.
                now = self._devices.links_now([port.device]).get(port.device, link)
                self._wiring.wire(port, link._replace(mac=now.mac))
            elif plan.action is Action.UNWIRE:
                self._wiring.unwire(port)
            else:
                self._wiring.prepare(port)
        except Exception as error:
            return error
        return None

    def _conclude(self, device: str, plan: Plan, error: Exception | None) -> Plan:
        if error is None:
            self.ledger.forget(device)
            return decide.succeeded(plan)
        self.tally.failed_attempts += 1
        parked = self.ledger.fail(device, describe(error))
        failure = self.ledger.failures[device]
        LOG.log(
            logging.ERROR if parked else logging.WARNING,
            "%s: %s",
            printable(device),
            self.ledger.explain(device),
            # Once, and only for what may be a bug in somebody's wiring.
            exc_info=error if parked and not isinstance(error, (ScannerError, OSError)) else None,
        )
        return decide.failed(plan, failure.error, failure.parked)

    def _set_timer(self, device: str, when: float | None) -> None:
        if when is None:
            self._timers.pop(device, None)
        elif self._timers.get(device) != when:
            self._timers[device] = when
            heapq.heappush(self._heap, (when, device))

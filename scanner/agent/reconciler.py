"""Takes devices in turn: gather the facts, decide, wire, record."""

from __future__ import annotations

import collections
import heapq
import logging
import time
from collections.abc import Iterable

from scanner.agent import decide
from scanner.agent.bindings import Bindings
from scanner.agent.counters import Counters
from scanner.agent.decide import Action, Facts, Plan, State
from scanner.agent.journal.store import Store
from scanner.agent.port import Port
from scanner.agent.wiring import Fit, Wiring
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.link import Link
from scanner.core.ports import BRIDGE_PREFIX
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
        # Each addition to the queues gets the next ticket. Once `first_ticket` is past
        # the one that a caller noted, all that was queued by then has been served.
        self.tickets = 0
        self.steps = 0  # how many times a device has had its turn
        self.counters = Counters()
        # Links have their own queue, so that a VM that boots does not wait
        # behind a large ports file.
        self._link_queue: _Queue = collections.OrderedDict()
        self._port_queue: _Queue = collections.OrderedDict()
        self.scanned = False
        self._seen: dict[str, tuple[Link, int]] = {}  # with their stamps, as of the last scan
        self._devices = devices
        self._bindings = bindings
        self._wiring = wiring
        self._store = store
        self._clock = clock
        self._first_start: set[str] = set()
        self._events_were_lost: set[str] = set()
        self._changed: set[str] = set()
        self._timers: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # may hold timers that were replaced
        self._add(self._link_queue, store.states)

    def take(self, changes: Changes) -> None:
        """Take the next scan."""
        if not self.scanned and self._store.is_new:
            self._first_start = set(changes.added)
        self.scanned = True
        there = changes.added | changes.updated | changes.changed
        self._seen.update((d, (changes.links[d], changes.timestamps[d])) for d in there)
        for device in changes.removed:
            del self._seen[device]
        self._events_were_lost |= changes.updated - changes.replugged
        self._changed |= changes.changed
        self._add(self._link_queue, there | changes.removed)

    def enqueue(self, devices: Iterable[str]) -> None:
        self._add(self._port_queue, devices)

    def first_ticket(self) -> int | None:
        """Return the oldest ticket that is still queued; None if all have been served."""
        queues = self._link_queue, self._port_queue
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
        """Take devices from the queues for about `seconds`, and at least one of each queue."""
        end = self._clock() + seconds
        for queue in (self._link_queue, self._port_queue):
            while queue:
                device, (_, seen) = queue.popitem(last=False)
                self._link_queue.pop(device, None)
                self._port_queue.pop(device, None)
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
        self.steps += 1
        now = self._facts(device)
        if self._bindings.managed and device.startswith(BRIDGE_PREFIX):
            self._bridge_changed(device, now)
            return
        was = self._store.states.get(device, State())
        if decide.is_new_problem(was, now):
            self.ledger.forget(device)
        plan = decide.decide(was, now, self.attach_grace)
        if plan.action is Action.NONE and now.port and not self._devices.can_see(device):
            plan = plan._replace(action=Action.PREPARE)  # which fails, and so says why
        if plan.action is Action.NONE:
            if plan.look_again_at is None:
                self.ledger.forget(device)
        elif not self.ledger.wait_for(device) or self._was_set_up_against_its_port(device, now):
            error = self._attempt(plan, now.link)
            if self._devices.get_devices_modified_timestamps([device])[device] != now.stamp:
                # It went or was rebuilt meanwhile, which the next scan will tell.
                wired = now.port if plan.action is Action.WIRE else was.wired
                plan = Plan(was._replace(wired=wired), [], look_again_at=self._clock())
            else:
                plan = self._apply_outcome(device, plan, error)
        self._changed.discard(device)
        self._store.stage(device, plan.state, plan.events)
        self.counters.count(device, plan.state, plan.events, seen, self._clock())
        self._set_timer(device, self._next_look(device, plan))
        if plan.action is Action.UNWIRE and plan.state.wired is None:
            self._step(device, seen)  # there may be a next port to wire

    def _next_look(self, device: str, plan: Plan) -> float | None:
        times = [] if plan.look_again_at is None else [plan.look_again_at]
        if plan.action is not Action.NONE and device in self.ledger.failures:
            times.append(self.ledger.failures[device].retry_at)
        return min(times, default=None)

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
            device in self._events_were_lost,
            self._clock(),
        )
        self._first_start.discard(device)
        self._events_were_lost.discard(device)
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

    def _was_set_up_against_its_port(self, device: str, now: Facts) -> bool:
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
                # A new MAC is no change to a scan, so the one seen may be old.
                now = self._devices.links_now([port.device]).get(port.device, link)
                self._wiring.wire(port, link._replace(mac=now.mac))
            elif plan.action is Action.UNWIRE:
                self._wiring.unwire(port)
            elif self._devices.can_see(port.device):
                self._wiring.prepare(port)
            else:
                raise ConfigError(f"no prefix covers its device {port.device}; add one that does")
        except Exception as error:
            return error
        return None

    def _apply_outcome(self, device: str, plan: Plan, error: Exception | None) -> Plan:
        if error is None:
            self.ledger.forget(device)
            return decide.succeeded(plan)
        self.counters.failed_attempts += 1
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

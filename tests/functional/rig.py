"""The agent's reconciler on the real kernel, with no thread and on a fake clock."""

import pytest

from scanner.agent import BridgeWiring
from scanner.agent.bindings import Bindings
from scanner.agent.journal.store import Store
from scanner.agent.reconciler import Reconciler
from scanner.core.retry import RetryPolicy
from scanner.devices import LoopScanner

GRACE = 5


class Spy(BridgeWiring):
    """The real wiring, with a record of calls and a hook before each."""

    def __init__(self):
        super().__init__()
        self.wired, self.unwired = [], []
        self.before_wire = self.before_unwire = lambda port: None

    def wire(self, port, link):
        self.wired.append(port)
        self.before_wire(port)
        super().wire(port, link)

    def unwire(self, port):
        self.unwired.append(port)
        self.before_unwire(port)


class Rig:
    def __init__(self, host, clock, receive_buffer=None):
        self.host, self.clock, self.wiring = host, clock, Spy()
        self.devices = LoopScanner(("tap", "brq"), receive_buffer=receive_buffer)
        self.bindings, self.store = Bindings(True, {}), Store(None, "here")
        self.reconciler = Reconciler(self.devices, self.bindings, self.wiring, self.store, clock)
        self.reconciler.attach_grace = GRACE
        self.reconciler.ledger.policy = RetryPolicy(max_attempts=3, retry_delay=1, cooldown=60)
        self.bind = self.bindings.bind
        self.run()

    def run(self, seconds=0):
        """Let `seconds` pass, and return the events as "event reason"."""
        end, reconciler = self.clock.now + seconds, self.reconciler
        for _ in range(1000):
            reconciler.enqueue(self.bindings.take_touched())
            reconciler.take(self.devices.scan_changes())
            due = reconciler.next_timer()
            if reconciler.first_ticket() is not None:
                reconciler.work_queue(1)
            elif due is not None and due <= end:
                self.clock.now = max(self.clock.now, due)
                reconciler.work_timers(0)
            else:
                self.clock.now = end
                self.events = self.store.commit()
                return [f"{event.event} {event.reason}" for event in self.events]
        pytest.fail("the agent never settles")

    def plug(self, *ports):
        for port in ports:
            self.bind(port)
            self.run()
            self.host.add_tap(port.device)
            if port.is_compute:
                self.host.attach(port.device, port.bridge)
            assert self.run() == ["plugged added"]
        self.wiring.wired.clear()

    def is_wired(self, port):
        link, bridge = self.host.link(port.device), self.host.link(port.bridge)
        right_mtu = port.mtu in (None, link.mtu)
        return link.master == bridge.ifindex and link.up and bridge.up and right_mtu

    def close(self):
        for part in (self.devices, self.wiring, self.store):
            part.close()

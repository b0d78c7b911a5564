"""The same work of an operator with repair on and with it off. On must never be the worse."""

import contextlib
import os
import random

import pytest

from scanner.core.errors import KernelError
from tests.model.cloud import Cloud
from tests.model.netfilter import empty_tables
from tests.operators import HIDING, UPLINK, Operator

SEEDS = range(500 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 25)


class Play:
    def __init__(self, cloud, seed, repairs):
        self.cloud, self.kernel, self.server = cloud, cloud.kernel, cloud.server
        random.seed(seed)  # the agent's own
        self.operator = Operator(seed, "brqflat", "brqnet1", "vxlan-1", taps := [])
        self.kernel.add("brqflat", "bridge", up=True)
        for address in self.operator.addresses:
            self.kernel.add_address(UPLINK, address)
        self.ports = cloud.boot(2, "flat") + cloud.boot(3)
        taps += [port.device for port in self.ports]
        cloud.run(30)
        cloud.set_repair(repairs)
        self.server.events.clear()

    def states(self):
        """Yield what can be reached at first, and a second and a while after each script."""
        yield "the start", self.reach()
        for name, steps in self.operator.scripts(rounds=2):
            is_running = True
            for step, pause in steps:
                is_running = is_running and (self.do(*step.split()) or step.startswith("-"))
                self.cloud.run(pause)
            for seconds in (1.5, self.operator.random.choice([0, 25])):
                self.cloud.run(seconds)
                yield name, self.reach()

    def do(self, kind, verb=None, name=None, *words):
        kernel = self.kernel
        with contextlib.suppress(KernelError, KeyError):
            if kind == "reload":
                kernel.netfilter.reload(dict.fromkeys(kernel.netfilter.tables, empty_tables()))
            elif kind == "reconnect":
                self.cloud.lose_messages(lambda: None)
            elif verb == "replace":
                kernel.add_address(words[-1], name)
            elif verb == "flush":
                kernel.flush_addresses(words[-1])
            elif verb == "add":
                kernel.add(name, "bridge")
            elif verb == "delete":
                kernel.delete(name)
            elif words[0] in ("up", "down"):
                kernel.set(name, up=words[0] == "up")
            else:
                kernel.set(name, master=words[1] if words[1:] else None)
            return True
        return False

    def reach(self):
        """Return the host's addresses that answer on the wire, and what each guest can reach."""
        kernel = self.kernel
        up = {name for name, link in kernel.links.items() if link.up}
        on_the_wire = kernel.master_of(UPLINK) or UPLINK
        host = set(kernel.addresses_of(on_the_wire)) if {on_the_wire, UPLINK} <= up else set()
        guests = set()
        for tap in (port.device for port in self.ports):
            if tap in up and (bridge := kernel.master_of(tap)) in up:
                reached = {name for name in up if kernel.master_of(name) == bridge}
                reached |= {name for name in HIDING if not kernel.settings_of(bridge)[name]}
                guests |= {(tap, each) for each in reached | kernel.addresses_of(bridge)}
                guests |= set() if tap in str(kernel.rules()) else {(tap, "without rules")}
        return host, guests


@pytest.mark.parametrize("seed", SEEDS)
def test_repair_does_no_harm(calls, monkeypatch, seed):
    seen, events = {}, {}
    for repairs in (False, True):
        cloud = Cloud(calls, monkeypatch)
        seen[repairs] = list(Play(cloud, seed, repairs).states())
        events[repairs] = dict(cloud.server.events), cloud.server.calls["details"]
        calls.finish()
        cloud.close(cloud.loop)
        assert not cloud.kernel.unfiltered

    _, (_, at_first) = seen[True][0]
    for (work, (host, guests)), (_, (host_without, guests_without)) in zip(seen[True], seen[False]):
        assert host >= host_without, work
        assert guests <= at_first | guests_without, work
    assert events[True] == events[False] and seen[True] != seen[False]

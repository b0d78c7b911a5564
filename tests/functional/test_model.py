"""Random histories on the real kernel, against a plain model of scans and events."""

import dataclasses
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from scanner import DeviceScanner
from tests.functional.host import Host, Neighbour
from tests.functional.rig import Rig
from tests.helpers import BRIDGE, Clock, make_port, vm_port

PORTS = {port.device: port for port in (make_port(1, mtu=1400), make_port(2), vm_port(3))}
NAMES = st.sampled_from(sorted(PORTS))
BUFFER = 128 * 1024


@dataclasses.dataclass
class Seen:
    """What the model knew of one name at the last scan."""

    life: int = 0  # 0: no device
    ifindex: int = 0
    bound: bool = False
    plugged: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.host = Host()
        self.neighbour = Neighbour("model")
        self.host.add("noise", "bridge")
        self.rig = Rig(self.host, Clock(), BUFFER)
        self.devices = DeviceScanner(receive_buffer=BUFFER)
        self.info = self.devices.scan_devices()
        self.lives, self.births = {}, itertools.count(1)
        self.bound = {}  # name -> admin_state_up
        self.seen = {name: Seen() for name in PORTS}

    def teardown(self):
        try:
            self.scan()
        finally:
            for part in (self.rig, self.devices, self.neighbour, self.host):
                part.close()

    @initialize(absent=st.sets(NAMES, max_size=2), unbound=st.sets(NAMES, max_size=2))
    def start_with_plugged_ports(self, absent, unbound):
        """From an empty host, a short history seldom gets as far as a rebuild."""
        for name in sorted(PORTS.keys() - absent):
            self.create_or_rebuild(name, same_ifindex=False)
        for name in sorted(PORTS.keys() - unbound):
            self.bind(name, up=True)
        self.scan()

    @rule(name=NAMES, same_ifindex=st.booleans())
    def create_or_rebuild(self, name, same_ifindex):
        if name in self.lives:
            self.host.rebuild(name, same_ifindex)
        else:
            self.host.add_tap(name)
        self.lives[name] = next(self.births)

    @rule(name=NAMES)
    def delete(self, name):
        if self.lives.pop(name, None):
            self.host.delete(name)

    @rule(name=NAMES, to=NAMES)
    def rename(self, name, to):
        if name in self.lives and (to == name or to not in self.lives):
            self.host.set(name, up=False)
            self.host.set(name, ifname="away")
            self.host.set("away", ifname=to)
            del self.lives[name]
            self.lives[to] = next(self.births)

    @rule(name=NAMES, back=st.booleans())
    def move(self, name, back):
        if self.lives.pop(name, None):
            self.host.move(name, self.neighbour.name)
            if back:
                self.neighbour.send_home(name)
                self.lives[name] = next(self.births)
            else:
                self.neighbour.host.delete(name)

    @rule(
        name=NAMES, harm=st.sampled_from([{"master": 0}, {"up": False}, {"up": True}, {"mtu": 999}])
    )
    def meddle(self, name, harm):
        if name in self.lives:
            self.host.set(name, **harm)

    @rule()
    def delete_the_bridge(self):
        if self.host.writer.find(BRIDGE):
            self.host.delete(BRIDGE)

    @rule(name=NAMES, up=st.sampled_from([True, True, False]))
    def bind(self, name, up):
        self.bound[name] = up
        self.rig.bind(dataclasses.replace(PORTS[name], admin_state_up=up))

    @rule(name=NAMES)
    def unbind(self, name):
        self.bound.pop(name, None)
        self.rig.bindings.unbind(PORTS[name].id)

    @rule()
    def overflow(self):
        self.host.flood("noise")

    @rule()
    def scan(self):
        kernel, bridge = self.host.kernel(), self.host.writer.find(BRIDGE)
        links = {name: self.host.link(name) for name in kernel}
        self.check_the_scan(kernel)

        overflows = self.rig.devices.stats.overflows
        self.rig.run(10)
        lost = self.rig.devices.stats.overflows > overflows
        for name, was in self.seen.items():
            link = links.get(name)
            cut = not (link and bridge and link.up and link.master == bridge.ifindex)
            events = [f"{e.event} {e.reason}" for e in self.rig.events if e.device == name]
            assert events in self.allowed(name, was, link, cut, lost), (name, was, events)
            plugged = bool(link and self.bound.get(name))
            if plugged:
                assert self.rig.is_wired(PORTS[name])
            elif link and name in self.bound:
                assert not self.host.link(name).up or not self.host.link(name).master
            elif link:
                assert self.host.link(name) == link
            life = self.lives.get(name, 0)
            self.seen[name] = Seen(life, kernel.get(name, 0), name in self.bound, plugged)

    def check_the_scan(self, kernel):
        overflows, stamps = self.devices.stats.overflows, self.info["timestamps"]
        info = self.info = self.devices.scan_devices(self.info)
        before = {name for name, was in self.seen.items() if was.life}
        stayed = before & set(kernel)
        reborn = {name for name in stayed if self.seen[name].life != self.lives[name]}

        assert {name: link.ifindex for name, link in info.links.items()} == kernel
        assert (info["added"], info["removed"]) == (set(kernel) - before, before - set(kernel))
        assert {n for n in stayed if info["timestamps"][n] != stamps[n]} == info.replugged
        if self.devices.stats.overflows == overflows:
            assert info["updated"] == info.replugged == reborn
        else:
            renumbered = {name for name in stayed if self.seen[name].ifindex != kernel[name]}
            assert info["updated"] == stayed and renumbered <= info.replugged <= reborn

    def allowed(self, name, was, link, cut, lost):
        """Return the lists of events that the table of events allows."""
        plugged = bool(link and self.bound.get(name))

        def story(unplug, plug):
            return [f"unplugged {unplug}"] * was.plugged + [f"plugged {plug}"] * plugged

        if link is None:
            return [story("removed", None)]
        if not was.life:
            return [story(None, "added")]
        if was.bound != (name in self.bound):
            same_life = story("unbound", "bound")
        elif was.plugged != plugged:
            same_life = story("admin", "admin")
        elif cut:
            same_life = story("drift", "drift")
        else:
            same_life = ["plugged resync"] * (lost and plugged)
        if was.life == self.lives[name]:
            return [same_life]
        hidden = lost and was.ifindex == link.ifindex
        return [story("replugged", "replugged"), *([same_life] if hidden else [])]


def test_scans_and_events_follow_the_model():
    histories = settings().max_examples // 5
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=histories, stateful_step_count=40)
    )

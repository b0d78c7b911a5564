"""Follows the host's links, and remembers what `compare` must know of their past.

[host first] An address or a route counts for as long as the agent runs, even once it is gone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Optional

from scanner.core.link import Link
from scanner.core.ports import DEVICE_PREFIX
from scanner.core.retry import Clock
from scanner.core.timings import LONGEST_DELETE
from scanner.devices import LoopScanner
from scanner.netlink.monitor import InMemory
from scanner.netlink.namespace import Netns
from scanner.neutron.firewall.names import IPTABLES
from scanner.neutron.host.kernel import Kernel
from scanner.neutron.host.state import HIDING, Bridge, Network, Observed, Use

_MOST_GONE_NAMES = 1000

_Switches = Mapping[str, Optional[int]]  # the host's own, by program


@dataclasses.dataclass
class _BridgeRecord:
    """One bridge, until it is deleted. `state` is what a new one of its name is measured by."""

    state: Bridge
    is_deleted: bool = False


class LinkHistory:
    def __init__(self, kernel: Kernel, netns: Netns | InMemory, clock: Clock) -> None:
        self.scanner = LoopScanner(None, "name", netns, also_report=["carrier"])
        self.put_back: set[str] = set()
        self.changes = 0  # how often links have changed
        # The caller clears these three.
        self.has_changed = self.has_a_tunnel_changed = False
        self.broken: set[str] = set()  # the links that went, are down, or have left a bridge
        self._kernel = kernel
        self._clock = clock
        self._links: Mapping[str, Link] = {}
        self._names: dict[int, str] = {}
        self._addresses: dict[str, set[str]] | None = None  # until one changes
        self._uses: dict[str, Use] = {}
        self._last_masters: dict[str, str] = {}
        self._records: dict[str, _BridgeRecord] = {}
        self._seen_on: dict[
            str, _BridgeRecord
        ] = {}  # each link's bridge, until a person takes it off
        self._off_since: dict[str, float] = {}
        self._programs_ever: set[str] = set()

    def filenos(self) -> list[int]:
        return [self.scanner.fileno(), self._kernel.routing.fileno()]

    def read(self) -> None:
        """Take in what the kernel has said."""
        uses, names = self._kernel.routing.read(), self._names
        # A link that stays off a bridge which still stands was taken off on purpose. If the loop
        # was too busy to tell, it counts as that too: to attach an isolated VM would be worse.
        for name, since in list(self._off_since.items()):
            if self._clock() >= since + LONGEST_DELETE and not self._seen_on[name].is_deleted:
                del self._off_since[name], self._seen_on[name]
        if changes := self.scanner.scan_changes():
            self._links = self.scanner.links_now()
            self._names = {link.ifindex: name for name, link in self._links.items()}
            for name in changes.removed | changes.replugged:
                self._forget(name)
                self.broken.add(name)
            for link in changes.links.values():
                self._note(link)
            self.has_changed = True
            self.changes += 1
        for use in uses:
            if name := self._names.get(use.ifindex) or names.get(use.ifindex) or "":
                level = Use.LEARNT if use.is_learnt else Use.CONFIGURED
                if use.address or level > self._uses.get(name, Use.NONE):
                    self._uses[name] = max(level, self._uses.get(name, Use.NONE))
                    self._addresses, self.has_changed = None, True
                if record := self._records.get(name):
                    record.state = record.state._replace(use=self._uses[name])

    def due_times(self) -> list[float]:
        undecided = (
            at for name, at in self._off_since.items() if not self._seen_on[name].is_deleted
        )
        return [since + LONGEST_DELETE for since in undecided]

    def observe(self, networks: Collection[Network]) -> Observed:
        self.read()
        links, ports = dict(self._links), collections.defaultdict(set)
        for link in self._links.values():
            if link.master and not link.name.startswith(DEVICE_PREFIX):
                ports[self._names.get(link.master)].add(link.name)
        bridges, tunnels, switches = {}, {}, self._switches()
        self._programs_ever.update(program for program in switches if switches[program])
        for network in networks:
            bridge, uplink = links.get(network.bridge or ""), links.get(network.uplink or "")
            if bridge and bridge.kind == "bridge":
                bridges[bridge.name] = self._read_bridge(bridge.name, ports[bridge.name], switches)
            if uplink and uplink.kind == "vxlan":
                tunnels[uplink.name] = self._kernel.queries.tunnel(uplink.ifindex)
        if self._addresses is None:
            addresses = collections.defaultdict(set)
            for use in self._kernel.routing.addresses():
                addresses[self._names.get(use.ifindex, "")].add(use.address or "")
            self._addresses = dict(addresses)
        return Observed(
            links=links,
            names=self._names,
            bridges=bridges,
            tunnels=tunnels,
            addresses=self._addresses,
            uses=self._uses,
            lost={
                name: record.state for name, record in self._seen_on.items() if record.is_deleted
            },
            last_masters=self._last_masters,
            put_back=self.put_back,
            can_filter_bridges=switches[IPTABLES[0]] is not None,
            programs_ever=self._programs_ever,
        )

    def forget_all_but(self, names: Collection[str | None]) -> None:
        """Containers come and go under new names for ever."""
        for memory in (self._uses, self._last_masters):
            if len(memory) > len(self._links) + _MOST_GONE_NAMES:
                for name in memory.keys() - self._links.keys() - set(names):
                    del memory[name]

    def _forget(self, name: str) -> None:
        self._seen_on.pop(name, None)
        self._off_since.pop(name, None)
        self.put_back.discard(name)
        if record := self._records.pop(name, None):
            record.is_deleted = True

    def _note(self, link: Link) -> None:
        name, master = link.name, self._names.get(link.master or 0)
        self.has_a_tunnel_changed |= link.kind == "vxlan"
        if master:
            is_tap = name.startswith(DEVICE_PREFIX)
            if master not in self._records or not is_tap:
                self._read_bridge(master, set() if is_tap else {name}, self._switches())
            if not is_tap:
                self._last_masters[name] = master
            self._seen_on[name] = self._records[master]
            self._off_since.pop(name, None)
        elif name in self._seen_on:
            self._off_since.setdefault(name, self._clock())
        if not link.up or name in self._off_since:
            self.broken.add(name)

    def _read_bridge(self, name: str, other_ports: set[str], switches: _Switches) -> Bridge:
        number, hidden, exposed = self._kernel.number, set[str](), set[str]()
        for setting, (family, _) in HIDING.items():
            if (value := number(f"/proc/sys/net/{family}/conf/{name}/{setting}")) is not None:
                (hidden if value else exposed).add(setting)
        own_switch = f"/sys/class/net/{name}/bridge/nf_call_"
        programs = {p for p, on in switches.items() if on or (on == 0 and number(own_switch + p))}
        self._programs_ever |= programs
        record = self._records.setdefault(name, _BridgeRecord(Bridge(name)))
        ever, use = {*record.state.programs_ever, *programs}, self._uses.get(name, Use.NONE)
        now = Bridge(name, hidden, exposed, programs, ever, other_ports, use)
        # It loses its ports and its settings just before it goes, and the next may have its name.
        record.state = now._replace(
            hidden=record.state.hidden | hidden, other_ports=record.state.other_ports | other_ports
        )
        return now

    def _switches(self) -> _Switches:
        path = "/proc/sys/net/bridge/bridge-nf-call-"
        return {program: self._kernel.number(path + program) for program in IPTABLES}

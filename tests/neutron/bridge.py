"""Guests on a real bridge behind Neutron's own filters, with no server and no agent."""

import contextlib
import json
import select
from pathlib import Path

from scanner.cli.trace.port import Port
from scanner.neutron.status import rules
from tests import packets
from tests.neutron.frames import guest

NETWORK, BRIDGE, UPLINK = "net", "brqnet", "uplink"
# The command without an agent to ask. Its argument is a `Port` as JSON.
TRACE = """
import json, sys
from scanner.cli.trace import command, port
port = port.Port(*json.loads(sys.argv[1]))
report = command.watch(port, 600, lambda: port, lambda line: print(line, flush=True))
print(*command.for_people(report), sep="\\n")
"""


class Station:
    def __init__(self, name, wire, number):
        self.name, self.wire = name, wire
        self.mac = f"fa:16:3e:00:00:{number:02x}"
        self.addresses = {4: f"10.0.0.{number}", 6: f"2001:db8::{number}"}
        self.address = self.addresses[4]

    def to(self, other, version=4):
        """Return the MACs and the addresses of a packet."""
        return (self.mac, other.mac), (self.addresses[version], other.addresses[version])

    def send(self, *frames):
        for frame in frames:
            self.wire.write(frame)

    def heard(self):
        """Return the frames that have come since the last call. They come within the write."""
        frames = []
        while select.select([self.wire], [], [], 0)[0]:
            frames.append(self.wire.read(65536))
        return frames


class Bridge(contextlib.ExitStack):
    """`vm` and `neighbour` are guests, and `far` is all that lies beyond the uplink."""

    def __init__(self, host, firewall):
        super().__init__()
        self.host, self.firewall, self._details = host, firewall, {}
        host.add(BRIDGE, "bridge")
        Path(f"/proc/sys/net/ipv6/conf/{BRIDGE}/disable_ipv6").write_text("1")
        host.set(BRIDGE, up=True)
        self.far = self.add(UPLINK, 9)
        self.vm, self.neighbour = self.add("tap01234567-89", 1), self.add("tapabcdef01-23", 2)
        for station in (self.far, self.vm, self.neighbour):  # so that the bridge knows each
            station.send(packets.arp(station.mac, station.address, station.address))

    def add(self, name, number):
        wire = self.enter_context(guest(self.host, name))
        Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")
        self.host.attach(name, BRIDGE)
        self.host.set(name, up=True)
        return Station(name, wire, number)

    def filter(self, station, groups, members=()):
        """`groups` are its rules by group, and `members` the addresses of the group "far"."""
        from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

        addresses = list(station.addresses.values())
        port = {"device": station.name, "mac_address": station.mac, "device_owner": "compute:x"}
        record = {**port, "fixed_ips": addresses, "network_id": NETWORK}
        details = {**port, "fixed_ips": [{"ip_address": address} for address in addresses]}
        by_family = {
            family: [(address, None) for address in members if (":" in address) == is_ipv6]
            for family, is_ipv6 in (("IPv4", False), ("IPv6", True))
        }
        with self.firewall.defer_apply():
            for group, its_rules in groups.items():
                self.firewall.update_security_group_rules(group, its_rules)
            self.firewall.update_security_group_members("far", by_family)
            self.firewall.prepare_port_filter({**record, "security_groups": list(groups)})
        if station.name not in self._details:
            arp_protect.setup_arp_spoofing_protection(station.name, details)
        self._details[station.name] = details

    def port(self, station=None):
        """Return it as the agent would describe it."""
        name = (station or self.vm).name
        guards = rules.of_port(name, self.firewall, self._details[name], True)
        row = {"port_id": name[3:], "tap": name, "why": None, "guards": guards}
        row["network"] = {"network_id": NETWORK}
        return Port.from_row(json.loads(json.dumps(row)))

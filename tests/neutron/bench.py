"""One bridge with Neutron's own firewall and real packets, and no server or agent."""

import contextlib
import ipaddress
import struct
import subprocess
from types import SimpleNamespace

from scanner.neutron.firewall.names import IPTABLES
from scanner.neutron.host.compare.tables import in_tables
from scanner.neutron.host.remedies import Remedies
from scanner.neutron.host.state import Guests
from scanner.neutron.host.tables import Tables
from scanner.neutron.host.wanted import Wanted
from tests.neutron.flows import checksum
from tests.neutron.frames import Wire, arp_request, guest

BRIDGE = "brqnet"
NUMBERS = {"icmp": 1, "tcp": 6, "udp": 17}


def run(script, text=None):
    done = subprocess.run(["sh", "-ec", script], input=text, text=True, capture_output=True)
    assert not done.returncode, f"{script}\n{text}\n{done.stderr}"
    return done.stdout


class Bench(contextlib.ExitStack):
    def __init__(self, host, firewall):
        super().__init__()
        self.host, self.firewall, self.ports = host, firewall, []
        host.add(BRIDGE, "bridge")
        run(f"sysctl -w net.ipv6.conf.default.disable_ipv6=1; ip link set {BRIDGE} up")

    def add(self, kind, rules=(), pairs=(), versions=(4, 6)):
        """`kind` is "filtered", "unfiltered" or "uplink". `pairs` are addresses."""
        number = len(self.ports) + 1
        name = f"up{number}" if kind == "uplink" else f"tap{number:02}000000-00"
        fixed = {4: f"10.0.0.{number}", 6: f"fd00::{number}"}
        port = SimpleNamespace(name=name, kind=kind, mac=f"fa:16:3e:00:00:{number:02}", pairs=pairs)
        port.fixed = [] if kind == "uplink" else [fixed[version] for version in versions]
        port.record = {
            "device": name,
            "network_id": "net",
            "device_owner": "compute:x",
            "mac_address": port.mac,
            "fixed_ips": port.fixed,
            "security_groups": [name],
            "port_security_enabled": kind == "filtered",
            "allowed_address_pairs": [{"ip_address": a, "mac_address": port.mac} for a in pairs],
        }
        self.host.boot(name, BRIDGE)
        port.file = self.enter_context(guest(self.host, name))
        port.rules = list(rules)
        self.ports.append(port)
        return port

    def filter(self, members=()):
        """Apply the ports' rules. `members` are those of the remote group "far"."""
        families = {
            f"IPv{v}": [(a, None) for a in members if (":" in a) == (v == 6)] for v in (4, 6)
        }
        with self.firewall.defer_apply():
            self.firewall.update_security_group_members("far", families)
            for port in (port for port in self.ports if port.kind != "uplink"):
                self.firewall.update_security_group_rules(port.name, port.rules)
                self.firewall.prepare_port_filter(port.record)
        for port in self.ports:
            run(f"bridge fdb replace {port.mac} dev {port.name} master static")

    def passes(self, sender, receiver, source, destination, protocol, ports=(0, 0)):
        """Send a connection's first packet, or an ARP request. NAT may change it on its way."""
        if protocol == "arp":
            frame = arp_request(sender.mac, source, destination)
        else:
            macs = bytes.fromhex((receiver.mac + sender.mac).replace(":", ""))
            frame = macs + _packet(source, destination, NUMBERS[protocol], ports)
        wire = Wire(sender.file, receiver.file)
        wire.heard()  # what an earlier broadcast has left
        heard = wire.heard(frame)
        return any(each[:14] == frame[:14] for each in heard)

    def differences(self, program, manager=None):
        """`manager` has set the anti-spoofing."""
        wanted = Wanted(manager, None, None, manager)
        if program in IPTABLES:
            tables = wanted.iptables(self.firewall, program)
        else:
            tables = wanted.ebtables(manager.protected)
        names = {k: [p.name for p in self.ports if p.kind == k] for k in ("unfiltered", "uplink")}
        taps = {port.name: BRIDGE for port in self.ports if port.kind == "filtered"}
        addresses = {port.name: port.fixed for port in self.ports}
        guests = Guests(taps, names["unfiltered"], names["uplink"], addresses, [BRIDGE])
        found = Tables(program, True, False, lambda: 0.0).read(tables, 0)
        return list(in_tables(program, tables, found, guests))


def mend(differences, manager=None):
    for action in (action for difference in differences for action in difference.remedy):
        Remedies(manager, None, None).do(action)


def _packet(source, destination, number, ports):
    addresses = b"".join(ipaddress.ip_address(end).packed for end in (source, destination))
    is_ipv6 = ":" in source
    if number == 6:
        payload, at = struct.pack("!HHIIBBH4x", *ports, 0, 0, 5 << 4, 0x02, 65535), 16
    elif number == 17:
        payload, at = struct.pack("!HHH2x", *ports, 8), 6
    else:
        number, kind = (58, 128) if is_ipv6 else (1, 8)
        payload, at = struct.pack("!B3xHH", kind, ports[0], 1), 2
    covered = b"" if number == 1 else addresses + struct.pack("!HH", number, len(payload))
    payload = payload[:at] + checksum(covered + payload) + payload[at + 2 :]
    if is_ipv6:
        head = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(payload), number, 64)
    else:
        head = struct.pack("!BxH4xBB", 0x45, 20 + len(payload), 64, number)
        head = b"\x08\x00" + head + checksum(head + addresses)
    return head + addresses + payload

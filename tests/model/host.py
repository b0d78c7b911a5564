"""A host in memory, under Neutron's own loop, manager, endpoint and iptables firewall."""

import collections
import re
from unittest import mock

from neutron.agent.linux import bridge_lib, ip_conntrack, ip_lib, iptables_manager, utils
from neutron.agent.securitygroups_rpc import SecurityGroupAgentRpc
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop
from neutron.plugins.ml2.drivers.linuxbridge.agent import linuxbridge_neutron_agent as agent
from oslo_config import cfg

from scanner.neutron import ScannerLoopMixin, ScannerManagerMixin
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.testing import FakeNamespace
from tests.model.agent import make_loop
from tests.model.server import HOST, LOCAL_IP


class Kernel:
    """What outlives an agent. It stands in for the programs that Neutron runs as root."""

    def __init__(self):
        self.namespace, self.links = FakeNamespace(), {}
        self.iptables = {"iptables": {}, "ip6tables": {}}  # table -> rules
        self.other_tables = {}  # which the agent does not manage
        self.ipsets, self.anti_spoofing = {}, {}
        self.forwarding = collections.defaultdict(set)  # by the VXLAN device's ifindex
        self.cuts = []  # (address, TCP or None for all, remote address or None)
        self.fails = collections.Counter()
        self.add("eth0", "veth", up=True)

    def add(self, name, kind="tun", **fields):
        self.namespace.add(name, kind)
        self.set(name, **fields)

    def set(self, name, **fields):
        link = self.links[name] = self.namespace.set(name, **fields)
        if link.master:  # the bridge's MTU may have followed
            (bridge,) = (n for n, other in self.links.items() if other.ifindex == link.master)
            self.links[bridge] = self.namespace.set(bridge)

    def delete(self, name):
        self.namespace.delete(name)
        del self.links[name]
        self.links = {name: self.namespace.set(name) for name in self.links}

    def attach(self, tap, bridge):
        assert tap in str(self.rules()), "without its filters"
        self.set(tap, master=bridge)

    def flush(self, what):
        if what in self.iptables:
            self.iptables[what] = {}
        else:
            getattr(self, what).clear()

    def plug(self, port):
        """As Nova and libvirt do."""
        bridge = f"brq{port.network}"
        if bridge not in self.links:
            self.add(bridge, "bridge", up=True)
        self.add(port.device, master=bridge, up=True)

    def rules(self, program="iptables"):
        return [rule for table in self.iptables[program].values() for rule in table]

    def state(self, networks=()):
        """Return all that must equal a fresh stock agent's."""
        names = {link.ifindex: name for name, link in self.links.items()}
        rules = {re.sub(r"zone \d+", "", r) for p in self.iptables for r in self.rules(p)}
        return {
            "jumps": {rule for rule in rules if rule.split()[1].isupper()},
            "rules": {rule for rule in rules if "tap" in rule or re.search(r"-[ios]0", rule)},
            "ipsets": {name: ips for name, ips in self.ipsets.items() if name in str(rules)},
            "anti-spoofing": self.anti_spoofing,
            "links": {
                name: (names.get(link.master), link.mtu, link.up, self.forwarding[link.ifindex])
                for name, link in self.links.items()
                if name.startswith("tap") or f"net{name[6:]}" in networks
            },
        }

    def may_fail(self, what):
        if self.fails[what]:
            self.fails[what] -= 1
            raise RuntimeError(f"{what} has a fault")

    def apply(self, manager):
        self.may_fail("iptables")
        for program, tables in (("iptables", manager.ipv4), ("ip6tables", manager.ipv6)):
            self.iptables[program] = {n: list({*map(str, t.rules)}) for n, t in tables.items()}

    def note_cut(self, ports, rule, remote_ips=None):
        if rule["direction"] == "ingress":
            addresses = [address for port in ports for address in port["fixed_ips"]]
            remotes = remote_ips or [None]
            self.cuts += [(a, rule.get("protocol"), r) for a in addresses for r in remotes]

    def execute(self, command, process_input=None, **_):
        program, *words = command
        if program == "ipset":
            return self._ipset(words, process_input)
        if program.endswith(("-save", "-restore")):
            tables = {**self.iptables[program.partition("-")[0]], **self.other_tables}
            return "".join("\n".join([f"*{t}", *tables[t], "COMMIT\n"]) for t in tables)
        if "-L" in words:
            return " ".join(f"-j neutronMAC-{d} -j neutronARP-{d}" for d in self.anti_spoofing)
        return "1"  # to sysctl, and as the version of ebtables

    def _ipset(self, words, text=None):
        verb, *names = (word for word in words if not word.startswith("-"))
        sets = self.ipsets
        if verb == "restore":
            for line in text.splitlines():
                self._ipset(line.split())
        elif verb == "create":
            sets.setdefault(names[0], set())
        elif verb in ("add", "del"):
            if verb == "add" and names[0] not in sets:
                raise RuntimeError("no such set")
            (set.add if verb == "add" else set.discard)(sets.get(names[0], set()), names[1])
        elif verb == "swap":
            sets[names[0]], sets[names[1]] = sets[names[1]], sets[names[0]]
        elif verb == "destroy":
            sets.pop(names[0], None)
        return "".join(f"Name: {name}\nNumber of entries: {len(sets[name])}\n" for name in sets)


class Manager(agent.LinuxBridgeManager):
    """Neutron's, but for the calls that reach the kernel."""

    def __init__(self, kernel):
        self.kernel, self.scanner_netns = kernel, kernel.namespace
        self.bridge_mappings, self.interface_mappings = {}, {}
        self.local_ip, self.local_int, self.vxlan_mode = LOCAL_IP, "eth0", "unicast"

    def get_all_devices(self):
        return {name for name in self.kernel.links if name.startswith("tap")}

    def get_devices_modified_timestamps(self, devices):
        return {device: self.kernel.links[device].ifindex for device in devices}

    def ensure_vxlan(self, vni, mtu):
        if (name := self.get_vxlan_device_name(vni)) not in self.kernel.links:
            self.kernel.add(name, "vxlan", mtu=mtu, up=True)
        return name

    def ensure_bridge(self, bridge, uplink, update_interface):
        if bridge not in self.kernel.links:
            self.kernel.add(bridge, "bridge")
        self.kernel.set(bridge, up=True)
        self.kernel.set(uplink, master=bridge)

    def add_tap_interface(self, network, kind, physical, vni, device, owner, mtu):
        self.kernel.may_fail("plug")
        self.ensure_physical_in_bridge(network, kind, physical, vni, mtu)
        self.kernel.set(device, mtu=mtu)
        return True

    def ensure_port_admin_state(self, device, up):
        self.kernel.set(device, up=up)

    def setup_arp_spoofing_protection(self, device, details):
        self.kernel.may_fail("ebtables")
        self.kernel.anti_spoofing[device] = details["mac_address"]
        if details["device_owner"].startswith("network:"):
            del self.kernel.anti_spoofing[device]

    def delete_arp_spoofing_protection(self, devices):
        for device in devices:
            self.kernel.anti_spoofing.pop(device, None)

    def delete_unreferenced_arp_protection(self, devices):
        self.delete_arp_spoofing_protection(set(self.kernel.anti_spoofing) - set(devices))

    def add_fdb_entries(self, address, ports, device):
        if link := self.kernel.links.get(device):
            self.kernel.forwarding[link.ifindex].update((mac, address) for mac, _ in ports)

    def remove_fdb_entries(self, address, ports, device):
        raise AssertionError("no remote port goes in these histories")


class OurManager(LinuxBridgeMixin, ScannerManagerMixin, Manager):
    pass


class Device:
    """Stands in for Neutron's `IPDevice` and `BridgeDevice`."""

    def __init__(self, kernel, name):
        self.link, self.disable_ipv6 = self, lambda: None
        self.set_up = lambda: kernel.set(name, up=True)
        self.set_mtu = lambda mtu: kernel.may_fail("mtu") or kernel.set(name, mtu=mtu)
        self.addif = lambda tap: kernel.attach(tap, name)


def start_agent(kernel, server, clock, monkeypatch, is_ours=True):
    """Return a started loop. From now on, Neutron's commands go to `kernel`."""
    cfg.CONF.set_override("host", HOST)
    cfg.CONF.set_override("firewall_driver", "iptables", "SECURITYGROUP")
    monkeypatch.setattr(utils, "execute", kernel.execute)
    monkeypatch.setattr(iptables_manager.IptablesManager, "_apply", lambda m: kernel.apply(m))
    monkeypatch.setattr("neutron.agent.linux.ipset_manager.lockutils", mock.MagicMock())
    monkeypatch.setattr(ip_lib, "IPDevice", lambda name: Device(kernel, name))
    monkeypatch.setattr(bridge_lib, "BridgeDevice", ip_lib.IPDevice)
    monkeypatch.setattr(ip_conntrack, "CONTRACK_MGRS", {})
    monkeypatch.setattr(ip_conntrack, "eventlet", mock.Mock())
    bases = (ScannerLoopMixin, CommonAgentLoop) if is_ours else (CommonAgentLoop,)
    loop = make_loop(bases, (OurManager if is_ours else Manager)(kernel), clock, most=4)
    loop.plugin_rpc = loop.sg_plugin_rpc = loop.state_rpc = server
    loop.sg_agent = SecurityGroupAgentRpc(None, server, defer_refresh_firewall=True)
    loop.sg_agent.firewall.ipconntrack._process = kernel.note_cut
    loop.rpc_callbacks = agent.LinuxBridgeRpcCallbacks(None, loop, loop.sg_agent)
    loop.ext_manager, loop._scanner_repairs = mock.Mock(names=list), True
    loop.connection = mock.Mock(servers=[mock.Mock()])
    loop.agent_state["configurations"] = loop.mgr.get_agent_configurations()
    loop.agent_state["configurations"]["l2_population"] = True
    return loop

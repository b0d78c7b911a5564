"""What outlives an agent. It stands in for the kernel, and for the programs that run as root."""

import collections
import json
import re

from scanner.netlink.queries import Entry, LinkSettings, Tunnel
from scanner.netlink.routing import Use
from scanner.neutron.firewall import review
from scanner.testing import FakeNamespace
from tests.model.connections import Connections
from tests.model.netfilter import Netfilter
from tests.model.server import FLOODING, LOCAL_IP

HIDDEN = {"disable_ipv6": 1, "arp_ignore": 1, "arp_announce": 2}  # as os-vif makes a bridge
ADVERTISED = "2001:db8::5a"  # the one address that counts as learnt from a router

NEVER_ENDS = object()  # in place of a program's output


class Kernel:
    def __init__(self):
        self.namespace, self.links, self.netfilter = FakeNamespace(), {}, Netfilter()
        # All by ifindex, so that they go with their link.
        self.settings = collections.defaultdict(collections.Counter)
        self.addresses_on = collections.defaultdict(set)  # a route counts as an address: "route"
        self.forwarding = collections.defaultdict(set)  # (MAC, its host's address)
        self.neighbours = collections.defaultdict(dict)
        self.tunnels = {}
        self.connections = Connections()
        self.more_settings = collections.defaultdict(dict)  # the fields of `LinkSettings`
        self.qdisc_kinds = collections.defaultdict(dict)
        self.altnames = {}  # each with its link's name
        self.unreachable = set()  # far hosts
        self.files = {"/sys/module/vxlan/parameters/udp_port": 8472}  # numbers, by path
        self.neighbour_limits = []
        self.outputs = {}  # what a command prints, or the error that it raises
        self.switches = {"iptables": 1, "ip6tables": 1}
        self.cuts = []  # (address, TCP or None for all, remote address or None)
        self.checked_flows = []  # the addresses whose connections were judged by their rules
        self.unfiltered = []  # taps that a repair has put on a bridge without their rules
        self.rewritten = 0  # entries that Neutron has deleted and added again
        self.fails = collections.Counter()
        self.routing = self.queries = self
        self._uses = []
        for name in ("eth0", "eth1", "bond0"):
            self.add(name, "veth", up=True, carrier=True)
        self.add_address("eth0", LOCAL_IP)

    def add(self, name, kind="tun", **fields):
        self.namespace.add(name, kind)
        self.set(name, **fields)

    def set(self, name, **fields):
        old, self.links[name] = self.links.get(name), self.namespace.set(name, **fields)
        for bridge in {self.master_of(name), old and self.name_of(old.master)} - {None}:
            self.links[bridge] = self.namespace.set(bridge)  # its MTU may have followed
        if fields.get("up") is False:
            self.neighbours[self.links[name].ifindex].clear()

    def delete(self, name):
        self.flush_addresses(name)
        self.namespace.delete(name)
        del self.links[name]
        self.links = {name: self.namespace.set(name) for name in self.links}

    def name_of(self, ifindex):
        return next((n for n, link in self.links.items() if link.ifindex == ifindex), None)

    def master_of(self, name):
        master = self.links[name].master
        return master and self.name_of(master)

    def settings_of(self, name):
        return self.settings[self.links[name].ifindex]

    def addresses_of(self, name):
        return self.addresses_on[self.links[name].ifindex]

    def add_address(self, name, address):
        """Like the kernel, it refuses an IPv6 address on a link that has IPv6 off."""
        if not (":" in address and self.settings_of(name)["disable_ipv6"]):
            self.addresses_of(name).add(address)
            self._uses += self._as_uses(self.links[name].ifindex, [address])

    def flush_addresses(self, name):
        ifindex = self.links[name].ifindex
        gone = self.addresses_on.pop(ifindex, set())
        self._uses += [use for use in self._as_uses(ifindex, gone) if use.address]
        return gone

    def attach(self, link, bridge):
        """As a repair does."""
        is_unknown = link.startswith("tap") and link not in str(self.rules())
        self.unfiltered += [link] * is_unknown
        self.set(link, master=bridge)
        return True

    def plug(self, port):
        """As Nova and libvirt do."""
        bridge = f"brq{port.network}"
        if bridge not in self.links:
            self.add(bridge, "bridge", up=True)
            self.settings_of(bridge).update(HIDDEN)
        self.add(port.device, master=bridge, up=True, carrier=True)

    def rules(self, program="iptables"):
        return self.netfilter.rules(program)

    def state(self, networks=()):
        """Return all that must equal a fresh stock agent's."""
        tables = self.netfilter.tables
        chains = {
            (program, table, chain): [re.sub(r"zone \d+", "", rule) for rule in rules]
            for program in tables
            for table in tables[program]
            for chain, rules in tables[program][table].items()
        }
        # The order of ports, and that of a port's groups, is each agent's own.
        rules = {(*place, rule) for place, rules in chains.items() for rule in rules}
        return {
            "jumps": {rule for rule in rules if rule[2].isupper() and "-j neutron" in rule[3]},
            "rules": {rule for rule in rules if re.search(r"tap|-[ios]0", str(rule))},
            "ipsets": {
                name: ips for name, ips in self.netfilter.sets.items() if name in str(rules)
            },
            "links": {
                name: (self.master_of(name), link.mtu, link.up, self.forwarding[link.ifindex])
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
        return self.netfilter.apply(manager)

    def note_cut(self, ports, rule, remote_ips=None):
        if rule["direction"] == "ingress":
            addresses = [address for port in ports for address in port["fixed_ips"]]
            remotes = remote_ips or [None]
            self.cuts += [(a, rule.get("protocol"), r) for a in addresses for r in remotes]

    def call(self, function, *arguments):
        """As a root process does."""
        self.may_fail("root")
        if function is review.find and arguments[1] is None:
            ports = (port for bridge in arguments[0].bridges for port in bridge.ports)
            self.checked_flows += [port.fixed_ips[0] for port in ports if port.is_reviewed]
        return json.loads(json.dumps(function(*json.loads(json.dumps(arguments)))))

    def execute(self, command, process_input=None, **_):
        if command[0] == "timeout":
            command = command[3:]
            if self.outputs.get(" ".join(command)) is NEVER_ENDS:
                raise RuntimeError("timeout: sending signal TERM")
        program, *words = map(str, command)
        assert self.outputs.get(" ".join([program, *words])) is not NEVER_ENDS
        if isinstance(output := self.outputs.get(" ".join([program, *words])), Exception):
            raise output
        if output is not None or program == "nft" or "-legacy" in program:
            return output or ""
        if program == "sysctl":
            for name, setting, value in re.findall(r"conf/(\S+)/(\w+)=(\d)", " ".join(words)):
                self.settings_of(name)[setting] = int(value)
                self.addresses_of(name).difference_update(
                    [a for a in self.addresses_of(name) if ":" in a and setting == "disable_ipv6"]
                )
        elif "-batch" in words:
            for line in process_input.splitlines():
                self._change_entry(*line.split())
        elif program == "conntrack":
            self.may_fail(program)
        elif program == "ip":
            self._ip_link(*(word for word in words[1:] if word != "dev"))
        else:
            if "--wait" in words or "-exist" in words:
                self.may_fail("ipset" if program == "ipset" else "iptables")
            return self.netfilter.execute(command, process_input)
        return "1"

    def set_entry(self, vxlan, mac, host):
        table = self.forwarding[self.links[vxlan].ifindex]
        table -= {entry for entry in table if entry[0] == mac != FLOODING[0]}
        table.add((mac, host))

    def _change_entry(self, kind, verb, key, *words):
        fields = dict(zip(words[::2], words[1::2]))
        ifindex = self.links[fields["dev"]].ifindex
        if kind == "neigh":
            self.neighbours[ifindex][key] = fields["lladdr"]
            if verb == "del":
                del self.neighbours[ifindex][key]
        elif verb == "del":
            self.forwarding[ifindex].discard((key, fields["dst"]))
        else:
            self.set_entry(fields["dev"], key, fields["dst"])

    def _ip_link(self, verb, name, *words):
        if verb == "add":
            self.add(name, "bridge")
        elif verb == "delete":
            self.delete(name)
        elif words[0] == "type":
            self.settings_of(name).update(words[2::2])
        elif words[0] == "mtu":
            self.may_fail("mtu")
            self.set(name, mtu=int(words[1]))
        else:
            self.set(name, **{"up": {"up": True}, "nomaster": {"master": None}}[words[0]])

    # The rest is what the agent's own `Kernel` reads.

    def open(self):
        self._uses = self._all_uses()
        return self

    def listen(self):
        self.may_fail("listen")
        return self.netfilter

    def number(self, path):
        if path in self.files or "/netfilter/" in path or "/refcnt" in path:
            return self.files.get(path)
        if "bridge-nf-call" in path:
            return self.switches.get(path.rpartition("-")[2])
        name, setting = path.replace("/bridge/", "/").split("/")[-2:]
        return self.settings_of(name)[setting] if name in self.links else None

    def read(self):
        uses, self._uses = self._uses, []
        return uses

    def addresses(self):
        return [use for use in self._all_uses() if use.address]

    def tunnel(self, ifindex):
        return self.tunnels.get(ifindex, Tunnel(None, None, None))

    def entries(self, ifindex):
        neighbours = {Entry(mac, ip, True) for ip, mac in self.neighbours[ifindex].items()}
        return {Entry(*entry) for entry in self.forwarding[ifindex]} | neighbours

    def link_settings(self):
        return [LinkSettings(x, **self.more_settings[x.ifindex]) for x in self.links.values()]

    def qdiscs(self):
        return self.qdisc_kinds

    def real_name(self, name):
        return self.altnames.get(name, name)

    def has_route(self, source, destination):
        return destination not in self.unreachable

    def neighbour_tables(self):
        return self.neighbour_limits

    def _all_uses(self):
        return [use for link in self.addresses_on.items() for use in self._as_uses(*link)]

    @staticmethod
    def _as_uses(ifindex, addresses):
        return [Use(ifindex, None if a == "route" else a, a == ADVERTISED) for a in addresses]

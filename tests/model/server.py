"""Neutron's server in memory: statuses, security groups, l2population, and its messages."""

import collections
import copy
import dataclasses
from types import SimpleNamespace as Object

HOST, LOCAL_IP, FLOODING = "here", "198.51.100.1", ("00:00:00:00:00:00", "0.0.0.0")


@dataclasses.dataclass
class Port:
    number: int
    network: str
    groups: list
    owner: str = "compute:nova"
    is_enabled: bool = True
    status: str = "DOWN"
    shared_addresses: tuple = ()
    profile: dict = None
    network_policy: str = None
    host: str = HOST  # a far port has the address of its host's tunnel

    def __post_init__(self):
        self.id, self.address = f"{self.number:04}0000000", f"10.0.0.{self.number}"
        self.device, self.mac = f"tap{self.id}", f"fa:16:3e:00:00:{self.number:02x}"

    @property
    def fields(self):
        return {
            "device": self.device,
            "network_id": self.network,
            "mac_address": self.mac,
            "device_owner": self.owner,
            "admin_state_up": self.is_enabled,
            "allowed_address_pairs": [
                {"ip_address": address, "mac_address": self.mac}
                for address in self.shared_addresses
            ],
        }

    def as_object(self):
        fields = {**self.fields, "id": self.id, "status": self.status, "security": None}
        fields["allowed_address_pairs"] = [Object(**p) for p in fields["allowed_address_pairs"]]
        return Object(
            **fields,
            qos_policy_id=None,
            qos_network_policy_id=self.network_policy,
            fixed_ips=[Object(ip_address=self.address)],
            security_group_ids=set(self.groups),
            bindings=[Object(host=self.host, status="ACTIVE", profile=self.profile)],
        )


class Server:
    def __init__(self, send=lambda rpc, **arguments: None):
        self.send = send
        self.ports = {}  # by device
        self.rules = {"web": [], "db": [], "closed": []}  # (TCP port, remote group or None)
        self.address_groups = {"office": set()}
        self.segments = {
            "net1": ("vxlan", None, 1),
            "net2": ("vxlan", None, 2),
            "flat": ("flat", "flat", None),
            "vlan": ("vlan", "vlan", 7),
            "mapped": ("flat", "mapped", None),
        }
        self.mtus = dict.fromkeys(self.segments, 1400)
        self.far_ports = []
        self.floods_to_us = set()  # networks
        self.events = collections.defaultdict(list)  # Nova's, by device
        self.fails = collections.Counter()  # how many of the next calls to each method
        self.calls = collections.Counter()

    def clone(self):
        clone = Server()
        for name in ("ports", "rules", "address_groups", "segments", "mtus", "far_ports"):
            setattr(clone, name, copy.deepcopy(getattr(self, name)))
        return clone

    def tunnels(self):
        return [network for network, segment in self.segments.items() if segment[0] == "vxlan"]

    def add(self, port):
        self.ports[port.device] = port
        self.send("security_groups_member_updated", security_groups=port.groups)

    def delete(self, port):
        del self.ports[port.device]
        self._count_down(port.network)
        self.send("security_groups_member_updated", security_groups=port.groups)

    def update(self, port, **fields):
        before = port.groups
        vars(port).update(fields)
        self.send("port_update", port={"id": port.id})
        if before != port.groups:
            self.send("security_groups_member_updated", security_groups=[*before, *port.groups])

    def set_rules(self, group, rules):
        self.rules[group] = rules
        self.send("security_groups_rule_updated", security_groups=[group])

    def set_mtu(self, network, mtu):
        self.mtus[network] = mtu
        self.send("network_update", network={"id": network})

    def add_network(self, network, vni):
        self.segments[network], self.mtus[network] = ("vxlan", None, vni), 1400

    def delete_network(self, network):
        for port in [port for port in self.ports.values() if port.network == network]:
            self.delete(port)
        del self.segments[network], self.mtus[network]
        self.send("network_delete", network_id=network)

    def add_far_port(self, number, network="net1", host="198.51.100.2"):
        port = Port(number, network, [], host=host)
        self.far_ports.append(port)
        self.set_far_status(port, "ACTIVE")
        return port

    def delete_far_port(self, port):
        self.set_far_status(port, "DOWN")
        self.far_ports.remove(port)

    def set_far_status(self, port, status):
        port.status = status
        others = self._table(port.network, but=port).get(port.host)
        entries = [*([] if others else [FLOODING]), (port.mac, port.address)]
        if rpc := {"ACTIVE": "add_fdb_entries", "DOWN": "remove_fdb_entries"}.get(status):
            self.send(rpc, fdb_entries={port.network: {"ports": {port.host: entries}}})

    def bulk_pull(self, _, kind, filters):
        self._called("read")
        found = {
            "Port": [port.as_object() for port in (*self.ports.values(), *self.far_ports)],
            "Network": [Object(id=network, mtu=mtu) for network, mtu in self.mtus.items()],
        }[kind]
        for field, wanted in filters.items():
            found = [each for each in found if getattr(each, field) in wanted]
        return found

    def security_group_info_for_devices(self, _, devices):
        self._called("groups")
        info = {"devices": {}, "security_groups": {}, "sg_member_ips": {}}
        for port in (self.ports[device] for device in devices if device in self.ports):
            if port.owner.startswith("network:"):
                continue
            remotes = [remote for g in port.groups for _, remote in self.rules[g] if remote]
            info["devices"][port.id] = {
                **port.fields,
                "fixed_ips": [port.address],
                "security_groups": list(port.groups),
                "security_group_source_groups": [r for r in remotes if r in self.rules],
                "security_group_remote_address_groups": [r for r in remotes if r not in self.rules],
            }
            for group in port.groups:
                info["security_groups"][group] = [_as_rule(*rule) for rule in self.rules[group]]
            for group in remotes:
                ports = [p for p in self.ports.values() if group in p.groups]
                members = [(ip, p.id) for p in ports for ip in (p.address, *p.shared_addresses)]
                members += [(address, None) for address in self.address_groups.get(group, ())]
                info["sg_member_ips"][group] = {"IPv4": members}
        return info

    def get_devices_details_list(self, _, devices, agent_id, host):
        self._called("details")
        return [self._details(self.ports[d]) if d in self.ports else {"device": d} for d in devices]

    def update_device_up(self, _, device, agent_id, host, refresh_tunnels=False):
        self._called("up")
        if (port := self.ports.get(device)) and port.is_enabled:
            self.set_status(port, "ACTIVE")
            is_first = refresh_tunnels or self.count_active(port.network) in (1, 2)
            if is_first and port.network in self.tunnels():
                self.floods_to_us.add(port.network)
                for table in filter(None, (self._table(port.network), {LOCAL_IP: [FLOODING]})):
                    self.send("add_fdb_entries", fdb_entries={port.network: {"ports": table}})

    def update_device_list(self, context, up, down, agent_id, host, refresh_tunnels):
        try:
            self.update_device_up(context, *up, agent_id, host, refresh_tunnels)
        except KeyError:
            return {"failed_devices_up": up}
        return {"failed_devices_up": []}

    def update_device_down(self, _, device, agent_id, host):
        self._called("down")
        if device in self.ports:
            self.set_status(self.ports[device], "DOWN")
        return {"exists": device in self.ports}

    def report_state(self, *_):
        pass

    def count_active(self, network):
        return sum(p.network == network and p.status == "ACTIVE" for p in self.ports.values())

    def _table(self, network, but=None):
        table = {}
        for port in self.far_ports:
            if (port.network, port.status) == (network, "ACTIVE") and port is not but:
                table.setdefault(port.host, [FLOODING]).append((port.mac, port.address))
        return table

    def _called(self, method):
        self.calls[method] += 1
        if self.fails[method]:
            self.fails[method] -= 1
            raise KeyError("the server has a fault")

    def _details(self, port):
        self.set_status(port, "BUILD" if port.is_enabled else "DOWN")
        fields = "network_type", "physical_network", "segmentation_id"
        return {
            **port.fields,
            **dict(zip(fields, self.segments[port.network])),
            "port_id": port.id,
            "network_qos_policy_id": port.network_policy,  # as Neutron 20 calls it
            "fixed_ips": [{"ip_address": port.address}],
            "mtu": self.mtus[port.network],
        }

    def set_status(self, port, status):
        old, port.status = port.status, status
        if status == "ACTIVE" != old:
            self.events[port.device].append("plugged")
        elif (old, status) == ("ACTIVE", "DOWN"):
            self.events[port.device].append("unplugged")
        if status == "DOWN" != old:
            self._count_down(port.network)

    def _count_down(self, network):
        if network in self.tunnels() and not self.count_active(network):
            self.floods_to_us.discard(network)
            self.send(
                "remove_fdb_entries", fdb_entries={network: {"ports": {LOCAL_IP: [FLOODING]}}}
            )


def _as_rule(tcp_port, remote):
    rule = {"direction": "ingress", "ethertype": "IPv4", "protocol": "tcp"}
    rule.update(port_range_min=tcp_port, port_range_max=tcp_port)
    field = "remote_address_group_id" if remote == "office" else "remote_group_id"
    return {**rule, field: remote} if remote else rule

"""Neutron's server in memory: statuses, security groups, l2population, and its messages."""

import collections
import copy
import dataclasses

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

    def __post_init__(self):
        self.id, self.address = f"{self.number:04}0000000", f"10.0.0.{self.number}"
        self.device = f"tap{self.id}"

    @property
    def fields(self):
        return {
            "device": self.device,
            "network_id": self.network,
            "mac_address": f"fa:16:3e:00:00:{self.number:02x}",
            "device_owner": self.owner,
            "admin_state_up": self.is_enabled,
        }


class Server:
    def __init__(self, send=lambda rpc, **arguments: None):
        self.send = send
        self.ports = {}  # by device
        self.rules = {"web": [], "db": [], "closed": []}  # (TCP port, remote group or None)
        self.mtus = {"net1": 1400, "net2": 1400}
        self.remote_ports = collections.defaultdict(set)  # by network: (MAC, its host's address)
        self.floods_to_us = set()  # networks
        self.events = collections.defaultdict(list)  # Nova's, by device
        self.fails = collections.Counter()  # how many of the next calls to each method
        self.calls = collections.Counter()

    def clone(self):
        clone = Server()
        for name in ("ports", "rules", "mtus", "remote_ports"):
            setattr(clone, name, copy.deepcopy(getattr(self, name)))
        return clone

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

    def add_remote_port(self, network, mac, address):
        self.remote_ports[network].add((mac, address))
        table = {network: {"ports": {address: [FLOODING, (mac, "10.9.9.9")]}}}
        self.send("add_fdb_entries", fdb_entries=table)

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
                "security_group_source_groups": remotes,
            }
            for group in port.groups:
                info["security_groups"][group] = [_as_rule(*rule) for rule in self.rules[group]]
            for group in remotes:
                ports = [p for p in self.ports.values() if group in p.groups]
                members = [(ip, p.id) for p in ports for ip in (p.address, *p.shared_addresses)]
                info["sg_member_ips"][group] = {"IPv4": members}
        return info

    def get_devices_details_list(self, _, devices, agent_id, host):
        self._called("details")
        return [self._details(self.ports[d]) if d in self.ports else {"device": d} for d in devices]

    def update_device_up(self, _, device, agent_id, host, refresh_tunnels=False):
        self._called("up")
        if (port := self.ports.get(device)) and port.is_enabled:
            self.set_status(port, "ACTIVE")
            if refresh_tunnels or self.count_active(port.network) in (1, 2):
                theirs = collections.defaultdict(lambda: [FLOODING])
                for mac, address in self.remote_ports[port.network]:
                    theirs[address].append((mac, "10.9.9.9"))
                self.floods_to_us.add(port.network)
                for table in (theirs, {LOCAL_IP: [FLOODING]}):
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

    def _called(self, method):
        self.calls[method] += 1
        if self.fails[method]:
            self.fails[method] -= 1
            raise KeyError("the server has a fault")

    def _details(self, port):
        self.set_status(port, "BUILD" if port.is_enabled else "DOWN")
        segment = {"network_type": "vxlan", "segmentation_id": int(port.network[-1])}
        return {
            **port.fields,
            **segment,
            "port_id": port.id,
            "physical_network": None,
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
        if not self.count_active(network):
            self.floods_to_us.discard(network)
            self.send(
                "remove_fdb_entries", fdb_entries={network: {"ports": {LOCAL_IP: [FLOODING]}}}
            )


def _as_rule(tcp_port, remote):
    rule = {"direction": "ingress", "ethertype": "IPv4", "protocol": "tcp"}
    rule.update(port_range_min=tcp_port, port_range_max=tcp_port)
    return {**rule, "remote_group_id": remote} if remote else rule

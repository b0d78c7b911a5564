"""Neutron's linuxbridge agent with a server in memory, so that all the CPU that is used is its own.

A port's number says all about it. In `state_path`, the file `reports` gets a line for each up
report, and `holds` one for each pass in which the loop has looked at the host.
"""

import time
from pathlib import Path

PORTS_PER_NETWORK, PORTS_PER_GROUP = 10 / 3, 50


def uuid_of(number):
    return f"{number:08x}-0000-4000-8000-000000000000"


def network_of(number):
    return int(number / PORTS_PER_NETWORK)


def address_of(number):
    return f"10.0.{number // 250}.{number % 250 + 1}"


def fields_of(device):
    number = int(device[3:11], 16)
    return number, {
        "device": device,
        "network_id": uuid_of(network_of(number)),
        "mac_address": "fa:16:3e:" + number.to_bytes(3, "big").hex(":"),
        "device_owner": "compute:nova",
        "admin_state_up": True,
        "port_security_enabled": True,
        "allowed_address_pairs": [],
    }


def note(name, *words):
    from oslo_config import cfg

    with open(Path(cfg.CONF.state_path, name), "a") as file:
        print(*words, file=file)


def time_the_looks():
    """In each pass the loop calls these two, one after the other."""
    from scanner.neutron.status.service import Service
    from scanner.neutron.upkeep import Upkeep

    first, last = Upkeep.check, Service.check
    began = 0

    def begin(upkeep):
        nonlocal began
        began = time.monotonic()
        first(upkeep)

    def end(service, has_time):
        last(service, has_time)
        if (seconds := time.monotonic() - began) > 0.005:
            note("holds", seconds)

    Upkeep.check, Service.check = begin, end


class Server:
    def __init__(self, *_):
        pass

    def get_devices_details_list(self, _, devices, agent_id, host=None):
        return [
            {
                **fields,
                "port_id": uuid_of(number),
                "fixed_ips": [{"ip_address": address_of(number)}],
                "network_type": "vxlan",
                "physical_network": None,
                "segmentation_id": network_of(number) + 1,
                "mtu": 1450,
            }
            for number, fields in map(fields_of, devices)
        ]

    def security_group_info_for_devices(self, _, devices, **__):
        """Each group lets all out, TCP in, and all in from its members."""
        info = {"devices": {}, "security_groups": {}, "sg_member_ips": {}}
        for number, fields in map(fields_of, devices):
            first = number - number % PORTS_PER_GROUP
            group = uuid_of(first)
            info["devices"][uuid_of(number)] = {
                **fields,
                "fixed_ips": [address_of(number)],
                "security_groups": [group],
                "security_group_source_groups": [group],
                "security_group_rules": [],
            }
            info["security_groups"][group] = [
                {"direction": "egress", "ethertype": "IPv4"},
                {"direction": "egress", "ethertype": "IPv6"},
                {"direction": "ingress", "ethertype": "IPv4", "protocol": "tcp"},
                {"direction": "ingress", "ethertype": "IPv4", "remote_group_id": group},
            ]
            members = range(first, first + PORTS_PER_GROUP)
            info["sg_member_ips"][group] = {"IPv4": [[address_of(n), None] for n in members]}
        return info

    def update_device_up(self, _, device, *__, **___):
        note("reports", device, time.monotonic())

    def update_device_list(self, context, up, *_, **__):
        for device in up:
            self.update_device_up(context, device)
        return {"failed_devices_up": []}

    def update_device_down(self, *_, **__):
        return {"exists": True}

    def report_state(self, *_):
        pass


def main():
    from neutron.cmd.eventlet.plugins import linuxbridge_neutron_agent  # it patches, so it is first

    # isort: split
    from neutron.agent import rpc
    from neutron.api.rpc.handlers import securitygroups_rpc
    from neutron_lib.rpc import Connection

    rpc.PluginApi = rpc.PluginReportStateAPI = Server
    securitygroups_rpc.SecurityGroupServerRpcApi = Server
    Connection.consume_in_threads = Connection.close = lambda _: None
    time_the_looks()
    linuxbridge_neutron_agent.main()


if __name__ == "__main__":
    main()

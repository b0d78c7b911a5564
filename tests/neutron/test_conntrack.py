"""Our sieve beside Neutron's own clean-ups, on the kernel's table of connections."""

import itertools
import random
import re
import subprocess
import threading
from unittest import mock

import pytest
from neutron.agent.linux import ip_conntrack

from scanner.neutron.firewall import conntrack
from tests.helpers import PATIENCE
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import programs

__all__ = ["programs"]
__test__ = "linuxbridge" in KINDS

ZONES = {"net1": 4097, "net2": 4098}
ADDRESSES = {
    "IPv4": [f"10.0.0.{n}" for n in range(1, 9)],
    "IPv6": [f"2001:db8:0:1:0:0:0:{n}" for n in range(1, 9)],  # not as conntrack spells them
}
PORTS = [
    {"device": f"tap{network}{n}", "network_id": network, "fixed_ips": [four, six]}
    for network in ZONES
    for n, (four, six) in enumerate(list(zip(*ADDRESSES.values()))[:4])
]


def fill_the_table(seed):
    chance, lines = random.Random(seed), ["-F"]
    for number, family in itertools.product(range(1, 13), ADDRESSES):
        source, destination = chance.sample(ADDRESSES[family], 2)
        ping = (
            "icmp --icmp-type 8 --icmp" if family == "IPv4" else "icmpv6 --icmpv6-type 128 --icmpv6"
        )
        what = chance.choice(
            [
                f"tcp --state ESTABLISHED --sport {number} --dport 22",
                f"udp --sport {number} --dport 53",
                f"{ping}-code 0 --{ping.split()[0]}-id {number}",
            ]
        )
        zone = chance.choice([0, *ZONES.values()])
        lines.append(f"-I -s {source} -d {destination} -w {zone} -t 600 -p {what}")
    for line in lines:
        subprocess.run(["conntrack", *line.split()], check=True, capture_output=True)


def table():
    listings = (subprocess.getoutput(f"conntrack -L -f {f.lower()}") for f in ADDRESSES)
    return set(re.findall("src=.*zone=[0-9]+", "\n".join(listings)))


def clean_up(seed, is_sifted):
    """Return the connections that are left."""
    chance, ended = random.Random(seed), threading.Event()

    def run_at_once(ports, rule, remote_ips=None):
        if rule.get("mark"):
            ended.set()
            return
        manager._queue.get.return_value = ip_conntrack.IpConntrackUpdate(ports, rule, remote_ips)
        manager._process_queue()

    manager = object.__new__(type("Manager", (ip_conntrack.IpConntrackManager,), {}))
    with mock.patch.object(ip_conntrack, "eventlet"):
        manager.__init__(lambda table: [], {}, {})
    type(manager)._process, manager._device_zone_map = staticmethod(run_at_once), ZONES
    fill_the_table(seed)
    if is_sifted:
        conntrack.sift_clean_ups(manager, lambda *_: None)
    for family, addresses in ADDRESSES.items():
        members = chance.sample(addresses, 2)
        manager.delete_conntrack_state_by_remote_ips(PORTS, family, members)
        rule = {"ethertype": family, "direction": chance.choice(["ingress", "egress"])}
        rule["protocol"] = chance.choice(["tcp", "udp", "icmp" if family == "IPv4" else "58"])
        manager.delete_conntrack_state_by_rule(PORTS, rule)
    manager.delete_conntrack_state_by_remote_ips(PORTS[:1], "IPv4", ["10.0.0.4/30"])
    manager.delete_conntrack_state_by_remote_ips(PORTS[-1:], "IPv6", set())
    anything = {"fixed_ips": ["0.0.0.0/0"]}  # which no sieve leaves out
    manager._process([anything], {"ethertype": "IPv4", "mark": "the end"})
    assert ended.wait(5 * PATIENCE)
    return table()


def deletes(programs):
    return sum("-D" in command for command, _ in programs.run)


@pytest.mark.each_release
@pytest.mark.parametrize("seed", range(4))
def test_the_same_connections_are_cut_with_fewer_commands(programs, seed):
    fill_the_table(seed)
    before, wanted, commands = table(), clean_up(seed, is_sifted=False), deletes(programs)
    programs.run.clear()

    assert clean_up(seed, is_sifted=True) == wanted
    assert set() < wanted < before and deletes(programs) < commands / 2


@pytest.mark.each_release
def test_all_commands_run_if_the_table_cannot_be_read(programs, caplog):
    wanted, commands = clean_up(0, is_sifted=False), deletes(programs)
    programs.run.clear()
    programs.before = lambda command, text: ["false"] if "find_pairs" in command else command

    assert clean_up(0, is_sifted=True) == wanted and deletes(programs) == commands
    assert "Connections are cut in the stock way" in caplog.text

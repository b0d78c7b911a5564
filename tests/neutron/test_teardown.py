"""Our way of emptying the firewall's memory beside Neutron's own."""

import random
from unittest import mock

import pytest
from neutron.agent.linux import ip_conntrack, iptables_firewall, iptables_manager
from neutron.conf.agent import common, securitygroups_rpc
from oslo_config import cfg

from scanner.neutron.firewall.teardown import remove_chains_in_one_pass

pytestmark = pytest.mark.each_release


@pytest.fixture
def make_firewall(monkeypatch):
    securitygroups_rpc.register_securitygroups_opts()
    common.register_iptables_opts(cfg.CONF)
    driver = iptables_firewall.IptablesFirewallDriver
    monkeypatch.setattr(iptables_manager.IptablesManager, "_apply", lambda self: [])
    monkeypatch.setattr(driver, "_check_netfilter_for_bridges", lambda *_: None, raising=False)
    zones = mock.Mock(get_device_zone=lambda port, create=True: 4097)
    monkeypatch.setattr(ip_conntrack, "get_conntrack", lambda *_, **__: zones)
    return driver


def port(number, **fields):
    rule = {"direction": "ingress", "ethertype": "IPv4", "protocol": "tcp"}
    return {
        "device": f"tap{number:08x}-aa",
        "network_id": f"net{number % 3}",
        "mac_address": f"fa:16:3e:00:00:{number:02x}",
        "fixed_ips": [f"10.0.0.{number}", f"2001:db8::{number}"][: number % 3],
        "device_owner": "compute:nova",
        "security_group_rules": [{**rule, "port_range_min": 22, "port_range_max": 22 + number}],
        **fields,
    }


def memory(firewall):
    tables = [*firewall.iptables.ipv4.values(), *firewall.iptables.ipv6.values()]
    return [([(str(r), r.top) for r in t.rules], set(t.chains), set(vars(t))) for t in tables]


def history(firewall, seed):
    chance = random.Random(seed)
    for _ in range(12):
        with firewall.defer_apply():
            for number in chance.sample(range(1, 20), 5):
                record = port(number, port_security_enabled=chance.random() < 0.7)
                if record["device"] not in firewall.ports:
                    firewall.prepare_port_filter(record)
                else:
                    chance.choice([firewall.update_port_filter, firewall.remove_port_filter])(
                        record
                    )
            trusted = [f"tap{chance.randrange(100, 103)}"]
            chance.choice([firewall.process_trusted_ports, firewall.remove_trusted_ports])(trusted)
        yield memory(firewall)


@pytest.mark.parametrize("seed", range(5))
def test_each_update_leaves_the_stock_rules_in_the_stock_order(make_firewall, seed):
    ours = make_firewall()
    remove_chains_in_one_pass(ours)
    wanted = list(history(make_firewall(), seed))

    assert list(history(ours, seed)) == wanted and "tap000" in str(wanted[-1])


def test_an_update_reads_each_rule_as_often_at_any_size(make_firewall, monkeypatch):
    def reads_for_each_port(count):
        firewall = make_firewall()
        remove_chains_in_one_pass(firewall)
        with firewall.defer_apply():
            for number in range(count, 0, -1):
                firewall.prepare_port_filter(port(number, port_security_enabled=number % 4 > 0))
        reads.clear()
        with firewall.defer_apply():
            pass
        return len(reads) / count

    def read(rule, name):
        reads.append(name)
        return object.__getattribute__(rule, name)

    reads = []
    monkeypatch.setattr(iptables_manager.IptablesRule, "__getattribute__", read, raising=False)

    assert 0 < reads_for_each_port(96) <= 1.2 * reads_for_each_port(12)

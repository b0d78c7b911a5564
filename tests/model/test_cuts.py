"""When our own cuts are made, and when they are only named. All times are a fake clock's."""

import pytest

from scanner.neutron.firewall import review
from tests.model.server import Port

FAR, VIP = "203.0.113.5", "10.7.0.9"
SSH, HTTP = (22, None), (80, None)


@pytest.fixture
def port(cloud):
    """It has an address pair, and admits SSH."""
    cloud.server.set_rules("db", [SSH])
    (port,) = cloud.boot(groups=["db"], shared_addresses=[VIP])
    cloud.run(10)
    return port


@pytest.fixture
def table(cloud):
    return cloud.kernel.connections


def named(cloud):
    status = cloud.status()
    notices = [each for each in status["notices"] if "connections" in each["subject"]]
    return {each["subject"]: each["what"] for each in status["differences"] + notices}


def test_a_revoked_rule_cuts_a_connection_to_an_address_pair(cloud, port, table):
    key = table.open(FAR, VIP, 22)
    cloud.server.set_rules("db", [])
    cloud.run(1)

    assert key not in table and not named(cloud) and not table.liberal


@pytest.mark.parametrize("failures", [0, 1])
def test_a_rule_that_comes_while_the_table_is_read_saves_its_connections(
    cloud, port, table, failures
):
    cloud.calls.delay = lambda call: 1.5 if "connections" in call.what else 0.02
    cloud.server.set_rules("db", [])
    cloud.run(0.5)
    revoked, allowed = table.open(FAR, VIP, 22), table.open(FAR, VIP, 80)
    cloud.run(2)
    cloud.kernel.fails["iptables"] = 3 * failures
    cloud.server.set_rules("db", [HTTP])
    cloud.run(20)

    assert allowed in table and revoked not in table


def test_a_connection_that_may_pass_another_port_lives_on_and_is_named(cloud, port, table):
    cloud.boot(owner="network:router_interface")
    cloud.run(5)
    key = table.open(FAR, VIP, 22)
    cloud.server.set_rules("db", [])
    cloud.run(600)

    (what,) = named(cloud).values()
    assert key in table and port.device in what and not cloud.status()["why"]
    assert what.endswith(f"conntrack -D -w 4097 -f ipv4 -p tcp -s {FAR} -d {VIP} --dport 22")

    table.delete(key)
    table.open(FAR, VIP, 22)  # it is newer than the rules, so it does pass another port
    cloud.status()
    cloud.run(2)
    assert not named(cloud)


def test_with_repair_off_nothing_is_cut_until_it_is_on(cloud, port, table):
    key = table.open(FAR, VIP, 22)
    cloud.set_repair(False)
    cloud.server.set_rules("db", [])
    cloud.run(600)
    assert key in table and "repair is off" in cloud.status()["why"]

    cloud.set_repair(True)
    cloud.run(1)
    assert key not in table and not named(cloud)


@pytest.mark.parametrize("fails_in", [review.find, review.cut])
def test_a_cut_that_fails_is_named_and_tried_again(cloud, port, table, monkeypatch, fails_in):
    def call(function, *arguments):
        calls.append(function)
        if function is fails_in:
            raise RuntimeError("Permission denied")
        return cloud.kernel.call(function, *arguments)

    key, calls = table.open(FAR, VIP, 22), []
    with monkeypatch.context() as patches:
        patches.setattr("scanner.neutron.common.root.call", call)
        cloud.server.set_rules("db", [])
        cloud.run(600)
        assert "cannot be cut: Permission denied" in cloud.status()["why"]
    cloud.run(61)

    assert key not in table and not named(cloud) and calls.count(fails_in) <= 5 + 600 / 60


def test_more_connections_than_one_review_takes_are_all_cut(cloud, port, table, monkeypatch):
    monkeypatch.setattr(review, "MOST_CERTAIN", 3)
    for _ in range(10):
        table.open(FAR, VIP, 22)
    cloud.server.set_rules("db", [])
    cloud.run(2)

    assert not table.table


def test_a_hole_that_stands_keeps_its_connections(cloud, port, table):
    rules = "-I FORWARD -s 10.8.0.1/32 -j DROP", f"-I FORWARD -s {FAR}/32 -j ACCEPT"
    cloud.kernel.netfilter.change("iptables", "filter", *rules)
    cloud.run(1)
    key = table.open(FAR, port.address, 80)
    cloud.kernel.netfilter.flush("ip6tables")
    cloud.run(5)
    assert key in table and "conntrack -D" in str(named(cloud))

    cloud.kernel.netfilter.change("iptables", "filter", rules[1].replace("-I", "-D"))
    cloud.run(2)
    assert key not in table and not named(cloud)


def test_after_a_hole_an_allowed_connection_ignores_its_window(cloud, port, table):
    allowed, forbidden = table.open(FAR, port.address, 22), table.open(FAR, port.address, 80)
    cloud.kernel.netfilter.flush("iptables")
    cloud.run(1)

    assert allowed in table.liberal and allowed in table and forbidden not in table


CHANGES = {
    "nothing": (lambda cloud, ports: None, False),
    "a rule comes": (lambda cloud, _: cloud.server.set_rules("web", [(22, "web"), HTTP]), False),
    "a member comes": (lambda cloud, _: cloud.server.add(Port(99, "net2", ["web"])), False),
    "a rule goes": (lambda cloud, _: cloud.server.set_rules("web", []), True),
    "a member goes": (lambda cloud, ports: cloud.server.update(ports[0], groups=["db"]), True),
    "a flush": (lambda cloud, _: cloud.kernel.netfilter.flush("ip6tables"), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_restart_cuts_only_for_ports_that_have_lost_something(cloud, ports, table, change):
    meanwhile, is_cut = CHANGES[change]
    key = table.open(FAR, ports[-1].address, 9)
    cloud.restart(lambda: meanwhile(cloud, ports))
    cloud.run(5)
    cloud.boot()
    cloud.server.update(ports[0])
    cloud.run(30)

    assert (key not in table) == is_cut
    assert len(cloud.kernel.checked_flows) == len(ports) * is_cut


def test_a_cut_of_neutrons_own_that_fails_is_made_up_for(cloud, ports, table):
    key, firewall = table.open(FAR, ports[0].address, 80), cloud.loop.sg_agent.firewall
    cloud.kernel.fails["conntrack"] = 1
    rule = {"ethertype": "IPv4", "direction": "ingress", "protocol": "tcp"}
    firewall.ipconntrack._delete_conntrack_state([firewall.filtered_ports[ports[0].device]], rule)
    cloud.run(1)

    assert key not in table and cloud.kernel.checked_flows == [ports[0].address]

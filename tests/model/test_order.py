"""What leans on the order of Neutron's steps, one race at a time."""

import pytest

from tests.model.server import FLOODING, Port

SSH, HTTP = (22, None), (80, None)


@pytest.fixture
def ports(cloud):
    """Twelve ACTIVE ports in a group that allows SSH."""
    cloud.server.set_rules("web", [SSH])
    ports = cloud.boot(12)
    cloud.run(10)
    return ports


def slow(cloud, what, *seconds):
    """Give the next call for `what` these delays: to the server, and back."""
    delays = list(seconds)
    cloud.calls.delay = lambda call: delays.pop(0) if what in call.what and delays else 0.02


@pytest.mark.parametrize("how", ["restart", "sync"])
def test_the_whole_table_comes_after_a_start_or_a_sync(cloud, ports, how):
    cloud.boot(40)
    cloud.run(10)
    cloud.server.far_ports.append(far := Port(200, "net1", [], status="ACTIVE", host="10.8.0.2"))
    cloud.restart() if how == "restart" else setattr(cloud.loop, "fullsync", True)
    cloud.run(10)

    table = cloud.kernel.forwarding[cloud.kernel.links["vxlan-1"].ifindex]
    assert table == {(FLOODING[0], far.host), (far.mac, far.host)}


def test_flooding_that_a_race_on_the_server_withdraws_is_asked_for_again(cloud, ports):
    for port in ports:
        port.status = "BUILD"
    cloud.server._count_down("net1")
    for port in ports:
        port.status = "ACTIVE"
    cloud.run(10)

    assert cloud.server.floods_to_us == {"net1"}


@pytest.mark.parametrize("when", ["its tap is away", "the first sync"])
def test_a_group_that_is_taken_off_a_port_has_its_connections_cut(cloud, ports, when):
    port = ports[-1]
    if when == "the first sync":
        slow(cloud, "fetching", 1)
        cloud.restart()
    else:
        cloud.kernel.delete(port.device)
    cloud.run(0.5)
    cloud.kernel.cuts.clear()
    cloud.server.update(port, groups=["closed"])
    if when == "its tap is away":
        cloud.kernel.plug(port)
    cloud.run(5)

    assert set(cloud.kernel.cuts) == {(port.address, None, None)}


@pytest.mark.parametrize("during", ["a restart", "a burst", "nothing"])
def test_a_revoked_rule_goes_though_the_next_call_fails(cloud, ports, during):
    if during != "nothing":
        cloud.restart() if during == "a restart" else cloud.boot(40, groups=["closed"])
        cloud.run(0.7)
    cloud.server.set_rules("web", [])
    cloud.server.fails["groups"] = 1
    cloud.run(10)

    assert not any(cloud.allows(port, 22) for port in ports)
    assert {(port.address, "tcp", None) for port in ports} <= set(cloud.kernel.cuts)


def test_a_gone_taps_connections_are_cut_at_once_and_not_again_with_its_rules(cloud, ports):
    cloud.boot(100)
    cloud.kernel.delete(ports[0].device)
    cloud.run(0.01)
    assert set(cloud.kernel.cuts) == {(ports[0].address, None, None)}

    cloud.kernel.cuts.clear()
    cloud.run(30)
    assert not cloud.kernel.cuts and ports[0].device not in str(cloud.kernel.rules())


@pytest.mark.parametrize("away", [0, 3])
def test_a_tap_that_returns_has_the_rules_of_its_new_owner(cloud, ports, away):
    for owner in ("network:dhcp", "compute:nova"):
        cloud.kernel.delete(ports[0].device)
        cloud.run(away)
        ports[0].owner = owner
        cloud.kernel.plug(ports[0])
        cloud.run(5)

        cloud.assert_all_is_right()


def test_a_running_tap_whose_port_is_deleted_keeps_its_rules(cloud, ports):
    before = cloud.kernel.state()["rules"]
    cloud.server.delete(ports[0])
    cloud.loop.fullsync = True
    cloud.run(10)

    assert cloud.kernel.state()["rules"] == before


def test_a_rule_that_is_revoked_while_a_groups_first_port_is_asked_about_goes(cloud):
    cloud.server.set_rules("web", [SSH])
    slow(cloud, "security groups", 0.01, 1)
    (port,) = cloud.boot()
    cloud.run(0.5)
    cloud.server.set_rules("web", [HTTP])
    cloud.run(5)

    assert cloud.allows(port, 80) and not cloud.allows(port, 22)


def test_an_answer_that_is_ahead_of_the_servers_message_still_cuts_connections(cloud, ports):
    cloud.message_delay = 3
    cloud.server.set_rules("web", [])
    cloud.boot()
    cloud.run(10)

    assert (ports[0].address, "tcp", None) in cloud.kernel.cuts


def test_a_late_answer_does_not_bring_a_revoked_rule_back(cloud, ports):
    slow(cloud, "security groups", 0.01, 30)
    (late,) = cloud.boot()
    cloud.run(1)
    cloud.server.set_rules("web", [])
    (prompt,) = cloud.boot()
    cloud.run(6)
    assert (late.status, prompt.status) == ("DOWN", "ACTIVE")

    for _ in range(300):
        assert not cloud.allows(ports[0], 22)
        cloud.run(0.1)
    assert late.status == "ACTIVE"


def test_members_that_join_cost_one_small_call_a_round_and_leave_iptables_alone(cloud):
    cloud.server.set_rules("web", [(22, "web")])
    cloud.boot(100)
    cloud.run(30)
    cloud.server.calls.clear()
    cloud.kernel.fails["iptables"] = 1
    for _ in range(20):
        cloud.server.add(Port(next(cloud.numbers), "net1", ["web"]))
        cloud.run(0.1)
    cloud.run(5)

    assert cloud.server.calls.keys() == {"groups"} and cloud.server.calls["groups"] <= 3
    assert len(cloud.kernel.netfilter.sets["NIPv4web"]) == 120 and cloud.kernel.fails["iptables"]


def test_a_set_goes_with_the_last_rule_that_uses_it(cloud, ports):
    cloud.server.set_rules("web", [(22, "web")])
    cloud.run(5)
    assert "NIPv4web" in cloud.kernel.netfilter.sets
    cloud.server.set_rules("web", [SSH])
    cloud.run(5)

    assert not cloud.kernel.netfilter.sets


def test_no_running_port_loses_its_rules_while_the_first_filters_fail(cloud, ports):
    before = cloud.kernel.state()["rules"]
    cloud.restart()
    cloud.server.fails["groups"] = 10**6
    cloud.boot()
    for _ in range(40):
        cloud.run(1)
        assert cloud.kernel.state()["rules"] == before
    assert "first filters" in cloud.heartbeat()["scanner_stuck"]

    cloud.server.fails.clear()
    cloud.run(20)
    cloud.assert_all_is_right()


def test_with_security_groups_turned_off_no_rule_is_made(cloud, option):
    option("enable_security_group", False)
    (port,) = cloud.boot()
    cloud.run(30)

    assert port.status == "ACTIVE" and not cloud.kernel.rules()


def test_without_ipsets_a_member_that_goes_during_a_call_has_its_connections_cut(cloud, option):
    option("enable_ipset", False)
    cloud.restart()
    cloud.server.set_rules("web", [(22, "web")])
    (port,), member = cloud.boot(), Port(99, "net1", ["web"])
    cloud.server.add(member)
    cloud.run(5)
    slow(cloud, "security groups", 0.01, 1)
    cloud.boot()
    cloud.run(0.5)
    cloud.server.delete(member)
    cloud.run(5)

    assert (port.address, None, member.address) in cloud.kernel.cuts


def test_an_endless_stream_of_members_starves_no_port(cloud):
    cloud.server.set_rules("web", [(22, "web")])
    ports = cloud.boot(2)
    for number in range(40):
        cloud.server.send("security_groups_member_updated", security_groups=["web"])
        cloud.run(0.1)
        if number == 10:
            cloud.server.update(ports[0], is_enabled=False)
            ports += cloud.boot(20)

    assert [port.status for port in ports] == ["DOWN"] + ["ACTIVE"] * 21


def test_a_revocation_does_not_wait_behind_members(cloud):
    cloud.server.set_rules("web", [SSH, (443, "web")])
    (port,) = cloud.boot()
    cloud.run(5)
    cloud.server.add(Port(99, "net1", ["web"]))
    cloud.run(0.1)
    cloud.server.set_rules("web", [])
    cloud.run(0.5)

    assert not cloud.allows(port, 22)


@pytest.mark.parametrize("delay", [0.02, 0.2], ids=["quick server", "slow server"])
@pytest.mark.parametrize("change", ["its rule is revoked", "it is taken off"])
def test_an_endless_stream_of_taps_holds_up_no_change_to_a_group(cloud, ports, change, delay):
    cloud.calls.delay = lambda call: delay if "security groups" in call.what else 0.02
    for number in range(15):
        cloud.boot(groups=["closed"])
        cloud.run(0.3)
        if number == 2 and change == "its rule is revoked":
            cloud.server.set_rules("web", [])
        for port in ports * (number == 2 and change == "it is taken off"):
            cloud.server.update(port, groups=["closed"])

    assert not any(cloud.allows(port, 22) for port in ports)

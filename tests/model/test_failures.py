"""A failure holds only its own ports, and loses nothing. All times are those of a fake clock."""

import pytest

from scanner.neutron.firewall import groupagent
from scanner.neutron.pipeline import foreign
from tests.model.server import Port

SSH, HTTP, ODD = (22, None), (80, None), (132, None)


@pytest.fixture
def vms(cloud):
    """One ACTIVE port in each of two groups, on a host whose iptables refuses `ODD`."""
    cloud.kernel.netfilter.refused.add("--dport 132 ")
    for group in ("web", "db"):
        cloud.server.set_rules(group, [SSH, HTTP])
    vms = cloud.boot(groups=["web"]) + cloud.boot(groups=["db"])
    cloud.run(5)
    return vms


class TestARefusedRule:
    def test_it_holds_only_its_groups_ports_and_they_are_named(self, cloud, vms):
        cloud.server.set_rules("db", [SSH, HTTP, ODD])
        held, other = cloud.boot(groups=["db"]) + cloud.boot(groups=["web"])
        cloud.run(30)

        assert (held.status, other.status) == ("DOWN", "ACTIVE") and cloud.allows(held, 22)
        parked = cloud.heartbeat()["scanner_parked"]
        assert parked.keys() == cloud.named() == {held.device, vms[1].device}
        assert all("--dport 132" in why and "security group db" in why for why in parked.values())

    def test_revoked_rules_still_go(self, cloud, vms):
        cloud.server.set_rules("db", [HTTP, ODD])
        cloud.server.set_rules("web", [HTTP])
        cloud.run(1)

        for port in vms:
            assert cloud.allows(port, 80) and not cloud.allows(port, 22)
            assert (port.address, "tcp", None) in cloud.kernel.cuts

    @pytest.mark.parametrize("before", ["a restart", "a flush"])
    def test_running_ports_keep_their_other_rules(self, cloud, vms, before):
        cloud.server.set_rules("db", [SSH, HTTP, ODD])
        cloud.run(5)
        cloud.restart() if before == "a restart" else cloud.kernel.netfilter.flush("iptables")
        (new,) = cloud.boot()
        cloud.run(5)

        assert all(cloud.allows(port, 22) for port in vms) and new.status == "ACTIVE"
        assert not cloud.kernel.cuts and not cloud.damage()

    @pytest.mark.parametrize(("cure", "seconds"), [("it is deleted", 2), ("a module", 61)])
    def test_its_ports_go_on_after_a_cure(self, cloud, vms, cure, seconds):
        cloud.server.set_rules("db", [ODD])
        cloud.boot(groups=["db"])
        cloud.run(20)
        if cure == "a module":
            cloud.kernel.netfilter.refused.clear()
        else:
            cloud.server.set_rules("db", [])
        cloud.run(seconds)

        cloud.assert_all_is_right()

    def test_no_rule_is_blamed_for_an_outage(self, cloud, vms):
        cloud.kernel.fails["iptables"] = 30
        cloud.server.set_rules("db", [SSH, HTTP, (443, None)])
        cloud.run(200)

        assert cloud.allows(vms[1], 443) and not cloud.kernel.cuts


@pytest.mark.parametrize("is_known", [True, False], ids=["our halves", "Neutron's call"])
@pytest.mark.parametrize("change", ["a rule is revoked", "a group is taken off"])
def test_connections_are_cut_though_the_first_update_fails(cloud, monkeypatch, change, is_known):
    monkeypatch.setattr(groupagent, "is_known_sg_agent", lambda _: is_known)
    cloud.server.set_rules("web", [SSH])
    (port,) = cloud.boot()
    cloud.run(5)
    cloud.kernel.fails["iptables"] = 1
    if change == "a rule is revoked":
        cloud.server.set_rules("web", [])
    else:
        cloud.server.update(port, groups=["closed"])
    cloud.run(5)

    assert not cloud.allows(port, 22) and port.address in str(cloud.kernel.cuts)


def test_a_range_that_leaves_a_group_has_its_connections_cut_though_ipset_fails(cloud):
    cloud.server.address_groups["office"] = {"192.0.2.0/24"}
    cloud.server.set_rules("web", [(22, "office")])
    (port,) = cloud.boot()
    cloud.run(5)
    cloud.kernel.checked_flows.clear()
    cloud.server.address_groups["office"] = {"203.0.113.0/24"}
    cloud.kernel.fails["ipset"] = 1
    cloud.server.set_rules("web", [(22, "office")])
    cloud.run(0.3)
    cloud.run(5)

    assert cloud.kernel.checked_flows == [port.address] * 2  # the first came too early


def test_a_removal_that_fails_never_lets_the_port_use_any_address(cloud, vms):
    cloud.kernel.delete(vms[0].device)
    cloud.run(5.9)
    cloud.kernel.fails["iptables"] = 1
    for _ in range(50):
        cloud.run(0.1)
        assert all(f"-s {vms[0].address}/32" in r for r in cloud.kernel.rules() if vms[0].mac in r)

    assert vms[0].device not in str(cloud.kernel.rules())


def test_the_extensions_get_a_gone_ports_id_at_each_attempt(cloud, vms):
    forget = cloud.loop.ext_manager.delete_port
    forget.side_effect = [RuntimeError, None]
    cloud.kernel.delete(vms[0].device)
    cloud.run(5)

    assert [call.args[1]["port_id"] for call in forget.mock_calls] == [vms[0].id] * 2


def test_a_change_to_a_group_during_an_outage_starts_no_sync(cloud, vms, caplog):
    caplog.set_level("INFO")
    cloud.server.fails["groups"] = 10**6
    for _ in range(5):
        cloud.server.set_rules("web", [])
        cloud.run(2)

    assert "Agent out of sync" not in caplog.text


def test_a_device_that_is_parked_for_its_uplink_is_tried_when_that_comes(cloud):
    cloud.kernel.delete("bond0")
    (port,) = cloud.boot(network="vlan")
    cloud.run(20)
    cloud.server.calls.clear()
    cloud.kernel.add("veth7", "veth", up=True)
    cloud.run(1)
    assert cloud.heartbeat()["parked_devices"] == 1 and not cloud.server.calls

    cloud.kernel.add("bond0", "veth", up=True, carrier=True)
    cloud.run(0.5)
    assert port.status == "ACTIVE"


def test_status_knows_the_ports_of_a_loop_with_steps_of_its_own(cloud, monkeypatch):
    monkeypatch.setattr(foreign, "is_known_loop", lambda _: False)
    ports = cloud.boot(3)
    cloud.run(5)
    cloud.server.update(ports[0], is_enabled=False)
    cloud.kernel.delete(ports[1].device)
    cloud.run(30)

    assert cloud.status()["states"] == {"active": 1, "disabled": 1}
    cloud.assert_all_is_right()


def test_the_start_ends_though_its_only_tap_is_re_created_after_a_failure(cloud):
    (port,) = cloud.boot()
    cloud.run(10)
    cloud.server.fails["groups"] = 1
    cloud.restart()
    cloud.run(0.3)
    cloud.kernel.delete(port.device)
    cloud.kernel.plug(port)
    cloud.run(10)

    assert cloud.server.events[port.device] == ["plugged", "unplugged", "plugged"]
    cloud.assert_all_is_right()


@pytest.mark.parametrize("meanwhile", ["nothing", "a tap comes", "a tap goes"])
def test_a_revoked_rule_never_comes_back_while_ip6tables_fails(cloud, vms, monkeypatch, meanwhile):
    netfilter, allowed = cloud.kernel.netfilter, []
    load = netfilter.load

    def load_only_ipv4(program, *what, **how):
        if program == "ip6tables":
            raise RuntimeError("ip6tables-restore has failed")
        load(program, *what, **how)
        allowed.append(cloud.allows(vms[0], 22))

    with monkeypatch.context() as patches:
        patches.setattr(netfilter, "load", load_only_ipv4)
        cloud.server.set_rules("web", [HTTP])
        if meanwhile == "a tap comes":
            cloud.boot(groups=["db"])
        elif meanwhile == "a tap goes":
            cloud.kernel.delete(vms[1].device)
        cloud.run(60)
    cloud.run(30)

    assert True not in allowed[allowed.index(False) :]
    assert (vms[0].address, "tcp", None) in cloud.kernel.cuts
    cloud.assert_all_is_right()


@pytest.mark.parametrize("has_ipsets", [True, False])
def test_a_member_that_left_during_failed_updates_has_its_connections_cut(
    cloud, option, has_ipsets
):
    option("enable_ipset", has_ipsets)
    cloud.restart()
    cloud.server.set_rules("db", [(3306, "web")])
    cloud.server.add(member := Port(99, "net1", ["web"]))
    (port,) = cloud.boot(groups=["db"])
    cloud.run(5)
    cloud.kernel.fails["iptables"] = 3
    cloud.server.delete(member)
    cloud.run(20)

    assert (port.address, None, member.address) in cloud.kernel.cuts


def test_a_departed_member_goes_within_seconds_of_the_end_of_ipsets_failures(cloud, monkeypatch):
    cloud.server.set_rules("db", [(3306, "web")])
    cloud.server.add(member := Port(99, "net1", ["web"]))
    cloud.boot(groups=["db"])
    cloud.run(5)
    with monkeypatch.context() as patches:
        patches.setattr(cloud.kernel.netfilter, "_ipset", None)
        cloud.server.delete(member)
        cloud.run(20)
    cloud.run(6)

    assert member.address not in cloud.kernel.netfilter.sets["NIPv4web"]


def test_a_group_that_came_and_went_during_failed_updates_has_its_connections_cut(cloud, vms):
    cloud.kernel.fails["iptables"] = 10**6
    for groups in (["web", "db"], ["web"]):
        cloud.server.update(vms[0], groups=groups)
        cloud.run(5)
    cloud.kernel.fails.clear()
    cloud.run(5)

    assert (vms[0].address, None, None) in cloud.kernel.cuts


def test_iptables_failing_at_the_start_parks_no_port(cloud, ports):
    cloud.restart()
    cloud.kernel.fails["iptables"] = 10**6
    cloud.run(60)
    assert not cloud.heartbeat()["parked_devices"]

    cloud.kernel.fails.clear()
    cloud.run(10)
    cloud.assert_all_is_right()


def test_a_revoked_rule_is_taken_out_by_a_repair_if_only_neutrons_updates_fail(cloud, vms):
    cloud.run(30)
    cloud.kernel.apply = None
    cloud.kernel.netfilter.read = lambda: ({}, False)  # or trying the rules would cause a look
    cloud.server.set_rules("web", [HTTP])
    cloud.run(15)

    assert not cloud.allows(vms[0], 22)

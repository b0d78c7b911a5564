"""Lost messages, and forwarding entries. All times are those of a fake clock."""

import copy

import pytest

from tests.model.host import Manager
from tests.model.server import FLOODING, Port
from tests.model.test_repairs import VXLAN, boot_on, repairs


def entries(cloud):
    return cloud.kernel.forwarding[cloud.kernel.links[VXLAN].ifindex]


def neighbours(cloud):
    return cloud.kernel.neighbours[cloud.kernel.links[VXLAN].ifindex]


@pytest.fixture(autouse=True)
def arp_responder(option):
    option("arp_responder", True, "VXLAN")


def test_a_reconnect_that_lost_nothing_changes_nothing(cloud, ports):
    cloud.server.update(ports[0], is_enabled=False)
    cloud.boot(owner="network:dhcp")
    cloud.run(10)
    cloud.server.calls.clear()
    before = copy.deepcopy((cloud.server.events, cloud.kernel.netfilter.writes))
    cloud.kernel.rewritten = 0
    cloud.lose_messages(lambda: None)
    cloud.run(60)

    assert (cloud.server.events, cloud.kernel.netfilter.writes) == before
    assert cloud.server.calls == {"read": 2, "groups": 1, "up": 1} and not cloud.kernel.rewritten


def test_only_what_differs_enters_the_pipeline(cloud, ports):
    def changes():
        cloud.server.set_rules("web", [])
        cloud.server.update(ports[3], is_enabled=False)
        cloud.server.update(ports[4], shared_addresses=["10.7.0.1"])
        cloud.server.update(ports[5], groups=["db"])
        cloud.server.add_far_port(201, host="198.51.100.3")

    cloud.boot(88)
    cloud.run(60)
    cloud.server.calls.clear()
    cloud.server.events.clear()
    cloud.lose_messages(changes)
    cloud.run(22)

    cloud.assert_all_is_right()
    assert (ports[0].address, "tcp", None) in cloud.kernel.cuts
    assert cloud.server.events.keys() == {ports[3].device, ports[4].device}
    assert sum(cloud.server.calls.values()) <= 13


def test_a_lost_update_waits_while_the_operator_holds_the_uplink(cloud):
    kept, disabled, kernel = boot_on(cloud, "flat"), boot_on(cloud, "flat"), cloud.kernel

    def changes():
        cloud.server.set_mtu("flat", 1300)
        cloud.server.update(disabled, is_enabled=False)

    kernel.add("theirs", "bridge", up=True)
    kernel.set("eth1", master="theirs")
    cloud.lose_messages(changes)
    cloud.run(60)
    assert kernel.master_of("eth1") == "theirs" and not kernel.links[disabled.device].up

    kernel.set("eth1", master="brqflat")
    cloud.run(5)
    assert kernel.links[kept.device].mtu == 1300 and disabled.status == "DOWN"


@pytest.mark.parametrize("lost", ["asking", "fetching", "reporting"])
@pytest.mark.parametrize("busy", [1, 12])
def test_calls_that_rabbitmq_has_lost_do_not_keep_a_revoked_rule(cloud, ports, lost, busy):
    cloud.server.set_rules("db", [(3306, None)])
    (alone,) = cloud.boot(groups=["db"])
    cloud.run(10)
    cloud.calls.delay = lambda call: 100 if call.what.startswith(lost) else 0.02
    for port in [alone, *ports][:busy]:
        cloud.server.update(port)
        cloud.run(3)
    cloud.calls.delay = lambda call: 0.02
    cloud.lose_messages(lambda: cloud.server.set_rules("db", []))
    assert cloud.allows(alone, 3306)
    cloud.run(25)

    assert not cloud.allows(alone, 3306)
    cloud.run(250)
    cloud.assert_all_is_right()


def test_a_catch_up_that_gets_no_answer_holds_up_no_port(cloud, ports):
    cloud.calls.delay = lambda call: 100 if call.what.startswith("reading") else 0.02
    cloud.lose_messages(lambda: None)
    while not cloud.server.calls:
        cloud.run(0.1)
    (new,) = cloud.boot()
    cloud.run(1)

    assert new.status == "ACTIVE"


def test_a_catch_up_that_fails_is_named_and_tried_again(cloud, ports):
    cloud.server.fails["read"] = 3
    cloud.lose_messages(lambda: cloud.server.update(ports[0], is_enabled=False))
    cloud.run(20)
    assert "catching up" in cloud.damage()

    cloud.run(60)
    cloud.assert_all_is_right()


def test_a_port_whose_tap_goes_while_it_asks_for_the_table_ends_down(cloud):
    def delay(call):
        if "forwarding table" in call.what and port.device in cloud.kernel.links:
            cloud.kernel.delete(port.device)
            return 2
        return 0.02

    port, cloud.calls.delay = boot_on(cloud, "net1"), delay
    cloud.lose_messages(lambda: None)
    cloud.run(40)

    assert port.status == "DOWN" and port.device not in cloud.kernel.links


def test_a_port_that_is_migrating_is_not_reported_for_the_tables_sake(cloud):
    boot_on(cloud, "net1").profile = {"migrating_to": "there"}
    cloud.server.calls.clear()
    cloud.lose_messages(lambda: None)
    cloud.run(40)

    assert cloud.server.calls.keys() == {"read", "groups"}


def test_hosts_that_reconnect_together_do_not_call_together(cloud, ports):
    waits = set()
    for _ in range(20):
        cloud.server.calls.clear()
        cloud.lose_messages(lambda: None)
        since = cloud.clock.now
        while not cloud.server.calls:
            cloud.run(1)
        waits.add(round(cloud.clock.now - since))
        cloud.run(5)

    assert len(waits) > 5 and max(waits) < 20


@pytest.mark.parametrize("deaf", ["restart", "lose_messages"])
def test_no_entry_is_removed_on_a_guess_and_no_far_port_is_read(cloud, ports, deaf):
    gone = cloud.server.add_far_port(201, host="198.51.100.3")
    cloud.run(1)
    neighbours(cloud)["10.7.0.1"] = cloud.server.far_ports[0].mac  # an operator's, for a pair
    entries(cloud).update({("00:1b:21:00:00:01", "10.8.0.7"), (FLOODING[0], "10.8.0.7")})
    before = set(entries(cloud)), dict(neighbours(cloud))
    getattr(cloud, deaf)(lambda: cloud.server.delete_far_port(gone))
    cloud.run(100)

    assert (entries(cloud), neighbours(cloud)) == before
    assert cloud.server.calls["read"] == (0 if deaf == "restart" else 2)


def test_an_entry_comes_back_only_if_it_was_named_since_the_reconnect(cloud, ports):
    before = set(entries(cloud)), dict(neighbours(cloud))
    gone = cloud.server.add_far_port(201, host="198.51.100.3")
    cloud.run(1)
    cloud.lose_messages(lambda: cloud.server.delete_far_port(gone))
    cloud.run(30)
    entries(cloud).clear()
    neighbours(cloud).clear()
    cloud.run(27)

    assert (entries(cloud), neighbours(cloud)) == before


@pytest.mark.parametrize("deaf", ["restart", "lose_messages"])
@pytest.mark.parametrize("owner", ["compute:nova", "network:ha_router_replicated_interface"])
def test_the_entries_of_a_port_that_is_now_here_go_unless_it_is_a_routers(
    cloud, ports, deaf, owner
):
    far = cloud.server.add_far_port(next(cloud.numbers))
    cloud.run(1)
    getattr(cloud, deaf)(lambda: cloud.server.delete_far_port(far))
    cloud.server.add(here := Port(far.number, "net1", ["web"], owner))
    cloud.kernel.plug(here)
    cloud.run(30)

    stays = owner != "compute:nova"
    assert ((far.mac, far.host) in entries(cloud)) == (far.address in neighbours(cloud)) == stays


def test_an_entry_that_the_server_has_named_stays_though_its_port_has_a_tap_here(cloud, ports):
    far = cloud.server.add_far_port(ports[0].number)
    cloud.run(60)

    assert (far.mac, far.host) in entries(cloud)


def test_an_old_networks_entries_go_once_its_vni_is_anothers(cloud, ports):
    theirs = "00:1b:21:00:00:01", "10.8.0.7"
    entries(cloud).add(theirs)
    cloud.lose_messages(lambda: cloud.server.delete_network("net1"))
    cloud.server.add_network("net3", 1)
    far = cloud.server.add_far_port(201, "net3", "198.51.100.3")
    cloud.boot(network="net3")
    cloud.run(30)

    assert entries(cloud) == {theirs, (far.mac, far.host), (FLOODING[0], far.host)}
    assert neighbours(cloud) == {far.address: far.mac}


def test_an_ipv6_neighbour_that_the_kernel_refuses_affects_only_itself(
    cloud, ports, monkeypatch, caplog
):
    def add(manager, mac, address, vxlan):
        if ":" in address:
            raise OSError("IPv6 is disabled on this device")
        stock(manager, mac, address, vxlan)

    stock = Manager.add_fdb_ip_entry
    monkeypatch.setattr(Manager, "add_fdb_ip_entry", add)
    macs = [f"fa:16:3e:00:01:0{n}" for n in range(2)]
    table = [(mac, f"{net}{n}") for n, mac in enumerate(macs) for net in ("fd00::1", "10.0.1.")]
    for _ in range(2):
        cloud.kernel.rewritten = 0
        cloud.server.send("add_fdb_entries", fdb_entries={"net1": {"ports": {"10.8.0.7": table}}})
        cloud.run(60)

    assert neighbours(cloud).keys() == {"10.0.0.200", "10.0.1.0", "10.0.1.1"}
    assert not (repairs(caplog) or cloud.damage() or cloud.kernel.rewritten)


def test_deleted_entries_come_back_without_the_server(cloud, ports):
    before = set(entries(cloud)), dict(neighbours(cloud))
    entries(cloud).clear()
    neighbours(cloud).clear()
    cloud.run(27)

    assert (entries(cloud), neighbours(cloud)) == before and not cloud.server.calls


@pytest.mark.parametrize(
    "odd",
    [
        {"shared_addresses": ["2001:db8::/ffff:ffff::", "10.7.0.0/0.0.0.255"]},
        {"network_policy": "slow"},
    ],
)
def test_an_odd_port_neither_stops_the_catch_up_nor_is_taken_for_changed(cloud, ports, odd):
    cloud.boot(groups=["db"], **odd)
    cloud.run(5)
    cloud.server.events.clear()
    cloud.lose_messages(lambda: cloud.server.update(ports[0], is_enabled=False))
    cloud.run(30)

    assert cloud.server.events.keys() == {ports[0].device} and not cloud.damage()


def test_a_catch_up_that_fell_into_a_time_without_repair_is_named_and_made_later(cloud, ports):
    cloud.set_repair(False)
    cloud.lose_messages(lambda: cloud.server.set_rules("web", []))
    cloud.run(600)
    assert "once repair is on" in cloud.status()["why"] and not cloud.server.calls

    cloud.set_repair(True)
    cloud.run(10)
    assert not cloud.allows(ports[0], 22) and not cloud.damage()


def test_a_catch_up_that_waits_for_an_answer_is_named(cloud, ports):
    cloud.calls.delay = lambda call: 30 if call.what.startswith("reading") else 0.02
    cloud.lose_messages(lambda: None)
    for _ in range(10):
        cloud.run(10)
        assert "is catching up" in cloud.damage()["catching up"]

    cloud.run(60)
    assert not cloud.damage()


def test_a_network_whose_table_cannot_be_had_keeps_no_other_from_its_own(cloud, ports):
    boot_on(cloud, "net2")
    cloud.lose_messages(lambda: cloud.server.add_far_port(201, "net2"))
    cloud.server.fails["up"] = 1
    while cloud.server.fails["up"]:
        cloud.run(0.1)
    cloud.run(1)

    assert cloud.kernel.forwarding[cloud.kernel.links["vxlan-2"].ifindex]
    assert "catching up fails" in cloud.damage()["catching up"]

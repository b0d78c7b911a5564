"""Lost messages, and forwarding entries. All times are those of a fake clock."""

import copy
import itertools
import random

import pytest

from tests.model.server import FLOODING
from tests.model.test_repairs import VXLAN, boot_on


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


@pytest.mark.parametrize("while_it_is", ["stopped", "away"])
def test_the_entries_of_a_far_port_that_went_unheard_go(cloud, ports, while_it_is):
    before = set(entries(cloud)), dict(neighbours(cloud))
    gone = [cloud.server.add_far_port(n, host=f"198.51.100.{n - 199}") for n in (201, 202)]
    cloud.run(1)
    deaf = cloud.restart if while_it_is == "stopped" else cloud.lose_messages
    deaf(lambda: [*map(cloud.server.delete_far_port, gone)])
    cloud.run(30)

    assert (entries(cloud), neighbours(cloud)) == before


def test_deleted_entries_come_back_without_the_server(cloud, ports):
    before = set(entries(cloud)), dict(neighbours(cloud))
    entries(cloud).clear()
    neighbours(cloud).clear()
    cloud.run(27)

    assert (entries(cloud), neighbours(cloud)) == before and not cloud.server.calls


def test_an_operators_static_entries_stay(cloud, ports):
    theirs = {("00:1b:21:00:00:01", "198.51.100.77"), (FLOODING[0], "198.51.100.77")}
    entries(cloud).update(theirs)
    cloud.lose_messages(lambda: None)
    cloud.run(60)
    cloud.restart()
    cloud.run(60)

    assert entries(cloud) > theirs


@pytest.mark.parametrize("seed", range(25))
def test_a_live_entry_is_never_removed_whatever_the_order_of_messages(cloud, ports, seed):
    """Messages are late, lost and out of order, and far ports are in BUILD for long."""
    chance, server, kernel = random.Random(seed), cloud.server, cloud.kernel
    numbers, change_entry, removed = itertools.count(100), kernel._change_entry, []

    def send(rpc, **arguments):
        def deliver(loop=cloud.loop):
            if loop is cloud.loop:
                getattr(loop.rpc_callbacks, rpc)(None, **copy.deepcopy(arguments))

        if cloud.loop and cloud.is_connected and chance.random() < 0.8:
            cloud.calls.after(chance.choice([0.01, 1, 8, 20]), deliver)

    def checked(kind, verb, key, *words):
        live = [port for port in server.far_ports if port.number in older]
        names = {(FLOODING[0], p.host) for p in live} | {(p.mac, p.host) for p in live}
        names |= {(port.address, port.mac) for port in live}
        if verb == "del":
            removed.append((key, words[-1] if kind == "fdb" else words[1]) not in names)
        change_entry(kind, verb, key, *words)

    server.send, kernel._change_entry, older = send, checked, {200}
    cloud.calls.delay = lambda call: chance.choice([0.01, 0.5])
    for _ in range(12):
        # A port that is newer than the server's answer is not known yet, under any agent.
        new = [
            server.add_far_port(next(numbers), host=f"10.8.0.{chance.randrange(4)}") for _ in "ab"
        ]
        cloud.run(1.1)
        older.update(port.number for port in new)
        server.set_far_status(chance.choice(server.far_ports), chance.choice(["BUILD", "ACTIVE"]))
        deaf = chance.choice([cloud.restart, cloud.lose_messages])
        deaf(lambda: server.delete_far_port(chance.choice(server.far_ports)))
        cloud.run(chance.choice([2, 10, 30]))
    cloud.run(60)

    assert removed and all(removed)

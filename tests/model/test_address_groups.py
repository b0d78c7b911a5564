"""Address groups, whose changes come only to an agent that subscribes to them."""

import threading
from unittest import mock

import pytest

from scanner.neutron.catchup import addressgroups

STAYS, LEAVES = "203.0.113.200", "203.0.113.0/25"


class Pushes:
    def __init__(self, cloud):
        self.cloud, self.listeners, self.server = cloud, [], mock.Mock()
        self.before_listening = lambda: None

    def listen(self, hear):
        self.before_listening()
        self.listeners.append(hear)
        return [self.server]

    def remove_an_address(self, is_lost=False):
        self.cloud.server.address_groups["office"].discard(LEAVES)
        for hear in () if is_lost else self.listeners:
            hear(["office"])


@pytest.fixture
def pushes(cloud, ports, monkeypatch):
    pushes = Pushes(cloud)
    monkeypatch.setattr(addressgroups, "_listen", pushes.listen)
    cloud.server.address_groups["office"] = {f"{STAYS}/32", LEAVES}
    cloud.server.set_rules("db", [(3306, "office")])
    return pushes


@pytest.fixture
def user(cloud, pushes):
    (port,) = cloud.boot(groups=["db"])
    cloud.run(15)
    cloud.server.calls.clear()
    return port


def admitted(cloud):
    return cloud.kernel.netfilter.sets["NIPv4office"]


def test_a_host_whose_rules_name_no_address_group_does_not_subscribe(cloud, pushes):
    cloud.run(100)

    assert not pushes.listeners


def test_nothing_is_asked_until_a_group_of_this_host_changes(cloud, pushes, user):
    (hear,) = pushes.listeners
    hear(["another project's"])
    cloud.run(300)

    assert not cloud.server.calls and len(pushes.listeners) == 1


@pytest.mark.parametrize("is_repair_on", [True, False])
def test_an_address_that_leaves_is_shut_out(cloud, pushes, user, is_repair_on):
    cloud.set_repair(is_repair_on)
    pushes.remove_an_address()
    cloud.run(5)

    assert admitted(cloud) == {STAYS}
    if is_repair_on:
        assert cloud.kernel.checked_flows == [user.address]


def test_a_change_just_before_the_subscription_bites(cloud, pushes):
    pushes.before_listening = pushes.remove_an_address
    cloud.boot(groups=["db"])
    cloud.run(10)

    assert pushes.listeners and admitted(cloud) == {STAYS}


def test_a_push_that_overtakes_a_new_users_answer_bites(cloud, pushes, user, monkeypatch):
    cloud.kernel.delete(user.device)
    cloud.run(15)
    ask = cloud.server.security_group_info_for_devices

    def answer_late(*question):
        monkeypatch.setattr(cloud.server, "security_group_info_for_devices", ask)
        answer = ask(*question)
        pushes.remove_an_address()
        cloud.loop._scanner_daemon._upkeep.check()
        return answer

    monkeypatch.setattr(cloud.server, "security_group_info_for_devices", answer_late)
    cloud.kernel.plug(user)
    cloud.run(5)

    assert admitted(cloud) == {STAYS}


def test_a_push_that_is_lost_as_only_its_listener_reconnects_is_made_up_for(cloud, pushes, user):
    pushes.remove_an_address(is_lost=True)
    pushes.server.listener._poll_style_listener.conn.connection.channel = object()
    cloud.run(30)

    assert admitted(cloud) == {STAYS}


def test_the_listener_stops_beside_neutrons_own_and_a_new_start_has_one_too(cloud, pushes, user):
    both = threading.Barrier(2, timeout=30)
    pushes.server.stop.side_effect = cloud.loop.connection.close.side_effect = both.wait
    cloud.loop.stop()
    cloud.run(30)
    assert pushes.server.wait.called and len(pushes.listeners) == 1

    cloud.loop.connection = mock.Mock(servers=[])
    cloud.run(30)
    assert len(pushes.listeners) == 2


def test_a_subscription_that_a_stop_has_overtaken_is_ended(cloud, pushes):
    pushes.before_listening = cloud.loop.stop
    cloud.boot(groups=["db"])
    cloud.run(15)

    assert pushes.server.mock_calls == [mock.call.stop(), mock.call.wait()]


def test_changes_bite_while_the_subscription_fails(cloud, pushes, caplog):
    pushes.before_listening = mock.Mock(side_effect=OSError("access refused"))
    (port,) = cloud.boot(groups=["db"])
    cloud.run(15)
    pushes.remove_an_address()
    cloud.run(30)
    assert admitted(cloud) == {STAYS} and port.status == "ACTIVE"
    assert "Cannot subscribe to address groups, so they are read: access refused" in caplog.text

    pushes.before_listening = lambda: None
    cloud.run(30)
    assert len(pushes.listeners) == 1


def test_changes_bite_while_the_subscription_hangs(cloud, pushes, monkeypatch):
    start = mock.Mock(side_effect=lambda name, job: next(job))  # its call is never answered
    monkeypatch.setattr(cloud.loop._scanner_daemon._upkeep.jobs, "start", start)
    cloud.boot(groups=["db"])
    cloud.run(15)
    pushes.remove_an_address()
    cloud.run(30)

    assert admitted(cloud) == {STAYS}
    assert sum("subscribing" in call.args[0] for call in start.mock_calls) == 1


def test_with_repair_off_a_change_to_a_group_undoes_no_block(cloud, pushes):
    block = "-s 203.0.113.66/32 -j DROP"
    cloud.boot(groups=["db"])
    cloud.run(15)
    cloud.set_repair(False)
    cloud.kernel.netfilter.change("iptables", "filter", f"-I FORWARD {block}")
    pushes.remove_an_address()
    cloud.run(5)

    assert admitted(cloud) == {STAYS}
    assert cloud.kernel.netfilter.tables["iptables"]["filter"]["FORWARD"][0] == block

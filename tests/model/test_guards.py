"""Guards that matter only when two things happen at once, or when a message is lost."""

import pytest

from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.table import Step
from tests.model.server import Port


@pytest.mark.parametrize("status", ["DOWN", "BUILD"])
def test_a_port_whose_status_was_reset_during_an_outage_is_active_again(cloud, ports, status):
    (port,) = cloud.boot(network="flat")  # no table of l2population has it fetched again
    cloud.run(5)

    cloud.lose_messages(lambda: cloud.server.set_status(port, status))
    cloud.run(30)

    cloud.assert_all_is_right()


def test_a_pair_that_was_taken_away_during_an_outage_is_no_longer_a_source(cloud):
    (port,) = cloud.boot(shared_addresses=["10.8.0.8"])
    cloud.run(5)
    assert any("-s 10.8.0.8" in rule for rule in cloud.kernel.rules())

    cloud.lose_messages(lambda: cloud.server.update(port, shared_addresses=[]))
    cloud.run(30)

    cloud.assert_all_is_right()


def test_a_member_that_leaves_while_a_port_waits_for_its_first_filters_is_not_admitted(cloud):
    cloud.server.set_rules("db", [(5432, "web")])
    leaving, staying = cloud.boot(2)
    database = Port(50, "net1", ["db"])
    cloud.server.add(database)
    cloud.run(5)
    cloud.calls.delay = lambda call: 2 if call.what.startswith("asking") else 0.01

    cloud.kernel.plug(database)
    cloud.run(3)  # the answer is on its way
    cloud.server.delete(leaving)
    cloud.run(30)

    assert cloud.kernel.netfilter.sets["NIPv4web"] == {staying.address}


def test_all_tables_are_read_again_when_notices_were_lost(cloud, ports, monkeypatch):
    netfilter = cloud.kernel.netfilter
    netfilter.flush("iptables")
    netfilter.read()

    with monkeypatch.context() as overflow:
        overflow.setattr(netfilter, "read", lambda: ({}, True))
        cloud.run(1)
    cloud.run(20)

    cloud.assert_all_is_right()


def test_a_tap_that_returns_just_as_it_is_to_lose_its_filters_keeps_them(cloud, ports, monkeypatch):
    port, take, is_in_force = ports[0], Backlog.take, []

    def take_and_plug(backlog, size_of):
        taken = take(backlog, size_of)
        if taken and taken[0] is Step.UNFILTER:
            cloud.kernel.plug(port)
        for program in ("iptables", "ebtables") if port.device in cloud.kernel.links else ():
            is_in_force.append(port.device in str(cloud.kernel.rules(program)))
        return taken

    monkeypatch.setattr(Backlog, "take", take_and_plug)
    cloud.kernel.delete(port.device)
    cloud.run(30)

    assert set(is_in_force) == {True}
    cloud.assert_all_is_right()

"""On a full host each area takes its time, and no port should wait for them all."""

import threading

import pytest

from scanner.neutron.host import tables
from tests.model.test_firewall import ACCEPT_ALL, chain_of


@pytest.fixture
def looked(cloud, ports, monkeypatch):
    """The areas that were looked at. From now on each takes 0.3 s."""
    survey, areas = cloud.loop._scanner_daemon._upkeep.survey, []
    look = survey.look

    def look_slowly(area, *more):
        areas.append(area)
        cloud.clock.now += 0.3
        return look(area, *more)

    monkeypatch.setattr(survey, "look", look_slowly)
    return areas


def test_the_timers_look_at_one_slow_area_in_a_pass(cloud, looked):
    cloud.clock.now += 60
    cloud.loop._scanner_daemon._upkeep.check()

    assert len(looked) == 1


def test_a_flood_of_notices_puts_a_look_off_for_one_pass_only(cloud, looked, monkeypatch):
    upkeep = cloud.loop._scanner_daemon._upkeep

    def hear_slowly():
        cloud.clock.now += 0.2
        return set()

    monkeypatch.setattr(upkeep.survey, "hear_notices", hear_slowly)
    cloud.clock.now += 60
    for count in (0, 1, 1, 2):
        upkeep.check()
        assert len(looked) == count


def test_the_routine_checks_do_not_follow_a_slow_look_in_its_pass(cloud, looked, monkeypatch):
    daemon, checked = cloud.loop._scanner_daemon, []
    monkeypatch.setattr(daemon._status._checker, "check", lambda: checked.append(len(looked)))
    cloud.clock.now += 60
    daemon.make_pass()
    assert looked and not checked

    cloud.run(10)
    assert checked


def test_status_is_answered_after_every_area_with_a_turn_for_the_ports_between(cloud, looked):
    daemon = cloud.loop._scanner_daemon
    service, areas = daemon._status, list(daemon._upkeep.survey.found)
    service._askers.append(asker := threading.Event())
    for count in range(1, len(areas) + 1):
        service.check()
        assert looked == areas[:count] and not asker.is_set()
        assert min(service.due_times()) <= cloud.clock.now

    cloud.run(5)
    assert asker.is_set() and not service.due_times()


@pytest.mark.parametrize(("new_ports", "is_behind"), [(0, True), (40, False)])
def test_an_answer_without_a_look_says_so_unless_a_burst_is_the_cause(
    cloud, ports, monkeypatch, new_ports, is_behind
):
    monkeypatch.setattr("scanner.neutron.status.service._LONGEST_WAIT", 0)
    monkeypatch.setattr("scanner.neutron.status.service._WAIT_IN_A_BURST", 0)
    daemon = cloud.loop._scanner_daemon
    cloud.run(5)
    daemon._backlog.add_updates([f"tap{number}" for number in range(new_ports)])

    assert daemon._status.answer({"ask": "status"})["is_behind"] is is_behind
    daemon._status.check()
    assert not daemon._status.answer({"ask": "status"})["is_behind"]


@pytest.fixture
def listings(cloud, ports, monkeypatch):
    """The listings that have been started on a thread. A listing of iptables has been slow."""
    started = []
    monkeypatch.setattr(tables, "start_thread", lambda run, _: started.append(run))
    monkeypatch.setattr(tables, "_QUICK_LISTING", -1)
    cloud.kernel.netfilter.commands.clear()
    return started


def open_up(cloud, port):
    netfilter = cloud.kernel.netfilter
    netfilter.change("iptables", "filter", f"-I {chain_of(netfilter, port)} {ACCEPT_ALL}")


def is_open(cloud, port):
    netfilter = cloud.kernel.netfilter
    return ACCEPT_ALL in netfilter.tables["iptables"]["filter"][chain_of(netfilter, port)]


def test_a_slow_listing_runs_beside_the_loop_and_its_look_follows(cloud, ports, listings):
    open_up(cloud, ports[0])
    cloud.run(1)
    assert len(listings) == 1 and not cloud.kernel.netfilter.commands

    listings.pop()()
    cloud.set_repair(False)
    cloud.run(0.1)
    assert cloud.kernel.netfilter.commands == [["iptables-save"]] and "iptables" in cloud.damage()
    cloud.set_repair(True)


def test_a_listing_is_not_taken_after_a_later_change_and_its_look_waits_only_once(
    cloud, ports, listings
):
    open_up(cloud, ports[0])
    cloud.run(1)
    listings.pop()()
    open_up(cloud, ports[1])
    cloud.run(1)

    assert not (listings or is_open(cloud, ports[0]) or is_open(cloud, ports[1]))


@pytest.mark.parametrize(
    ("program", "table", "chain", "is_beside_the_loop"),
    [("ebtables", "nat", "PREROUTING", True), ("iptables", "filter", "INPUT", False)],
)
def test_only_a_chain_that_no_tap_changes_makes_a_busy_writer(
    cloud, ports, listings, program, table, chain, is_beside_the_loop
):
    cloud.kernel.netfilter.change(program, table, f"-A {chain} -i eth9 -j DROP")
    open_up(cloud, ports[0])
    cloud.run(0.9)

    assert is_open(cloud, ports[0]) == bool(listings) == is_beside_the_loop

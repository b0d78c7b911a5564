"""The batch runner, through the mixin. All times are those of a fake clock."""

import contextlib
from unittest import mock

import pytest

from scanner import DeviceInfo
from scanner.neutron import ScannerLoopMixin, faults, loop, patches, rpcs
from tests.unit.neutron.agent import Agent

SET_UP = ["filter", "details", "plug", "up"]
DOWN = ["down", "forget"]


@pytest.fixture(params=[1, 4], ids=["one RPC", "four RPCs"])
def agent(request, clock, monkeypatch):
    """It runs the devices "a" and "b". A call is made at once, and its answer is taken later."""
    agent = Agent(clock)
    agent.daemon.runner.rpcs.most = request.param
    monkeypatch.setattr(faults, "this_host", lambda: "host")
    monkeypatch.setattr(patches, "callback_registry", lambda: agent)
    monkeypatch.setattr(rpcs, "start_thread", lambda call: call())
    agent.create("a", "b")
    agent.run(10)
    agent.calls.clear()
    return agent


def names(count):
    return [f"tap{number:03}" for number in range(count)]


def test_the_mixin_lists_what_it_overrides():
    methods = {name for name, value in vars(ScannerLoopMixin).items() if callable(value)}

    assert methods == set(loop.OVERRIDES)


def test_a_new_device_is_set_up_once(agent):
    agent.create("new")
    agent.run(100)

    assert [(step, device) for step, device, _ in agent.calls] == [(s, "new") for s in SET_UP]


def test_a_re_created_device_is_reported_down_and_forgotten_by_extensions_first(agent):
    agent.create("a")
    agent.run(100)

    assert agent.steps("a") == DOWN + SET_UP


def test_a_direct_call_reports_a_re_created_device_down_too(agent):
    info = DeviceInfo(added=set(), updated={"a"}, removed={"b"})
    info.replugged = {"a"}

    assert not agent.loop.process_network_devices(info)
    assert agent.steps("a") == DOWN + SET_UP
    assert agent.steps("b") == ["unfilter", *DOWN, "unprotect"]


@pytest.mark.parametrize("away", [0.5, 5])
def test_a_device_that_is_away_in_a_rebuild_is_down_at_once_and_keeps_its_filters(agent, away):
    del agent.devices["a"]
    agent.run(away)
    assert agent.steps("a") == DOWN

    agent.create("a")
    agent.run(100)
    assert agent.steps("a") == DOWN + SET_UP


def test_a_device_that_stays_away_loses_its_filters_and_is_not_refiltered(agent):
    del agent.devices["a"]
    agent.run(1)
    agent.hooks["unfilter"] = lambda _: agent.do("filter", *agent.devices_to_refilter)
    agent.hooks["filter"] = lambda _: agent.devices_to_refilter.add("a")
    agent.clock.now += 10
    agent.devices_to_refilter.add("b")
    agent.daemon.make_pass()

    assert agent.steps("a") == [*DOWN, "unfilter", "unprotect"]


@pytest.mark.parametrize("step", ["down", "forget"])
def test_a_removal_that_cannot_be_reported_still_loses_its_filters(agent, step):
    agent.fail(step, ["a"])
    del agent.devices["a"]
    agent.run(100)

    assert agent.steps("a").count("unfilter") == agent.steps("a").count("unprotect") == 1
    assert list(agent.heartbeat()["scanner_parked"]) == ["a"]


@pytest.mark.parametrize("step", ["unfilter", "unprotect"])
def test_filters_that_will_not_come_off_are_retried_alone(agent, step):
    agent.fail(step, ["a"])
    agent.devices.clear()
    agent.run(100)

    assert list(agent.heartbeat()["scanner_parked"]) == ["a"]
    assert agent.steps("b")[-1] == "unprotect" and agent.steps("a").count("down") == 1


def test_an_extension_that_fails_on_the_old_link_does_not_keep_the_new_one_unwired(agent):
    agent.fail("forget")
    agent.create("a")
    agent.run(100)

    assert agent.steps("a") == DOWN + SET_UP


def test_a_device_that_goes_during_its_batch_has_no_details_fetched(agent):
    agent.hooks["filter"] = lambda device: agent.devices.pop(device, None)
    agent.updated_devices.add("a")
    agent.run(1)

    assert agent.steps("a") == ["filter", *DOWN]


def test_a_plug_that_returns_false_is_retried_and_parked(agent):
    agent.hooks["plug"] = lambda device: False
    agent.create("new")
    agent.run(60)

    assert agent.steps("new") == SET_UP[:-1] * 5
    assert "plug_interface returned False" in agent.heartbeat()["scanner_parked"]["new"]


@pytest.mark.parametrize("step", SET_UP)
@pytest.mark.parametrize("count", [4, 200])
@pytest.mark.parametrize("failing_for", [1, 20, 120])
def test_however_many_ports_fail_the_others_are_served_within_five_seconds(
    agent, clock, step, count, failing_for
):
    agent.fail(step, names(count))
    agent.create(*names(count))
    agent.run(failing_for)
    since = clock.now
    agent.create("new")
    agent.updated_devices.add("a")
    del agent.devices["b"]
    agent.run(5)

    for served in [("up", "new"), ("up", "a"), ("down", "b")]:
        assert agent.times(*served)[0] - since < 2  # the batch under way may take 3 s more
    assert len(agent.times("up", "a")) == 1, "a sync"


@pytest.mark.parametrize("step", ["details", "up"])
def test_a_port_that_the_server_refuses_is_retried_at_a_bounded_rate(agent, step):
    agent.fail(step, ["new"])
    agent.create("new")
    agent.run(1000)

    assert 150 < len(agent.times(step, "new")) < 1000 / 5 + 3
    assert agent.steps("a") == [] and agent.heartbeat()["scanner_parked"] == {"new": "no luck"}


@pytest.mark.parametrize(
    "broken",
    [["up"], ["details"], ["filter"], ["plug", "unprotect"]],
    ids=["cannot write", "cannot read", "firewall", "ebtables"],
)
@pytest.mark.parametrize("count", [1, 3, 20])
@pytest.mark.parametrize("lasting", [3, 50, 200])
def test_every_port_is_active_within_fifteen_seconds_of_an_outages_end(
    agent, clock, broken, count, lasting
):
    for step in broken:
        agent.fail(step)
    agent.create(*names(count))
    agent.run(lasting)
    agent.hooks.clear()
    agent.calls.clear()
    agent.run(15)
    late = [device for device in names(count) if not agent.times("up", device)]

    assert late == [] and agent.heartbeat()["parked_devices"] == 0


def test_an_outage_costs_few_calls_parks_nobody_and_ends_in_a_sync(agent):
    agent.fail("details")
    agent.create(*names(200))
    agent.run(100)

    assert sum(step == "details" for step, *_ in agent.calls) < 50
    assert agent.heartbeat()["parked_devices"] == 0
    agent.hooks.clear()
    agent.run(100)
    assert agent.steps("a")[-4:] == SET_UP


def test_a_timeout_ends_the_batch_rather_than_be_met_by_each_device(agent):
    agent.fail("up", seconds=60)
    agent.create(*names(8))
    agent.daemon.make_pass()

    assert sum(step == "up" for step, *_ in agent.calls) == 1


@pytest.mark.parametrize(("updated", "wired"), [("a", 8), ("on another host", 32)])
def test_a_long_batch_gives_way_to_an_update(agent, updated, wired):
    agent.create(*names(40))
    agent.daemon.make_pass()
    agent.calls.clear()
    agent.hooks["plug"] = lambda _: agent.updated_devices.add(updated)
    agent.daemon.make_pass()

    assert sum(step == "up" for step, *_ in agent.calls) == wired


def test_one_ports_broken_filters_do_not_hold_up_a_security_group_change(agent):
    agent.fail("filter", ["a"])
    agent.devices_to_refilter |= {"a", "b"}
    agent.create("new")
    agent.run(100)

    assert agent.steps("b") == ["filter"] and agent.steps("new")[-4:] == SET_UP
    assert list(agent.heartbeat()["scanner_parked"]) == ["a"]


@pytest.mark.parametrize("kind", ["new", "updated"])
def test_in_a_burst_no_filters_wait_for_the_wiring_of_more_than_one_batch(agent, clock, kind):
    agent.create(*names(200))
    if kind == "updated":
        agent.run(100)
        agent.calls.clear()
        agent.updated_devices.update(names(200))
    agent.run(100)
    steps = [step for step, *_ in agent.calls]

    assert all(agent.steps(device) == SET_UP for device in names(200))
    assert steps[: len(steps) - steps[::-1].index("filter")].count("up") == 8


def test_a_re_created_device_whose_down_report_always_fails_is_wired_all_the_same(agent):
    agent.fail("down")
    agent.create("a")
    agent.run(5)

    assert agent.steps("a") == DOWN * 2 + SET_UP


def test_a_dozen_updates_go_before_the_retries_of_failing_ports(agent, clock):
    agent.create(*names(52))
    agent.fail("up", names(40))
    agent.run(30)
    since = clock.now
    agent.updated_devices.update(names(52)[40:])
    agent.run(5)

    assert all(0 < agent.times("up", device)[-1] - since < 5 for device in names(52)[40:])


def test_the_agent_counts_as_started_though_some_retry_is_always_due(clock):
    agent = Agent(clock)
    agent.create(*names(100))
    agent.fail("up", names(40))
    agent.run(120)

    assert agent.loop.iter_num > 0


@pytest.mark.parametrize("has_rules", [False, True])
def test_broken_filters_at_the_start_hold_up_others_only_if_rules_would_be_lost(agent, has_rules):
    agent = Agent(agent.clock)
    rules = ["-A chain --physdev-in good -j x", "-A chain --physdev-in bad -j x" * has_rules]
    agent.firewall = mock.Mock(**{"iptables.get_rules_for_table.return_value": rules})
    agent.create("good", "bad")
    agent.fail("filter", ["bad"])
    for _ in range(20):
        with contextlib.suppress(RuntimeError):
            agent.run(2)
        agent.clock.now += 2

    assert ("up" in agent.steps("good")) != has_rules
    assert ("first filters" in str(agent.heartbeat()["scanner_stuck"])) == has_rules


@pytest.fixture
def slow_answers(agent, monkeypatch):
    """Calls are answered, oldest first, only when the loop waits for one."""
    in_flight, answers = [], agent.daemon.runner.rpcs._answers
    take = answers.get
    monkeypatch.setattr(rpcs, "start_thread", in_flight.append)
    monkeypatch.setattr(answers, "get", lambda: in_flight.pop(0)() or take())
    return in_flight


def test_extensions_hear_of_a_port_only_once_it_is_reported_up(agent, slow_answers):
    heard = []
    for who in ("extensions", "listeners"):
        agent.hooks[who] = lambda device, who=who: heard.append((device, who, agent.steps(device)))
    agent.fail("up", ["tap003"])
    agent.create(*names(20))
    agent.run(20)

    assert sorted(heard) == [
        (device, who, SET_UP)
        for device in names(20)
        for who in ("extensions", "listeners")
        if device != "tap003"
    ]


def test_each_ports_calls_keep_their_order_when_many_are_re_created(agent, slow_answers):
    agent.create(*names(30))
    agent.run(100)
    agent.calls.clear()
    agent.create(*names(30))
    agent.run(100)

    for device in names(30):
        assert [step for step in agent.steps(device) if step != "filter"] == DOWN + SET_UP[1:]


def test_a_device_that_goes_while_its_report_waits_is_not_reported_up(agent, slow_answers):
    agent.daemon.runner.rpcs.most = 4
    agent.hooks["up"] = lambda _: agent.devices.clear()
    agent.create(*names(8))
    agent.run(1)

    assert sum(step == "up" for step, *_ in agent.calls) <= 4


@pytest.mark.parametrize("l2population", [False, True])
def test_under_l2population_a_report_goes_with_no_other_call(agent, slow_answers, l2population):
    agent.loop.agent_state["configurations"]["l2_population"] = l2population
    others = []
    agent.hooks["up"] = agent.hooks["down"] = lambda _: others.append(len(slow_answers))
    agent.hooks["plug"] = lambda device: device != "tap020" or "down" in agent.steps(device)
    agent.create(*names(40))
    agent.run(100)

    assert len(others) == 41
    assert max(others) == (0 if l2population else agent.daemon.runner.rpcs.most - 1)


def test_a_very_long_batch_gives_a_security_group_change_its_turn(agent, clock):
    agent.create(*names(2000))
    for _ in range(3):
        agent.daemon.make_pass()
    since = clock.now
    agent.hooks["plug"] = lambda _: agent.devices_to_refilter.add("a")
    agent.run(30)

    assert agent.times("filter", "a")[0] - since < 20


def test_a_batch_that_gives_way_does_not_set_its_filters_again(agent, monkeypatch):
    monkeypatch.setattr(agent.daemon._backlog, "take_filters", dict)
    agent.hooks["plug"] = lambda device: device == "a" or agent.updated_devices.add("a")
    agent.create(*names(40))
    agent.run(100)

    assert all(agent.steps(device) == SET_UP for device in names(40))


def test_a_stop_ends_the_batch_after_the_current_device(agent):
    agent.hooks["plug"] = lambda _: agent.loop.stop()
    agent.create(*names(8))
    agent.daemon.make_pass()

    assert [step for step, *_ in agent.calls if step in ("plug", "up")] == ["plug", "up"]


@pytest.mark.parametrize(
    ("step", "named"),
    [
        ("filter", "the filters of [new]"),
        ("details", "fetching the details of [new]"),
        ("plug", "wiring device new"),
    ],
)
def test_a_step_that_takes_over_thirty_seconds_shows_as_stuck(agent, clock, caplog, step, named):
    seen = []

    def hang(_):
        for seconds in (29, 2):
            clock.now += seconds
            seen.append(agent.heartbeat()["scanner_stuck"])

    agent.hooks[step] = hang
    agent.create("new")
    agent.run(100)

    assert seen == [False, f"for 31 s in {named}"] and named in caplog.text
    assert agent.heartbeat()["scanner_stuck"] is False

"""Batches, failures and their order, through the mixin. All times are those of a fake clock."""

import re

import pytest
from neutron_lib.callbacks import registry

from scanner.neutron import ScannerLoopMixin, loop
from tests.model.agent import Agent

SET_UP = ["filter", "details", "plug", "up"]
DOWN = ["down", "forget"]
FOUR_RPCS = pytest.mark.parametrize("agent", [4], indirect=True)


@pytest.fixture(params=[0, 4], ids=["on the loop's thread", "four RPCs"])
def agent(request, calls):
    """It runs the devices "a" and "b"."""
    agent = Agent(calls, request.param)
    agent.create("a", "b")
    agent.run(10)
    agent.calls.clear()
    return agent


def names(count):
    return [f"tap{number:03}" for number in range(count)]


def while_changes_to_groups_gather(agent):
    agent.devices_to_refilter.add("b")
    agent.run(0.2)
    agent.devices_to_refilter.add("a")


def while_the_server_is_out(agent):
    agent.fail("details")
    agent.update("a", "b")
    agent.run(5)
    agent.hooks.clear()


@pytest.mark.parametrize("hold_back", [while_changes_to_groups_gather, while_the_server_is_out])
def test_the_loop_never_sleeps_through_a_wait_that_ends_during_a_pass(
    calls, clock, monkeypatch, hold_back
):
    def read(_):
        clock.now += steps.pop() if steps else 0
        return clock.now

    monkeypatch.setattr(type(clock), "__call__", read)
    for reading in range(20):  # of the clock, at which the wait is over
        steps = []
        agent = Agent(calls)
        agent.loop.polling_interval = 600
        agent.create("a", "b")
        agent.run(10)
        hold_back(agent)
        while not (wait := agent.daemon.make_pass()):
            pass
        agent.calls.clear()
        steps = [wait, *[0] * reading]

        sleep = agent.daemon.make_pass()

        assert agent.calls or sleep <= wait < 10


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


@pytest.mark.parametrize("away", [0.5, 5])
def test_a_device_that_is_away_in_a_rebuild_is_down_at_once_and_keeps_its_filters(agent, away):
    agent.delete("a")
    agent.run(away)
    assert agent.steps("a") == DOWN

    agent.create("a")
    agent.run(100)
    assert agent.steps("a") == DOWN + SET_UP


@pytest.mark.parametrize("step", ["down", "forget"])
def test_a_removal_that_cannot_be_reported_still_loses_its_filters(agent, step):
    agent.fail(step, ["a"])
    agent.delete("a")
    agent.run(100)

    assert agent.steps("a").count("unfilter") == agent.steps("a").count("unprotect") == 1
    assert list(agent.heartbeat()["scanner_parked"]) == ["a"]


@pytest.mark.parametrize("step", ["unfilter", "unprotect"])
def test_filters_that_will_not_come_off_are_retried_alone(agent, step):
    agent.fail(step, ["a"])
    agent.delete("a", "b")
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
    agent.update("a")
    agent.run(3)

    assert agent.steps("a") == ["filter", *DOWN]


def test_a_plug_that_returns_false_is_retried_and_parked(agent):
    agent.hooks["plug"] = lambda device: False
    agent.create("new")
    agent.run(60)

    assert agent.steps("new") == ["filter", *["details", "plug", "down"] * 5]
    assert "plug_interface returned False" in agent.heartbeat()["scanner_parked"]["new"]


@pytest.mark.parametrize("step", SET_UP)
@pytest.mark.parametrize("count", [4, 200])
@pytest.mark.parametrize("failing_for", [1, 20, 120])
def test_however_many_ports_fail_the_others_are_served_within_seconds(
    agent, clock, step, count, failing_for
):
    agent.fail(step, names(count))
    agent.create(*names(count))
    agent.run(failing_for)
    since = clock.now
    agent.create("new")
    agent.update("a")
    agent.delete("b")
    agent.run(8)

    for served in [("up", "new"), ("up", "a"), ("down", "b")]:
        assert agent.times(*served)[0] - since < (
            8 if failing_for == 1 else 5
        )  # in a burst, or not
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
def test_every_port_is_active_within_twenty_seconds_of_an_outages_end(
    agent, clock, broken, count, lasting
):
    for step in broken:
        agent.fail(step)
    agent.create(*names(count))
    agent.run(lasting)
    agent.hooks.clear()
    agent.calls.clear()
    agent.run(20)
    late = [device for device in names(count) if not agent.times("up", device)]

    assert late == [] and agent.heartbeat()["parked_devices"] == 0


def test_an_outage_costs_few_calls_parks_nobody_and_ends_in_a_sync(agent):
    agent.fail("details")
    agent.create(*names(200))
    agent.run(100)

    assert sum(step == "details" for step, *_ in agent.calls) < 200
    assert agent.heartbeat()["parked_devices"] == 0
    agent.hooks.clear()
    agent.run(100)
    assert agent.steps("a")[-4:] == SET_UP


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
        agent.update(*names(200))
    agent.run(100)
    steps = [step for step, *_ in agent.calls]

    assert all(agent.steps(device) == SET_UP for device in names(200))
    assert steps[: len(steps) - steps[::-1].index("filter")].count("up") <= 8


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
    agent.update(*names(52)[40:])
    agent.run(8)

    assert all(0 < agent.times("up", device)[-1] - since < 8 for device in names(52)[40:])


def test_the_agent_counts_as_started_though_some_retry_is_always_due(calls):
    agent = Agent(calls)
    agent.create(*names(100))
    agent.fail("up", names(40))
    agent.run(120)

    assert agent.loop.iter_num > 0


def test_extensions_hear_of_a_port_only_once_it_is_reported_up(agent, monkeypatch):
    def publish(resource, event, trigger, payload):
        agent.hooks["listeners"](payload.resource_id)

    heard = []
    monkeypatch.setattr(registry, "publish", publish)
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


def test_each_ports_calls_keep_their_order_when_many_are_re_created(agent):
    agent.create(*names(30))
    agent.run(100)
    agent.calls.clear()
    agent.create(*names(30))
    agent.run(100)

    for device in names(30):
        assert [step for step in agent.steps(device) if step != "filter"] == DOWN + SET_UP[1:]


def test_a_device_that_goes_while_its_report_waits_is_not_reported_up(agent):
    agent.hooks["up"] = lambda _: agent.devices.clear()
    agent.create(*names(8))
    agent.run(1)

    assert sum(step == "up" for step, *_ in agent.calls) <= 4


def test_a_very_long_burst_gives_a_security_group_change_its_turn(agent, clock):
    agent.create(*names(2000))
    agent.run(40)
    since = clock.now
    agent.hooks["plug"] = lambda _: agent.devices_to_refilter.add("a")
    agent.run(30)

    assert agent.times("filter", "a")[0] - since < 3


@pytest.mark.parametrize(
    ("step", "named"),
    [
        ("filter", "step FILTER for [new]"),
        ("details", "fetching the details of [new]"),
        ("plug", "step WIRE for [new]"),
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


def test_a_device_that_stays_away_loses_its_filters_and_is_not_refiltered(agent):
    agent.delete("a")
    agent.run(5.9)
    agent.hooks["filter"] = lambda _: agent.devices_to_refilter.add("a")
    agent.devices_to_refilter.add("b")
    agent.run(10)

    assert agent.steps("a") == [*DOWN, "unfilter", "unprotect"]


@pytest.mark.parametrize("load", ["start", "burst", "updates"])
@pytest.mark.parametrize("news", ["create", "update", "delete"])
def test_news_of_one_device_goes_ahead_of_600_that_wait(agent, clock, load, news):
    agent.create(*names(600))
    if load != "burst":
        agent.run(300)
        agent.loop.fullsync = load == "start"
        agent.update(*names(600) * (load == "updates"))
    agent.run(30)
    agent.calls.clear()
    device, since = "new" if news == "create" else "a", clock.now
    getattr(agent, news)(device)
    agent.run(10)

    assert agent.times("down" if news == "delete" else "up", device)[0] - since < 3
    assert agent.heartbeat()["scanner_waiting"] > 400


def test_the_heartbeat_and_the_log_give_the_waits(agent, caplog):
    caplog.set_level("INFO")
    agent.fail("plug", ["bad"])
    agent.create("bad", "good")
    agent.delete("a")
    agent.run(4)

    assert agent.heartbeat()["scanner_waiting"] == 1
    assert 4 <= agent.heartbeat()["scanner_longest_wait"] < 4.5
    (line,) = (text for text in caplog.messages if "reported up" in text)
    assert re.fullmatch(r"Device good was reported up, 0\.\d s after it appeared", line)


@pytest.mark.parametrize("step", ["details", "up", "extensions"])
def test_a_key_error_of_the_servers_is_retried_within_five_seconds(agent, step):
    remote = KeyError("'x'\nTraceback (most recent call last):\n  File ...")
    agent.fail(step, ["new"], lambda _: remote if step == "extensions" else KeyError("x"))
    agent.create("new")
    agent.run(100)
    *_, earlier, later = agent.times("details", "new")

    assert later - earlier < 6 and agent.heartbeat()["parked_devices"] == 1


@FOUR_RPCS
@pytest.mark.parametrize("lost", ["fetching", "reporting the status", "reporting device"])
def test_an_unanswered_call_holds_up_only_its_own_port(agent, calls, clock, lost):
    calls.delay = lambda call: 100 if call.what.startswith(lost) else 0.02
    agent.create("a")
    agent.run(2)
    calls.delay, since = lambda call: 0.02, clock.now
    agent.create("new")
    agent.delete("a")
    agent.run(40)

    assert agent.times("up", "new")[0] - since < 4
    assert lost in agent.heartbeat()["scanner_stuck"]
    agent.run(200)
    assert [step for step in agent.steps("a") if step in ("up", "down")][-1] == "down"


@FOUR_RPCS
@pytest.mark.parametrize("change", ["update", "delete"])
def test_an_extensions_unanswered_call_holds_up_the_others_for_five_seconds(
    agent, calls, clock, change
):
    calls.delay = lambda call: 100 if call.what.endswith("extensions of device a") else 0.02
    getattr(agent, change)("a")
    since = clock.now
    agent.run(2)
    agent.create(*names(3))
    agent.run(40)

    assert all(5 < agent.times("up", device)[0] - since < 8 for device in names(3))
    assert "extensions of device a" in agent.heartbeat()["scanner_stuck"]


@FOUR_RPCS
def test_a_server_that_never_answers_gets_few_calls(agent, calls):
    calls.delay = lambda call: 1000
    for name in names(100):
        agent.create(name)
        agent.run(3)

    assert 4 < calls.most_in_flight <= 8


def test_a_tap_that_comes_while_the_agent_closes_its_connections_is_plugged(agent):
    class Connection:
        def close(self):
            agent.create("late")
            assert not agent.daemon.stopping
            agent.run(5)

    agent.loop.connection = Connection()
    agent.loop.stop()

    assert agent.steps("late") == SET_UP and agent.daemon.stopping


class TestStepsOfItsOwn:
    @pytest.mark.parametrize(
        "method",
        [
            "process_network_devices",
            "treat_devices_added_updated",
            "_process_device_if_exists",
            "treat_devices_removed",
        ],
    )
    def test_an_overridden_step_is_called_and_the_log_says_so_once(self, calls, caplog, method):
        def override(self, argument):
            seen.append(argument)
            return getattr(super(subclass, self), method)(argument)

        caplog.set_level("INFO")
        seen, subclass = [], type("Subclass", (), {method: override})
        agent = Agent(calls, subclass=[subclass])
        for change in (agent.create, agent.create, agent.delete):
            change("a")
            agent.run(20)

        assert seen and "'a'" in str(seen) and caplog.text.count("steps of its own") == 1
        reports = [step for step in agent.steps("a") if step in ("up", "down", "unprotect")]
        assert reports == ["up", "down", "up", "down", "unprotect"]

    def test_a_plug_that_returns_false_is_retried_and_parked(self, calls):
        class Subclass:
            def treat_devices_removed(self, devices):
                return super().treat_devices_removed(devices)

        agent = Agent(calls, subclass=[Subclass])
        agent.hooks["plug"] = lambda device: device != "bad"
        agent.create("good", "bad")
        agent.run(60)

        assert list(agent.heartbeat()["scanner_parked"]) == ["bad"]
        assert agent.steps("good").count("up") == 1

    def test_it_may_name_the_arguments_of_setup_port_filters(self, calls):
        class Subclass:
            def process_network_devices(self, info):
                added, updated = info["added"], info["updated"]
                self.sg_agent.setup_port_filters(new_devices=added, updated_devices=updated)
                return self.treat_devices_added_updated(added | updated)

        agent = Agent(calls, subclass=[Subclass])
        agent.create("a")
        agent.run(5)

        assert agent.steps("a")[-4:] == SET_UP

    @pytest.mark.parametrize("step", SET_UP)
    def test_a_failing_device_is_parked_alone(self, calls, step):
        class Subclass:
            def _process_device_if_exists(self, details):
                super()._process_device_if_exists(details)

        agent = Agent(calls, subclass=[Subclass])
        agent.fail(step, ["tap007"])
        agent.create(*names(20))
        agent.run(100)

        assert list(agent.heartbeat()["scanner_parked"]) == ["tap007"]
        assert all(agent.times("up", device) for device in names(20) if device != "tap007")

import pytest

from scanner import DeviceInfo
from scanner.core.retry import RetryPolicy
from scanner.neutron.pipeline.backlog import Backlog, Kind
from scanner.neutron.pipeline.device import Life, NotYetError, SomeFailedError
from scanner.neutron.pipeline.table import AFTER_FETCH, ALL, Step

MANY = {f"old{number}" for number in range(600)}


@pytest.fixture
def backlog(clock):
    return Backlog(RetryPolicy(max_attempts=3, retry_delay=1, cooldown=60), clock)


def scan(backlog, known=(), added=(), updated=(), removed=(), replugged=()):
    info = DeviceInfo(added=set(added), updated={*updated, *replugged}, removed=set(removed))
    info.replugged = set(replugged)
    backlog.add_scan(info, known)


def take(backlog, size=1000):
    return backlog.take(lambda kind: size) or (None, [])


def work(backlog, size=1000):
    step, batch = take(backlog, size)
    for each in batch:
        backlog.done(each)
    return step, [each.name for each in batch]


def steps(backlog):
    return list(iter(lambda: work(backlog)[0], None))


def test_a_device_is_in_one_batch_at_a_time(backlog):
    scan(backlog, added=["a"])
    _, (running,) = take(backlog)

    assert take(backlog) == (None, [])
    backlog.done(running)
    assert steps(backlog) == [Step.FETCH] and "a" not in backlog


def test_an_update_that_comes_while_its_step_runs_is_not_lost(backlog):
    scan(backlog, updated=["a"])
    _, (running,) = take(backlog)
    scan(backlog, updated=["a"])
    backlog.done(running)

    assert steps(backlog) == [Step.FILTER, Step.FETCH]


def test_an_update_brings_new_filters_at_once_and_new_details_after_the_report(backlog):
    scan(backlog, added=["a"])
    work(backlog)
    _, (fetching,) = take(backlog)
    scan(backlog, updated=["a"])
    backlog.follow_with(fetching, AFTER_FETCH)
    backlog.done(fetching)

    assert steps(backlog) == [Step.PROTECT, Step.FILTER, *AFTER_FETCH[1:], Step.FETCH]


@pytest.mark.parametrize(
    "load",
    [{"known": None, "added": MANY}, {"added": MANY}, {"updated": MANY}],
    ids=["start", "burst", "updates"],
)
@pytest.mark.parametrize("news", ["added", "removed", "replugged", "updated"])
def test_news_of_one_device_goes_ahead_of_a_crowd(backlog, clock, load, news):
    scan(backlog, **load)
    work(backlog)  # their filters
    for _ in range(20):
        work(backlog, 8)
    clock.now += 20
    scan(backlog, **{news: ["new"]})

    assert work(backlog, 1)[1] == ["new"]


def test_a_burst_of_new_devices_goes_ahead_of_older_updates(backlog, clock):
    backlog.add_updates(MANY, [Step.FETCH])
    work(backlog, 8)
    clock.now += 60
    scan(backlog, added=range(20))

    assert all(isinstance(work(backlog, 1)[1][0], int) for _ in range(40))


def test_work_keeps_its_place_when_more_is_asked_of_its_device(backlog, clock):
    for device in ("first", "second", "first"):
        backlog.add_updates([device], [Step.FETCH])
        clock.now += 1

    assert work(backlog, 1) == (Step.FETCH, ["first"])


def test_endless_news_does_not_starve_a_sync(backlog, clock):
    scan(backlog, known=None, added=["old"])
    for number in range(2000):
        scan(backlog, added=[number])
        work(backlog)  # the filters
        if number % 2:  # so the fetches fall ever further behind
            work(backlog, 1)
        clock.now += 1

    assert "old" not in backlog


def test_a_removal_is_reported_at_once_and_loses_its_filters_later(backlog, clock):
    scan(backlog, removed=["a"])
    assert steps(backlog) == [Step.DOWN] and not backlog.waiting()

    clock.now += 5
    assert steps(backlog) == []
    clock.now = max(backlog.due_times())
    assert steps(backlog) == [Step.UNFILTER] and "a" not in backlog


@pytest.mark.parametrize("report", ["waits", "has worked", "fails"])
def test_a_device_that_comes_back_keeps_its_filters_and_is_reported_down(backlog, clock, report):
    scan(backlog, removed=["a"])
    running = [] if report == "waits" else take(backlog)[1]
    scan(backlog, added=["a"])
    for each in running:
        backlog.done(each) if report == "has worked" else backlog.postpone(each, 0)
    clock.now += 100

    assert steps(backlog) == [Step.DOWN] * (report != "has worked") + [Step.FILTER, Step.FETCH]


def test_the_failed_step_of_a_device_that_has_gone_is_not_run_again(backlog):
    scan(backlog, added=["a"])
    _, (running,) = take(backlog)
    scan(backlog, removed=["a"])
    backlog.postpone(running, 0)

    assert steps(backlog) == [Step.DOWN]


@pytest.mark.parametrize(
    ("step", "by_server", "waits"),
    [
        (Step.FETCH, False, [1, 2, 60, 60]),
        (Step.FETCH, True, [1, 2, 5, 5]),
        (Step.FILTER, False, [1, 2, 2, 2]),
    ],
)
def test_a_failing_device_backs_off_and_is_parked(backlog, clock, step, by_server, waits):
    backlog.add_updates(["a"], [step])
    for wait in waits:
        backlog.fail(*take(backlog)[1], "no luck", by_server)

        assert steps(backlog) == [] and max(backlog.due_times()) == clock.now + wait
        assert backlog.waiting()["a"].retry_in == wait
        clock.now += wait
    assert backlog.ledger.parked() == {"a": "no luck"}


@pytest.mark.parametrize(("news", "still_parked"), [("updated", True), ("replugged", False)])
def test_a_parked_device_is_tried_at_once_when_it_changes(backlog, clock, news, still_parked):
    backlog.add_updates(["a"], [Step.FETCH])
    for _ in range(3):
        clock.now += 10
        backlog.fail(*take(backlog)[1], "no luck", by_server=False)
    scan(backlog, known=["a"], added=["a"])
    assert steps(backlog) == []

    scan(backlog, **{news: ["a"]})
    assert take(backlog)[1] and bool(backlog.ledger.parked()) == still_parked


def test_suspects_are_taken_in_halves_and_apart_from_others_in_the_step_that_failed(backlog):
    scan(backlog, known=None, added=range(8))
    backlog.split(take(backlog)[1])
    scan(backlog, known=None, added=["other"])

    assert [len(work(backlog)[1]) for _ in range(5)] == [4, 1, 4, 9, 0]


def test_a_pause_holds_back_all_but_one_attempt_at_new_work(backlog, clock):
    scan(backlog, known=None, added=["old"])
    backlog.pause([], 5)
    scan(backlog, added=["new"])
    backlog.pause(take(backlog)[1], 5)

    assert steps(backlog) == [] and max(backlog.due_times()) == clock.now + 5
    clock.now += 5
    assert work(backlog) == (Step.FILTER, ["new", "old"])


def running(backlog, step, name="a"):
    """Return a device's work while `step` runs."""
    backlog.add_updates([name], [step])
    (each,) = take(backlog)[1]
    return each


def names(backlog):
    """Do all work, one device at a time, and return their order."""
    return [name for _, (name,) in iter(lambda: work(backlog, 1), (None, []))]


NEWS = {
    "start": {"known": None, "added": ["a"]},
    "sync": {"known": ["a"], "added": ["a"]},
    **{news: {news: ["a"]} for news in ("added", "updated", "removed", "replugged")},
}


@pytest.mark.parametrize(
    ("history", "life", "is_new", "is_back", "to_take"),
    [
        ("updated", Life.KNOWN, False, False, "FILTER FETCH"),
        ("start", Life.FOUND, True, False, "FILTER FETCH"),
        ("sync", Life.FOUND, True, False, "FILTER FETCH"),
        ("added", Life.APPEARED, True, False, "FILTER FETCH"),
        ("added sync", Life.APPEARED, True, False, "FILTER FETCH"),
        ("replugged", Life.RECREATED, False, True, "DOWN FILTER FETCH"),
        ("replugged sync", Life.RETURNED, True, True, "DOWN FILTER FETCH"),
        ("added replugged", Life.RETURNED, True, True, "DOWN FILTER FETCH"),
        ("removed added", Life.RETURNED, True, True, "DOWN FILTER FETCH"),
        ("added removed", Life.GONE, False, False, "DOWN"),
        ("removed updated", Life.GONE, False, False, "DOWN"),
    ],
)
def test_what_a_device_has_been_through(backlog, history, life, is_new, is_back, to_take):
    for news in history.split():
        scan(backlog, **NEWS[news])

    first, (device,) = take(backlog)
    backlog.done(device)

    assert (device.life, device.life.is_new, device.life.is_back) == (life, is_new, is_back)
    assert [step.name for step in (first, *steps(backlog))] == to_take.split()


def test_a_stock_managers_scan_names_no_replug(backlog):
    backlog.add_scan({"added": {"a"}, "updated": {"b"}, "removed": set()}, known=["b"])

    assert sorted(backlog) == ["a", "b"]


@pytest.mark.parametrize("news", ["added", "updated"])
def test_eight_changes_of_a_scan_are_prompt(backlog, clock, news):
    scan(backlog, **{news: range(9)})
    clock.now += 1
    scan(backlog, updated=["later"])
    work(backlog)  # the filters

    assert names(backlog).index("later") == 8


@pytest.mark.parametrize(("rebuilds", "life", "age"), [(0, Life.KNOWN, 0), (1, Life.RETURNED, 3)])
def test_a_set_up_ends_the_round_of_its_own_link_only(backlog, clock, rebuilds, life, age):
    scan(backlog, added=["a"])
    _, (device,) = take(backlog)
    clock.now += 2
    scan(backlog, replugged=["a"] * rebuilds)
    clock.now += 3

    backlog.end_round(device)
    backlog.done(device, Step.FETCH)

    assert (device.life, clock.now - device.since) == (life, age)
    assert steps(backlog) == [Step.DOWN, Step.FILTER, Step.FETCH] * rebuilds


def test_a_step_that_has_been_ended_is_not_ended_again(backlog):
    device = running(backlog, Step.FETCH)
    backlog.postpone(device, 0)

    backlog.done(device, Step.FETCH)

    assert steps(backlog) == [Step.FETCH]


def test_a_device_that_is_gone_is_reported_once_more(backlog):
    backlog.add_removal("a")

    assert not backlog.has_untried_work() and work(backlog) == (Step.DOWN, ["a"])


def test_group_changes_share_a_refresh_until_that_has_begun(backlog, clock):
    backlog.add_updates(["a"], [Step.FETCH])
    backlog.add_group_change()
    backlog.add_group_change()
    step, (refresh,) = take(backlog)
    backlog.add_group_change()
    backlog.add_group_change()
    backlog.done(refresh)

    assert (refresh.name, refresh.since) == ("the security groups", clock.now)
    assert [step, *steps(backlog)] == [Step.REFRESH, Step.REFRESH, Step.FETCH]


def test_the_steps_that_close_holes_take_turns(backlog):
    backlog.add_updates("ab", [Step.FILTER])
    backlog.add_updates("cd", [Step.PROTECT])

    assert names(backlog) == ["a", "c", "b", "d"]


def test_a_step_whose_needs_are_not_free_is_passed_over(backlog):
    backlog.add_updates(["a"], [Step.FILTER])
    backlog.add_updates(["b"], [Step.WIRE])

    step, _ = backlog.take(lambda kind: kind != Kind(Step.FILTER, False, ALL))

    assert step is Step.WIRE


@pytest.mark.parametrize(("other_came", "step"), [(305, None), (307, Step.UNFILTER)])
def test_losing_filters_waits_for_all_earlier_work(backlog, clock, other_came, step):
    scan(backlog, removed=["a"])
    work(backlog)
    clock.now += other_came
    backlog.add_updates(["held up"], [Step.FETCH])

    taken = backlog.take(lambda kind: kind.is_gone)

    assert (taken and taken[0]) == step


@pytest.mark.parametrize(("updates", "step"), [(0, None), (1, Step.FETCH)])
def test_endless_updates_do_not_keep_a_device_from_being_fetched(backlog, updates, step):
    scan(backlog, added=["a"])
    _, (device,) = take(backlog)
    scan(backlog, updated=["a"] * updates)
    backlog.done(device)
    scan(backlog, updated=["a"])

    taken = backlog.take(lambda kind: kind.step is not Step.FILTER)

    assert (taken and taken[0]) == step


@pytest.mark.parametrize(
    ("step", "retried"),
    [
        (Step.FILTER, [Step.FILTER, Step.REPORT]),
        (Step.FETCH, [Step.REPORT, Step.FETCH]),
        (Step.PROTECT, [Step.FETCH]),
        (Step.WIRE, [Step.FETCH]),
    ],
)
@pytest.mark.parametrize("how", ["fail", "pause"])
def test_a_retry_uses_no_old_details(backlog, clock, step, retried, how):
    device = running(backlog, step)
    backlog.follow_with(device, [Step.REPORT])

    backlog.fail(device, "no luck", False) if how == "fail" else backlog.pause([device], 1)
    assert steps(backlog) == []
    clock.now += 1

    assert sorted(steps(backlog)) == sorted(retried)


@pytest.mark.parametrize(("news", "then"), [("replugged", Step.FILTER), ("removed", Step.DOWN)])
def test_wiring_waits_for_only_two_attempts_at_the_down_report(backlog, clock, news, then):
    scan(backlog, **{news: ["a"]})
    for _ in range(2):
        step, (device,) = take(backlog)
        assert step is Step.DOWN
        backlog.fail(device, "no luck", by_server=True)
        clock.now += 2

    assert take(backlog)[0] is then


@pytest.mark.parametrize(("news", "is_failing"), [("removed", False), ("replugged", True)])
def test_a_down_report_that_works_ends_the_failures_of_a_device_that_is_gone(
    backlog, clock, news, is_failing
):
    scan(backlog, **{news: ["a"]})
    backlog.fail(*take(backlog)[1], "no luck", by_server=True)
    clock.now += 1
    work(backlog)
    assert bool(backlog.ledger.failures) is is_failing

    steps(backlog)
    assert not backlog.ledger.failures


def test_losing_filters_backs_off_too(backlog, clock):
    scan(backlog, removed=["a"])
    work(backlog)
    clock.now += 6
    backlog.fail(*take(backlog)[1], "no luck", by_server=False)

    assert steps(backlog) == [] and backlog.waiting()["a"].failure.error == "no luck"
    clock.now += 1
    assert steps(backlog) == [Step.UNFILTER]


@pytest.mark.parametrize(("is_named", "wait", "size"), [(False, 2, 1), (True, 60, 2)])
def test_ports_that_only_lack_a_rule_are_retried_together_and_in_no_hurry(
    backlog, clock, is_named, wait, size
):
    backlog.add_updates("ab", [Step.FILTER])
    for _ in range(3):
        clock.now += 10
        for _, batch in iter(lambda: take(backlog), (None, [])):
            failures = [backlog.fail(each, "no luck", False, is_named) for each in batch]

    assert [failure.retry_at - clock.now for failure in failures] == [wait] * size


@pytest.mark.parametrize(("attempts", "order"), [(1, ["a", "old"]), (3, ["old", "a"])])
def test_a_retry_goes_after_news_and_before_a_sync_until_it_is_parked(
    backlog, clock, attempts, order
):
    backlog.add_updates(["a"], [Step.FETCH])
    for _ in range(attempts):
        clock.now += 10
        backlog.fail(*take(backlog)[1], "no luck", by_server=False)
    scan(backlog, known=None, added=["old"])
    work(backlog)
    clock.now += 60
    backlog.add_updates(["new"], [Step.FETCH])

    assert names(backlog) == ["new", *order]


def test_a_new_uplink_has_failed_devices_tried_at_once(backlog):
    backlog.fail(running(backlog, Step.WIRE), "no uplink", by_server=False)
    backlog.postpone(running(backlog, Step.WIRE, "not failed"), 2000)

    backlog.note_uplink()

    assert names(backlog) == ["a"]


@pytest.mark.parametrize(
    ("came", "step", "wait"),
    [("before", Step.WIRE, 1), ("after", Step.WIRE, 0), ("after", Step.FILTER, 1)],
)
def test_and_one_that_was_fetched_too_early_for_it(backlog, clock, came, step, wait):
    if came == "before":
        backlog.note_uplink()
    device = running(backlog, Step.FETCH)
    if came == "after":
        backlog.note_uplink()
    backlog.follow_with(device, [step])
    backlog.done(device)

    failure = backlog.fail(*take(backlog)[1], "no uplink", by_server=False)

    assert failure.retry_at == clock.now + wait


def test_a_pause_keeps_filters_too_and_can_be_ended(backlog, clock):
    scan(backlog, removed=["gone"])
    work(backlog)
    scan(backlog, added=["a"])
    backlog.pause([], 20)
    clock.now += 10
    assert steps(backlog) == []

    backlog.retry_all_now()
    assert steps(backlog) == [Step.FILTER, Step.FETCH]
    clock.now += 10
    assert steps(backlog) == [Step.UNFILTER] and backlog.due_times() == []


def test_what_a_device_waits_for(backlog, clock):
    scan(backlog, removed=["gone"])
    work(backlog)
    clock.now += 6
    take(backlog)
    scan(backlog, updated=["a"])
    clock.now += 1

    assert backlog.waiting() == {
        "gone": ("iptables and ebtables", 7, None, 0),
        "a": ("its turn to get its filters", 1, None, 0),
    }


def test_a_device_that_has_failed_has_been_tried(backlog):
    device = running(backlog, Step.FETCH)
    assert backlog.has_untried_work()

    backlog.fail(device, "no luck", by_server=False)
    assert not backlog.has_untried_work()


def test_what_a_step_can_say():
    assert SomeFailedError({"a": "why"}).causes == {"a": "why"} and NotYetError(2).seconds == 2


def test_work_that_came_together_keeps_its_order(backlog):
    backlog.add_updates("aba", [Step.FETCH])

    assert names(backlog) == ["a", "b"]


def test_half_of_an_odd_batch_is_the_smaller_one(backlog):
    backlog.add_updates("abc", [Step.FETCH])
    backlog.split(take(backlog)[1])

    assert work(backlog) == (Step.FETCH, ["a"])


def test_filters_that_wait_to_be_lost_hold_up_no_later_work(backlog, clock):
    backlog.add_updates(["held up"], [Step.FETCH])
    scan(backlog, removed=["gone"])
    backlog.done(*backlog.take(lambda kind: kind.is_gone)[1])
    clock.now += 400
    backlog.add_updates(["later"], [Step.WIRE])

    assert backlog.take(lambda kind: kind.step is not Step.FETCH)[0] is Step.WIRE


def test_another_thread_may_look_just_as_the_last_step_ends(backlog):
    running(backlog, Step.FETCH).running = None

    assert backlog.waiting() == {}


def test_a_device_that_only_needs_its_filters_again_is_not_fetched(backlog):
    device = running(backlog, Step.FILTER)
    backlog.add_updates(["a"], [Step.FILTER])
    backlog.done(device)

    assert backlog.take(lambda kind: kind.step is not Step.FILTER) is None

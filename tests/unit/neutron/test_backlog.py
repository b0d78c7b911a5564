import pytest

from scanner import DeviceInfo
from scanner.core.retry import RetryPolicy
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.table import AFTER_FETCH, Step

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

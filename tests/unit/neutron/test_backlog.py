import pytest

from scanner import DeviceInfo
from scanner.core.retry import RetryPolicy
from scanner.neutron.backlog import Backlog, Todo

ADD = Todo.FILTER | Todo.ADD
MANY = {f"old{number}" for number in range(600)}


@pytest.fixture
def backlog(clock):
    return Backlog(RetryPolicy(max_attempts=3, retry_delay=1, cooldown=60), clock)


def scan(backlog, known=(), added=(), updated=(), removed=(), replugged=()):
    info = DeviceInfo(added=set(added), updated={*updated, *replugged}, removed=set(removed))
    info.replugged = set(replugged)
    backlog.add_scan(info, known)


def work(backlog):
    batch = backlog.take()
    for device, todo in batch.items():
        backlog.done(device, todo)
    return batch


def test_a_step_stays_until_it_has_worked(backlog):
    scan(backlog, added=["a"])

    assert backlog.take() == work(backlog) == {"a": ADD}
    assert backlog.take() == {} and backlog.seconds_to_next() is None


def test_batches_grow_through_a_burst_and_start_small_again(backlog):
    for _ in range(2):
        scan(backlog, added=range(200))

        assert [len(work(backlog)) for _ in range(6)] == [8, 32, 64, 64, 32, 0]


def test_a_very_long_queue_takes_few_batches(backlog):
    scan(backlog, added=range(10_000))

    assert [len(work(backlog)) for _ in range(7)] == [8, 32, 128, 512, 2048, 7272, 0]


@pytest.mark.parametrize(
    "load",
    [{"known": None, "added": MANY}, {"known": MANY, "added": MANY}, {"updated": MANY}],
    ids=["start", "sync", "updates"],
)
@pytest.mark.parametrize("news", ["added", "removed", "replugged", "updated"])
def test_fresh_work_goes_in_the_next_batch_however_long_the_rest_has_waited(
    backlog, clock, load, news
):
    scan(backlog, **load)
    work(backlog)
    clock.now += 1000
    scan(backlog, **{news: ["new"]})

    assert list(work(backlog)) == ["new"]


def test_a_burst_of_new_devices_goes_ahead_of_older_updates(backlog, clock):
    scan(backlog, updated=MANY)
    work(backlog)
    clock.now += 60
    scan(backlog, added=range(20))

    assert [*work(backlog), *work(backlog)][:20] == list(range(20))


def test_in_one_scan_removals_go_first_then_new_devices_then_updates(backlog):
    scan(backlog, added=["new"], updated=MANY, removed=["gone"])

    assert list(work(backlog)) == ["gone"]
    assert next(iter(work(backlog))) == "new"


def test_endless_fresh_work_does_not_starve_a_sync(backlog):
    scan(backlog, known=None, added=["old"])
    taken = []
    for number in range(5):
        scan(backlog, added=[number])
        taken += work(backlog)

    assert taken == [0, 1, 2, 3, "old"]


def test_fresh_work_that_passed_over_nothing_costs_no_later_work_its_turn(backlog):
    for number in range(10):
        scan(backlog, updated=[number])
        work(backlog)
    scan(backlog, updated=MANY)
    work(backlog)
    scan(backlog, added=["new"])

    assert list(work(backlog)) == ["new"]


def test_a_removal_is_reported_at_once_and_loses_its_filters_later(backlog, clock):
    scan(backlog, removed=["a"])
    assert work(backlog) == {"a": Todo.REPORT_DOWN}

    clock.now += 5
    assert work(backlog) == {}
    clock.now += backlog.seconds_to_next()
    assert work(backlog) == {"a": Todo.REMOVE_FILTERS} and backlog.seconds_to_next() is None


@pytest.mark.parametrize("reported", [False, True])
def test_a_device_that_comes_back_keeps_its_filters_and_is_reported_down_once(backlog, reported):
    scan(backlog, removed=["a"])
    if reported:
        work(backlog)
    scan(backlog, added=["a"])

    down = Todo.NOTHING if reported else Todo.REPORT_DOWN
    assert work(backlog) == {"a": down | ADD | Todo.UPDATE}
    assert backlog.seconds_to_next() is None


def test_a_new_device_that_is_re_created_still_gets_its_filters(backlog):
    scan(backlog, added=["a"])
    scan(backlog, replugged=["a"])

    assert ADD | Todo.REPORT_DOWN in backlog.take()["a"]


@pytest.mark.parametrize(("by_server", "waits"), [(False, [1, 2, 60, 60]), (True, [1, 2, 5, 5])])
def test_a_failing_device_backs_off_and_is_parked(backlog, clock, by_server, waits):
    scan(backlog, added=["a"])
    for wait in waits:
        assert backlog.take() == {"a": ADD}
        backlog.fail("a", "no luck", by_server)

        assert backlog.take() == {} and backlog.seconds_to_next() == wait
        clock.now += wait
    assert backlog.ledger.parked() == {"a": "no luck"}


@pytest.mark.parametrize(("news", "still_parked"), [("updated", True), ("replugged", False)])
def test_a_parked_device_is_tried_at_once_when_it_changes(backlog, news, still_parked):
    scan(backlog, added=["a"])
    for _ in range(3):
        backlog.fail("a", "no luck", by_server=False)
    scan(backlog, known=["a"], added=["a"])
    assert backlog.take() == {}

    scan(backlog, **{news: ["a"]})
    assert "a" in backlog.take() and bool(backlog.ledger.parked()) == still_parked


def test_suspects_are_taken_in_halves_and_apart_from_others(backlog):
    scan(backlog, added=range(8))
    backlog.split(backlog.take())
    scan(backlog, added=["new"])

    assert [len(work(backlog)) for _ in range(4)] == [1, 4, 4, 0]


def test_a_pause_holds_back_all_but_one_attempt_at_fresh_work(backlog, clock):
    scan(backlog, known=None, added=["old"])
    backlog.pause(5)
    scan(backlog, added=["new"])

    assert list(backlog.take()) == ["new"]
    assert backlog.take() == {} and backlog.seconds_to_next() == 5
    clock.now += 5
    assert list(backlog.take()) == ["new", "old"]

"""How many calls are in flight. The test plays the threads, and so picks who answers when."""

import functools
import threading

import pytest

from scanner.neutron import rpcs as module
from scanner.neutron.activity import Activity
from scanner.neutron.rpcs import SLOW, Rpc, Rpcs
from tests.helpers import PATIENCE


class Server:
    """Whenever the loop waits, it answers the oldest call."""

    def __init__(self, clock, monkeypatch):
        self.clock, self.seconds, self.fails = clock, 0.1, False
        self.in_flight, self.counts, self.answered = [], [], []
        self.activity = Activity(clock)
        self.rpcs = Rpcs(self.activity, clock)
        self.rpcs.most = 4
        monkeypatch.setattr(module, "start_thread", self.in_flight.append)
        self.take = self.rpcs._answers.get
        self.rpcs._answers.get = self.answer

    def answer(self):
        self.counts.append(len(self.in_flight))
        self.clock.now += self.seconds
        self.stuck = self.activity.stuck()
        self.in_flight.pop(0)()
        return self.take()

    def call(self, name):
        self.answered.append(name)
        if self.fails:
            raise RuntimeError("no luck")
        return name

    def send(self, name, **how):
        self.rpcs.send(Rpc(f"call {name}", functools.partial(self.call, name), **how))

    def counts_in_a_burst(self, size=10, **how):
        self.counts.clear()
        with self.rpcs:
            for number in range(size):
                self.send(number, **how)
        return list(self.counts)


@pytest.fixture
def server(clock, monkeypatch):
    return Server(clock, monkeypatch)


def test_it_starts_with_one_call_and_never_has_more_than_the_most(server):
    assert server.counts_in_a_burst() == [1, 2, 3, 4, 4, 4, 4, 3, 2, 1]
    assert server.answered == list(range(10))


@pytest.mark.parametrize("trouble", [{"seconds": SLOW + 0.1}, {"fails": True}])
def test_it_falls_to_one_while_the_server_is_in_trouble(server, trouble):
    server.counts_in_a_burst()
    vars(server).update(trouble)
    assert server.counts_in_a_burst() == [4, 3, 2, 1, 1, 1, 1, 1, 1, 1]

    server.seconds, server.fails = 0.1, False
    assert max(server.counts_in_a_burst()) == 4


def test_the_answers_of_older_calls_do_not_undo_a_fall(server):
    server.counts_in_a_burst()
    server.counts.clear()
    with server.rpcs:
        server.rpcs.send(Rpc("fails", lambda: 1 / 0))
        for number in range(9):
            server.send(number)

    assert server.counts[:6] == [4, 3, 2, 1, 1, 2]


def test_nothing_overlaps_with_what_comes_next_while_the_server_is_slow(server):
    server.seconds = SLOW + 1
    for number in range(5):
        server.send(number)
    server.rpcs.wait(may_overlap=8)

    assert len(server.answered) == 5


def test_a_call_that_cannot_start_gets_the_error_itself(server, monkeypatch):
    def start_thread(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(module, "start_thread", start_thread)
    server.rpcs._answers.get, errors = server.take, []
    server.counts_in_a_burst(2, then=lambda rpc: errors.append(str(rpc.error)))

    assert errors == ["can't start new thread"] * 2


def test_the_end_of_the_agent_waits_for_no_answer_and_a_late_one_is_dropped(server):
    finished = []
    with pytest.raises(SystemExit), server.rpcs:
        server.send("hung", then=finished.append)
        raise SystemExit
    assert server.answered == []

    server.counts_in_a_burst(2)
    assert server.answered == ["hung", 0, 1] and finished == []


def test_nothing_joins_a_call_that_is_overdue(server, clock):
    server.counts_in_a_burst()
    server.send("overdue")
    clock.now += SLOW + 1
    server.send("next")

    assert len(server.in_flight) == 1


def test_a_lane_has_one_call_in_flight_and_holds_up_no_other(server):
    server.counts_in_a_burst()
    server.answered.clear()
    with server.rpcs:
        for name in ("a1", "a2", "a3", "b1", "b2"):
            server.send(name, lane=name[0])
        assert len(server.in_flight) == 2

    assert server.answered == ["a1", "b1", "a2", "b2", "a3"]


@pytest.mark.parametrize(("lane", "left"), [(None, 3), ("network", 0)])
def test_only_calls_without_a_lane_overlap_with_what_comes_next(server, lane, left):
    server.counts_in_a_burst()
    server.answered.clear()
    for number in range(5):
        server.send(number, lane=lane)
    server.rpcs.wait(may_overlap=3)

    assert len(server.answered) == 5 - left


def test_a_list_is_fetched_in_parts_before_the_calls_that_wait(server):
    server.counts_in_a_burst()
    server.answered.clear()
    for number in range(6):
        server.send(number)

    assert server.rpcs.call_in_parts("details", server.call, list("abcde")) == list("abcde")
    assert server.answered == [0, 1, 2, 3, ["a", "b", "c"], ["d", "e"]]


def test_a_call_that_is_no_longer_wanted_is_not_made(server):
    assert server.counts_in_a_burst(is_wanted=lambda: False) == []


def test_after_an_exception_no_call_is_left_in_flight_or_waiting(server):
    with pytest.raises(KeyError), server.rpcs:
        server.send("in flight")
        server.send("waiting")
        raise KeyError
    server.rpcs.wait()

    assert server.answered == ["in flight"] and not server.in_flight


def test_the_oldest_unanswered_call_shows_as_stuck(server):
    server.seconds = 31
    server.counts_in_a_burst(1)

    assert server.stuck == "for 31 s in call 0"


def test_calls_really_overlap_and_their_answers_come_back_to_the_callers_thread(clock):
    rpcs, together, threads = Rpcs(Activity(clock), clock), threading.Barrier(2), []
    rpcs.most = 2
    with rpcs:
        rpcs.send(Rpc("first", lambda: None))
        for _ in range(2):
            meet = functools.partial(together.wait, PATIENCE)
            rpcs.send(
                Rpc("both", meet, lambda rpc: threads.append((rpc.error, threading.get_ident())))
            )

    assert threads == [(None, threading.get_ident())] * 2

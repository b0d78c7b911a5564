"""How many calls are in flight. The test plays the threads, and so picks who answers when."""

import threading

import pytest

from scanner.neutron.common import jobs as module
from scanner.neutron.common.activity import Activity
from scanner.neutron.common.jobs import OVERDUE, Call, Jobs, ServerError
from tests.helpers import PATIENCE, until


class Server:
    def __init__(self, clock, monkeypatch):
        self.clock, self.seconds, self.fails = clock, 0.1, False
        self.in_flight, self.outcomes = [], []
        self.jobs = Jobs(Activity(clock), lambda: None, clock)
        self.jobs.most = 4
        monkeypatch.setattr(module, "start_thread", lambda fly, _: self.in_flight.append(fly))

    def job(self):
        try:
            self.outcomes.append((yield Call("a call", lambda: {}["x"] if self.fails else "yes")))
        except ServerError as error:
            self.outcomes.append(error.__cause__)

    def fill(self):
        while self.jobs.has_room():
            self.jobs.start("a job", self.job())
        return len(self.in_flight)

    def counts_in_a_burst(self, answers=6, oldest=0):
        counts = []
        for _ in range(answers):
            counts.append(self.fill())
            self.clock.now += self.seconds
            self.jobs.take_answers()
            self.in_flight.pop(oldest)()
            self.jobs.take_answers()
        return counts


@pytest.fixture
def server(clock, monkeypatch):
    return Server(clock, monkeypatch)


def test_it_starts_with_one_call_and_never_has_more_than_the_most(server):
    assert server.counts_in_a_burst() == [1, 2, 3, 4, 4, 4]
    assert server.outcomes == ["yes"] * 6


def test_it_falls_to_one_while_calls_fail(server):
    server.counts_in_a_burst()
    server.fails = True
    assert server.counts_in_a_burst() == [4, 3, 2, 1, 1, 1]
    assert isinstance(server.outcomes[-1], KeyError)

    server.fails = False
    assert server.counts_in_a_burst() == [1, 2, 3, 4, 4, 4]


def test_the_answers_of_older_calls_do_not_undo_a_fall(server):
    server.counts_in_a_burst()
    server.fails = True
    server.counts_in_a_burst(1)
    server.fails = False

    assert server.counts_in_a_burst() == [3, 2, 1, 1, 2, 3]


def test_overdue_calls_make_room_for_one_more_at_a_time_up_to_a_limit(server, clock):
    counts = []
    for _ in range(8):
        counts.append(server.fill())
        clock.now += OVERDUE
        server.jobs.take_answers()

    assert counts == [1, 2, 3, 4, 5, 5, 5, 5]
    assert server.jobs.unanswered()[0] == ("a call", clock.now - 8 * OVERDUE)


def test_a_lost_call_does_not_slow_a_server_that_is_well_again(server, clock):
    server.fill()
    clock.now += OVERDUE
    server.jobs.take_answers()

    assert server.counts_in_a_burst(oldest=1) == [2, 3, 4, 5, 5, 5]


def test_a_call_that_can_get_no_thread_is_made_on_the_loops(server, monkeypatch):
    def start_thread(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(module, "start_thread", start_thread)
    server.jobs.start("a job", server.job())

    assert server.outcomes == ["yes"] and not server.jobs


def test_calls_really_overlap_and_their_answers_come_back_to_the_loops_thread(clock):
    def job():
        yield Call("both", lambda: together.wait(PATIENCE))
        threads.append(threading.get_ident())

    woken, together, threads = threading.Event(), threading.Barrier(2), []
    jobs = Jobs(Activity(clock), woken.set, clock)
    jobs.most = 2
    jobs.start("one", job())
    jobs.start("two", job())

    assert woken.wait(PATIENCE)
    until(lambda: jobs.take_answers() or not jobs)
    assert threads == [threading.get_ident()] * 2


def test_the_loop_stands_still_for_local_code_until_that_is_overdue(clock, monkeypatch):
    def job(function):
        try:
            yield Call("an extension", function, is_local=True)
        except KeyError:
            order.append("its own error")

    def work():
        assert not released.wait(0.01)  # long enough for a loop that does not stand still
        order.append("extension")
        raise KeyError

    order, released = [], threading.Event()
    jobs = Jobs(Activity(clock), lambda: None, clock)
    jobs.most = 1
    jobs.start("quick", job(work))
    order.append("loop")
    jobs.take_answers()
    assert order == ["extension", "loop", "its own error"]

    monkeypatch.setattr(module, "OVERDUE", 0.01)
    jobs.start("lost", job(lambda: released.wait(PATIENCE)))
    jobs.take_answers()
    assert jobs.unanswered() == [("an extension", clock.now)]
    released.set()
    until(lambda: jobs.take_answers() or not jobs)

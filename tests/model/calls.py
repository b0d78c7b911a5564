"""Plays the threads and the sleep of the loop, on a fake clock."""

import heapq
import itertools

from scanner.neutron.common import jobs


class Calls:
    """The server runs a call after one `delay`, and its answer arrives after another."""

    def __init__(self, clock, monkeypatch):
        self.clock = clock
        self.delay = lambda call: 0.02
        self.in_flight, self.most_in_flight = 0, 0
        self._events, self._numbers = [], itertools.count()
        monkeypatch.setattr(jobs, "start_thread", self._start)

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.clock.now + seconds, next(self._numbers), action))

    def finish(self):
        """Let all that is under way happen, with no loop to take it."""
        while self._events:
            at, _, action = heapq.heappop(self._events)
            self.clock.now = max(self.clock.now, at)
            action()

    def run(self, daemon, seconds):
        end = self.clock.now + seconds
        for passes in itertools.count():
            assert passes < 1000 * (seconds + 10), "the loop spins"
            while self._events and self._events[0][0] <= self.clock.now:
                heapq.heappop(self._events)[-1]()
            if self.clock.now >= end:
                return
            wait = daemon.make_pass()
            wake = min(self.clock.now + wait, end, *(at for at, *_ in self._events[:1]))
            self.clock.now = max(self.clock.now, wake)

    def _start(self, fly, wait):
        answered, (flight,) = fly.func.__self__._answered, fly.args

        def run():
            fly()
            answered.pop()
            self.after(self.delay(flight.call), answer)

        def answer():
            self.in_flight -= 1
            answered.append(flight)

        delay = self.delay(flight.call)
        if delay < wait:
            fly()
            return
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        self.after(delay, run)
        self.clock.now += wait

"""One history in which the first command or call fails, then the second, and so on through all.

Our agent and the stock one each play it with the same failure. Times are those of a fake clock.
"""

import collections
import contextlib
import itertools

import pytest

from tests.model.cloud import Cloud
from tests.model.host import start_agent
from tests.model.server import Port

POLL = 2  # seconds, the stock agent's
STRANGER = Port(98, "net2", ["web"])


class StockCloud(Cloud):
    """The same, under the stock loop."""

    def restart(self):
        self.loop = start_agent(self.kernel, self.server, self.clock, self.monkeypatch, False)
        self._scan, self._sync = None, True

    def run(self, seconds):
        """Make one pass, as `daemon_loop` does."""
        self.calls.finish()
        self.clock.now += seconds
        self._scan, self._sync = self.loop.scan_devices(self._scan, self._sync), True
        with contextlib.suppress(Exception):
            self._sync = self.loop.process_network_devices(self._scan)


class Play:
    """`failing` is a kind of command or call, an event, and which of that kind after it fails.

    That kind then goes on failing for `lasts` seconds.
    """

    def __init__(self, cloud, failing, lasts):
        self.cloud, self.kernel, self.server = cloud, cloud.kernel, cloud.server
        self.made, self.failing, self.lasts = collections.Counter(), failing, lasts
        self._event = self._fails_until = 0

    def events(self):
        cloud, server, kernel = self.cloud, self.server, self.kernel
        server.set_rules("web", [(22, None), (80, None)])
        server.set_rules("db", [(3306, "web")])
        server.add(stranger := Port(98, "net2", ["web"]))
        web, db = cloud.boot() + cloud.boot(groups=["db"])
        cloud.run(POLL)
        self._count_and_fail()
        yield server.set_rules("web", [(80, None)])
        yield (new := cloud.boot(shared_addresses=["10.7.0.1"]))
        yield server.delete(stranger)
        yield server.update(web, groups=["closed"])
        yield kernel.delete(db.device), kernel.plug(db)
        yield server.update(new[0], is_enabled=False)
        yield kernel.delete(web.device), server.delete(web)

    def openings(self):
        """Return what is open two polls after each event. The stock loop may need both."""
        seen = []
        for number, _ in enumerate(self.events()):
            self._event = number
            for _ in range(2):
                self.cloud.run(POLL)
            seen.append(self._open())
        return seen

    def _open(self):
        """Return all that passes though the server forbids it."""
        kernel, server, found = self.kernel, self.server, set()
        rules, spoofing = str(kernel.rules()), str(kernel.rules("ebtables"))
        for port in server.ports.values():
            if port.device in kernel.links and kernel.links[port.device].up:
                allowed = {number for group in port.groups for number, _ in server.rules[group]}
                states = {n: self.cloud.allows(port, n) for n in {22, 80, 3306} - allowed}
                states["all"], states["spoofing"] = (
                    port.device not in r for r in (rules, spoofing)
                )
                states["though disabled"] = not port.is_enabled
                found |= {(port.device, what) for what in states if states[what]}
        if STRANGER.device not in server.ports:
            found |= kernel.netfilter.sets.get("NIPv4web", set()) & {STRANGER.address}
        return found

    def _count_and_fail(self):
        def wrap(owner, name, kind_of):
            def failing(*arguments, **how):
                key = (kind := kind_of(*arguments)), self._event
                self.made[key] += 1
                if (*key, self.made[key]) == self.failing:
                    self._fails_until = self.cloud.clock.now + self.lasts
                if kind == self.failing[0] and self.cloud.clock.now <= self._fails_until:
                    raise RuntimeError(f"{kind} fails")
                return stock(*arguments, **how)

            stock = getattr(owner, name)
            setattr(owner, name, failing)

        netfilter = self.kernel.netfilter
        wrap(self.server, "_called", lambda method: method)
        wrap(self.kernel, "may_fail", lambda what: f"the step {what}")
        wrap(netfilter, "load", lambda program, table, *_: f"writing {program} {table}")
        wrap(netfilter, "execute", lambda command, _: command[0])


@contextlib.contextmanager
def playing(kind, calls, monkeypatch, failing=(None,), lasts=0):
    with monkeypatch.context() as patches:
        cloud = kind(calls, patches)
        yield Play(cloud, failing, lasts)
        calls.finish()
        if kind is Cloud:
            cloud.close(cloud.loop)


@pytest.mark.parametrize("lasts", [0, 5])
@pytest.mark.parametrize("part", range(4))
def test_no_failure_leaves_a_port_more_open_than_under_stock(calls, monkeypatch, part, lasts):
    with playing(Cloud, calls, monkeypatch) as sound:
        assert not any(sound.openings())
    failures = [(*key, n + 1) for key, count in sorted(sound.made.items()) for n in range(count)]
    assert len(failures) > 80

    for failing in itertools.islice(failures, part, None, 4):
        with playing(Cloud, calls, monkeypatch, failing, lasts) as ours:
            our_openings = ours.openings()
            ours.cloud.run(30)
            ours.cloud.assert_all_is_right()
            assert ours.made[failing[:2]] >= failing[2] and not ours.cloud.kernel.unfiltered
            assert ("10.0.0.1", "tcp", None) in ours.kernel.cuts, failing
        if any(our_openings):
            with playing(StockCloud, calls, monkeypatch, (*failing[:2], 1), lasts) as stock:
                theirs = [set(), *stock.openings()]
            for our, earlier, their in zip(our_openings, theirs, theirs[1:]):
                # Once a failure has lasted, either agent's next attempt may come first.
                assert our <= (their | earlier if lasts else their), failing

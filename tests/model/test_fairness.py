"""Who goes next when the server struggles. All times are those of a fake clock."""

import os
import random

import pytest

from scanner.neutron.common.jobs import OVERDUE

SEEDS = range(200 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 8)
GROUPS, REPORT = "security groups", "reporting the status"


def take(cloud, seconds_by_call):
    """Have each call take that long, there and back."""
    cloud.calls.delay = lambda call: next(
        (seconds / 2 for words, seconds in seconds_by_call.items() if words in call.what), 0.02
    )


def members_change(cloud):
    cloud.server.send("security_groups_member_updated", security_groups=["web"])


def is_filtered(cloud, port):
    return port.device in cloud.loop.sg_agent.firewall.filtered_ports


@pytest.fixture
def first(cloud):
    cloud.server.set_rules("web", [(22, "web")])
    (port,) = cloud.boot()
    cloud.run(5)
    return port


# The stock loop makes one call for each 20 new taps, and one for the group, before it wires any.
@pytest.mark.parametrize(("count", "stock_needs"), [(3, 15), (50, 40)])
def test_taps_are_plugged_while_slow_calls_about_members_never_end(
    cloud, first, count, stock_needs
):
    take(cloud, {GROUPS: 6})
    members_change(cloud)
    cloud.run(0.1)
    ports = cloud.boot(count)
    for _ in range(stock_needs):
        members_change(cloud)
        cloud.run(1)

    assert {port.status for port in ports} == {"ACTIVE"}


def test_taps_are_plugged_though_those_calls_are_made_on_the_loops_thread(cloud, first):
    def ask_slowly(*arguments):
        cloud.clock.now += 6
        members_change(cloud)
        cloud.loop.sg_agent.devices_to_refilter.add(first.device)
        return ask(*arguments)

    ask = cloud.server.security_group_info_for_devices
    cloud.server.security_group_info_for_devices = ask_slowly
    cloud.loop._scanner_daemon.jobs.most = 0
    (port,) = cloud.boot()
    cloud.run(15)

    assert port.status == "ACTIVE"


def test_a_new_taps_filters_wait_for_no_other_ports_report(cloud, first):
    take(cloud, {REPORT: 4})
    for _ in range(21):
        (port,) = cloud.boot(groups=["closed"])
        cloud.run(0.1)

        assert is_filtered(cloud, port)


def test_a_port_that_waits_to_be_reported_loses_a_group_at_once(cloud, first):
    take(cloud, {REPORT: 4})
    *_, port = cloud.boot(8)
    cloud.run(1)
    cloud.server.update(port, groups=["closed"])
    cloud.run(0.5)

    assert port.status == "BUILD" and not cloud.allows(port, 22)


def test_a_port_that_is_updated_without_end_is_plugged(cloud, first):
    take(cloud, {GROUPS: 2})
    (port,) = cloud.boot()
    for _ in range(20):
        cloud.server.update(port)
        cloud.run(0.5)

    assert "plugged" in cloud.server.events[port.device]


@pytest.mark.parametrize("seed", SEEDS)
def test_holes_are_closed_first_and_nothing_waits_for_ever(cloud, first, seed):
    chance = random.Random(seed)
    slowest = {
        words: chance.choice([0.05, 1, 4, 7]) for words in (GROUPS, REPORT, "fetching", "down")
    }
    cloud.calls.delay = lambda call: next(
        (chance.uniform(s / 4, s / 2) for words, s in slowest.items() if words in call.what), 0.02
    )
    # The update that is under way, the other kind's turn, and its own two calls at most. How slow
    # the other calls are, and how many ports wait for them, plays no part.
    hole_lasts = 2 * min(2 * slowest[GROUPS], OVERDUE) + 2 * slowest[GROUPS] + 2.5
    holes, ports = [], [first]
    cloud.server.set_rules("db", [(number, None) for number in range(1, 30)])
    (guarded,) = cloud.boot(groups=["db"])

    def boot():
        new = cloud.boot(chance.choice([1, 1, 10])) if len(ports) < 20 else []
        ports.extend(new)
        holes.extend((cloud.clock.now, lambda p=port: is_filtered(cloud, p)) for port in new)

    def revoke():
        if rules := cloud.server.rules["db"]:
            cloud.server.set_rules("db", rules[1:])
            holes.append((cloud.clock.now, lambda: not cloud.allows(guarded, rules[0][0])))

    def rebuild():
        cloud.kernel.delete(first.device)
        cloud.kernel.plug(first)

    events = [boot, revoke, rebuild, lambda: cloud.server.update(chance.choice(ports))]
    events = [boot, *chance.choices(events, k=3), lambda: members_change(cloud)]
    # Long enough to serve each port one call at a time, behind as much other work again.
    end = cloud.clock.now + 30 + 2 * 30 * sum(slowest.values())
    while len(ports) < 20 or not all(cloud.server.events[port.device] for port in ports):
        assert cloud.clock.now < end, "a port still waits"
        chance.choice(events)()
        cloud.run(chance.choice([0, 0.1, 1, 2]))
        holes[:] = [(since, is_closed) for since, is_closed in holes if not is_closed()]
        assert all(cloud.clock.now - since < hole_lasts for since, _ in holes)


def test_a_tap_that_goes_in_a_slow_restart_takes_no_running_ports_rules_with_it(cloud, first):
    take(cloud, {GROUPS: 40})
    cloud.restart()
    cloud.run(1)
    (leaving,) = cloud.boot()
    cloud.run(1)
    cloud.kernel.delete(leaving.device)
    cloud.run(15)

    assert cloud.allows(first, 22)

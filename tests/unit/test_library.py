"""`DeviceScanner`, an observing `Agent` and the manager mixin, on links in memory."""

import asyncio
import contextlib
import itertools
import pickle
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scanner import Changes, DeviceScanner, Link, ScannerError
from scanner.agent import Agent, Wiring
from scanner.neutron import ScannerManagerMixin
from scanner.notify import PortFailedError, Sink
from scanner.testing import FakeNamespace
from tests.helpers import PATIENCE, AsleepError, interrupted, make_port, signalled, until


@pytest.fixture
def links():
    links = FakeNamespace()
    links.add("tap0")
    return links


@pytest.fixture(params=[False, True], ids=["foreground", "background"])
def devices(request, links):
    with DeviceScanner(netns=links, background=request.param) as devices:
        yield devices


def test_a_loop_starts_with_what_is_there_and_gives_no_empty_changes(links, devices):
    loop = iter(devices)
    assert next(loop).added == {"tap0"}

    links.add("eth0")
    links.set("tap0", mac="02:00:00:00:00:99")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(next, loop)
        until(devices._feeds.last.waker._one_sleeper.locked)
        links.add("tap1")
        assert second.result().added == {"tap1"}
    assert not devices.scan_changes()


def test_a_second_loop_starts_with_what_is_there_and_what_went(links, devices):
    links.add("tap1")
    next(iter(devices))
    links.delete("tap0")
    first = next(iter(devices))

    assert (first.added, first.removed) == ({"tap1"}, {"tap0"})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_close_on_another_thread_ends_the_loop(devices, is_async):
    async def collect():
        return [changes async for changes in devices]

    with ThreadPoolExecutor() as pool:
        loop = pool.submit(lambda: asyncio.run(collect()) if is_async else list(devices))
        until(lambda: devices._feeds.last.waker._sleepers)
        devices.close()

        assert [changes.added for changes in loop.result(PATIENCE)] == [{"tap0"}]
    until(lambda: devices._feeds.last.source.sockets[0].fileno() == -1)


@pytest.mark.parametrize("turns", range(5))
def test_a_cancelled_task_loses_no_change(links, devices, turns):
    async def main():
        loop = devices.__aiter__()
        await loop.__anext__()
        task = asyncio.ensure_future(loop.__anext__())
        links.add("tap1")
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await task
        return await asyncio.wait_for(loop.__anext__(), PATIENCE)

    assert asyncio.run(main()).added == {"tap1"}


@pytest.mark.parametrize("cancelled", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("then", ["change", "close"])
def test_an_async_loop_goes_on_when_one_that_overlaps_it_is_cancelled(
    links, devices, cancelled, then
):
    async def next_added(loop):
        async for changes in loop:
            return changes.added

    async def main():
        tasks = []
        for _ in range(2):
            loop = devices.__aiter__()
            await loop.__anext__()
            tasks.append(asyncio.ensure_future(next_added(loop)))
            await asyncio.sleep(0)
        tasks[cancelled].cancel()
        await asyncio.wait([tasks.pop(cancelled)])
        links.add("tap1") if then == "change" else devices.close()
        return await asyncio.wait_for(tasks[0], PATIENCE)

    assert asyncio.run(main()) == ({"tap1"} if then == "change" else None)


def test_a_loop_goes_on_after_a_signal_handler_raised_in_its_sleep(links, devices):
    errors = iter([AsleepError])

    def interrupt():
        if error := next(errors, None):
            raise error

    loop = iter(devices)
    next(loop)
    asleep = devices._feeds.last.waker._one_sleeper.locked
    with signalled(interrupt, when=asleep), pytest.raises(AsleepError):
        next(loop)
    links.add("tap1")

    assert next(loop).added == {"tap1"}


@pytest.mark.parametrize("scan", ["scan_devices", "scan_changes"])
@pytest.mark.parametrize("closes", ["before the scan", "after the scan"])
def test_a_close_in_the_body_of_a_wait_loop_ends_it_and_later_calls_raise(devices, scan, closes):
    scans = []
    while devices.wait():
        if closes == "before the scan":
            devices.close()
        scans.append(getattr(devices, scan)())
        devices.close()

    assert [set(found.links) for found in scans] == [{"tap0"}]
    for call in (getattr(devices, scan), devices.wait):
        with pytest.raises(ScannerError, match="closed"):
            call()


@pytest.mark.parametrize("field", ["carrier", "mac"])
def test_only_who_asks_is_told_of_a_carrier_or_a_mac(links, devices, field):
    links.set("tap0", up=True)
    value = {"carrier": True, "mac": "02:00:00:00:00:99"}[field]
    with DeviceScanner(netns=links, also_report=[field]) as asking:
        devices.scan_changes(), asking.scan_changes()
        links.set("tap0", **{field: value})
        changes = asking.scan_changes()

    assert changes.changed == {"tap0"} and getattr(changes.links["tap0"], field) == value
    assert not devices.wait(0) and getattr(devices.scan_devices().links["tap0"], field) == value


def test_every_field_of_a_link_counts(links):
    without = links.set("tap0", up=True)
    link = links.set("tap0", carrier=True)

    assert link != without and without.carrier is False
    assert link == Link("tap0", 2, link.mac, "tun", None, 1500, True, carrier=True)
    assert "carrier=True" in repr(link) and link._asdict()["carrier"] is True


def test_every_field_of_changes_counts(links, devices):
    devices.scan_changes()
    link = links.set("tap0", mtu=9000)
    links.delete("tap0")
    changes = devices.scan_changes()

    assert changes == Changes(set(), set(), {"tap0"}, set(), set(), {}, {}, {"tap0": link})
    assert changes != changes._replace(removed_links={}) and "mtu=9000" in repr(changes)
    assert pickle.loads(pickle.dumps(changes)) == changes


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"kinds": "tap"}, 'a tap "tun"'),
        ({"kinds": []}, "no kind is given"),
        ({"also_report": "speed"}, 'takes "carrier" and "mac"'),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(links, how, cause):
    with pytest.raises(ValueError, match=cause):
        DeviceScanner(netns=links, **how)


@pytest.mark.parametrize("fields", [{"up": "no"}, {"carrier": None}, {"name": 5}, {"master": 2.5}])
def test_the_fake_refuses_a_field_of_the_wrong_type_by_name(links, fields):
    with pytest.raises(ScannerError, match=f"{min(fields)}"):
        links.set("tap0", **fields)


def test_a_fake_bridge_is_full_at_1023_ports(links):
    links.add("br0", "bridge")
    for number in range(1023):
        links.set(links.add(f"port{number}").name, master="br0")

    with pytest.raises(OSError, match="1,023 ports"):
        links.set("tap0", master="br0")


def test_the_manager_mixin_runs_on_links_in_memory(links):
    manager = type("Manager", (ScannerManagerMixin,), {"scanner_netns": links})()
    with manager.device_scanner:
        assert manager.get_devices_modified_timestamps(manager.get_all_devices()) == {"tap0": 2}


def test_an_observing_agent_reports_a_rebuild(links):
    with Agent(netns=links) as agent:
        agent.start()
        with agent.waiter.expect("tap0", ["unplugged", "plugged"], PATIENCE) as events:
            links.delete("tap0")
            links.add("tap0")

    assert [event.ifindex for event in events] == [2, 3]


def test_an_agent_never_wires_real_links_for_a_namespace_in_memory(links):
    with pytest.raises(ScannerError, match="your own wiring"):
        Agent(netns=links, ports=[])


def test_a_port_that_no_prefix_covers_fails_with_that_cause(links):
    port, how = make_port(1), {"prefixes": ["tap9"], "max_attempts": 1}
    links.add(port.device)
    with Agent(netns=links, ports=[], wiring=Wiring(), **how) as agent:
        agent.start()
        with (
            pytest.raises(PortFailedError, match="no prefix covers its device"),
            agent.waiter.expect(port.id, timeout=PATIENCE),
        ):
            agent.bind(port)

        assert "no prefix covers" in agent.status()["ports"][0]["why"]


@pytest.mark.parametrize("as_sink", [False, True])
def test_a_subscriber_that_exits_is_logged_and_gets_the_next_event(links, caplog, as_sink):
    seen, exits = queue.SimpleQueue(), iter([True])

    def take(event):
        if next(exits, False):
            sys.exit(3)
        seen.put(event.device)

    sink = type("Exiting", (Sink,), {"deliver": lambda _, events: list(map(take, events))})()
    with Agent(netns=links) as agent:
        agent.add_sink(sink) if as_sink else agent.subscribe(take)
        agent.start()
        links.add("tap1")

        assert agent.flush(PATIENCE) and "tap1" in [seen.get() for _ in range(seen.qsize())]
    assert [record.levelname for record in caplog.records].count("ERROR") == 1


@pytest.mark.parametrize("started", [False, True])
def test_a_signal_handler_may_close_an_agent_at_any_line_of_its_close(links, started):
    threads = threading.active_count()
    for line in itertools.count():
        agent = Agent(netns=links)
        if started:
            agent.start()
        result, handled = interrupted(agent.close, line, agent.close, ("scanner.", "threading"))

        assert result is None and not agent.status()["running"], line
        if not handled:
            break
    until(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize(
    ("arguments", "taken"),
    [
        ({}, "tap0 tap1"),
        ({"kinds": ["veth"]}, "a0 tap1"),
        ({"kinds": "veth,bridge"}, "a0 br0 tap1"),
        ({"kinds": ["veth"], "prefixes": ("tap",)}, "tap1"),
        ({"prefixes": "*"}, "a0 br0 tap0 tap1"),
        ({"prefixes": ["tap", "*"]}, "a0 br0 tap0 tap1"),
        ({"prefixes": "br*"}, "br0"),
        ({"prefixes": "a,br"}, "a0 br0"),
    ],
)
def test_the_library_chooses_links_as_the_command_does(links, arguments, taken):
    for name, kind in [("tap1", "veth"), ("a0", "veth"), ("br0", "bridge")]:
        links.add(name, kind)

    with DeviceScanner(netns=links, **arguments) as scan, Agent(netns=links, **arguments) as agent:
        agent.start()

        assert sorted(scan.get_all_devices()) == taken.split()
        assert sorted(row["device"] for row in agent.status()["ports"]) == taken.split()


@pytest.mark.parametrize("arguments", [{"kinds": "tun, veth"}, {"prefixes": "tap,"}])
def test_a_list_in_a_string_that_would_match_nothing_is_refused(links, arguments):
    with pytest.raises(ScannerError, match=r"no space|empty"):
        DeviceScanner(netns=links, **arguments)


def test_async_with_closes_the_scanner(links):
    async def use():
        async with DeviceScanner(netns=links) as devices:
            assert devices.get_all_devices() == {"tap0"}
        return devices

    with pytest.raises(ScannerError, match="closed"):
        asyncio.run(use()).scan_changes()


def test_a_fake_link_is_added_with_the_fields_that_set_takes(links, devices):
    bridge = links.add("br0", "bridge")
    devices.scan_changes()
    for wrong in ({"master": "nowhere"}, {"mtu": 1}, {"colour": "red"}):
        with pytest.raises(ScannerError):
            links.add("tap1", **wrong)
    assert not devices.scan_changes()

    tap = links.add("tap1", master="br0", mtu=1450, up=True, carrier=True)

    assert tap == Link("tap1", bridge.ifindex + 1, tap.mac, "tun", bridge.ifindex, 1450, True, True)
    assert devices.scan_changes().links == {"tap1": tap}

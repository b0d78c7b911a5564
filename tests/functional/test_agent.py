"""`Agent` as an importer uses it."""

import os
import select
import threading

import pytest

from scanner import DeviceScanner, ScannerError
from scanner.agent import Agent, PortsFile, Wiring
from scanner.hotplug import HotplugReconciler
from scanner.notify import PortFailedError, Sink, split_vifs
from tests.helpers import BRIDGE, PATIENCE, make_port, signalled, until, vm_port, write_ports

PORT, OTHER = make_port(1), make_port(2)


@pytest.fixture
def start(host):
    agents = []

    def start(**arguments):
        agent = Agent(**arguments)
        agents.append(agent)
        events = []
        agent.subscribe(events.append)

        def news():
            assert agent.flush(PATIENCE)
            return [f"{event.event} {event.reason}" for event in map(events.pop, [0] * len(events))]

        agent.start()
        return agent, news

    yield start
    for agent in agents:
        agent.close()


def test_an_observed_device_is_plugged_while_it_exists(host, start):
    host.add_tap("tapold")
    host.add("br0", "bridge")
    _, news = start()
    assert news() == ["plugged present"]

    host.boot("tap0", "br0")
    host.set("tap0", address="fe:16:3e:00:00:01", mtu=1450)
    assert news() == ["plugged added"]
    host.attach("tap0", None)
    host.set("tap0", up=False)
    assert news() == []
    host.delete("tap0")
    assert news() == ["unplugged removed"]


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_a_rebuild_while_the_loop_is_busy_is_replugged(host, start, same_ifindex):
    host.add_tap("tap0")
    scans = []

    def on_scan(info):
        scans.append(info)
        if len(scans) == 1:
            host.rebuild("tap0", same_ifindex)

    _, news = start(on_scan=on_scan)

    assert news() == ["plugged present", "unplugged replugged", "plugged replugged"]
    assert scans[1].replugged == {"tap0"}


def test_on_scan_may_edit_its_scan(host, start):
    def on_scan(info):
        for value in info.values():
            value.clear()

    host.add_tap("tap0")
    _, news = start(on_scan=on_scan)
    host.delete("tap0")

    assert news() == ["plugged present", "unplugged removed"]


def test_a_rebuild_is_awaited_in_two_steps_or_in_one(host, start):
    host.add_tap(PORT.device)
    agent, _ = start(ports=[PORT])

    with agent.waiter.expect([PORT.id], "unplugged", PATIENCE) as destroyed:
        host.delete(PORT.device)
    with agent.waiter.expect([PORT.id], "unplugged", 0) as stopped:
        pass
    with agent.waiter.expect([PORT.id], "plugged", PATIENCE) as spawned:
        host.add_tap(PORT.device)
    with agent.waiter.expect([PORT.device], ["unplugged", "plugged"], PATIENCE) as rebuilt:
        host.rebuild(PORT.device, same_ifindex=True)

    assert [event.seq for event in destroyed + stopped + spawned + rebuilt] == [2, 3, 4, 5]


def test_a_change_from_before_the_registration_does_not_count(host, start):
    agent, _ = start()
    host.add_tap("tap0")  # the loop has not seen it yet

    with (
        pytest.raises(TimeoutError, match="no plugged event for tap0"),
        agent.waiter.expect("tap0", timeout=0),
    ):
        agent.flush(PATIENCE)


def test_a_server_with_both_kinds_of_port_waits_for_each_at_its_step(host, start):
    early, late = vm_port(1), vm_port(2)
    agent, _ = start(ports=[early])
    host.boot(early.device, BRIDGE)
    agent.flush(PATIENCE)
    agent.unbind(early.id)
    vifs = [{"id": early.id, "vnic_type": "direct-physical"}, {"id": late.id, "type": "bridge"}]
    bind_time, plug_time = split_vifs(vifs)

    with agent.waiter.expect(bind_time, timeout=PATIENCE) as first:
        agent.set_ports([early, late])
        agent.flush(PATIENCE)  # the event has come before anybody waits
    with agent.waiter.expect(plug_time, timeout=PATIENCE) as second:
        host.boot(late.device, BRIDGE)

    reasons = [(event.port_id, event.reason) for event in first + second]
    assert reasons == [(early.id, "bound"), (late.id, "added")]


def test_a_port_that_fails_ends_the_wait(host, start):
    bad = make_port(1, mtu=100_000)
    agent, _ = start(ports=[bad], max_attempts=2, retry_delay=0.001)

    with pytest.raises(PortFailedError, match="MTU 100000"), agent.waiter.expect(bad.id):
        host.add_tap(bad.device)


def test_stopping_the_agent_ends_a_wait(start):
    agent, _ = start()

    with pytest.raises(ScannerError, match="has stopped"), agent.waiter.expect("tap0"):
        agent.stop()


def test_endless_hotplug_is_bounded_and_holds_up_nothing(host, neighbour, clock):
    a, b, c = (f"02:00:00:00:00:0{letter}" for letter in "abc")
    attempts = []

    def attach(mac):
        attempts.append(mac)
        if mac == b:
            raise RuntimeError("no slot")
        neighbour.host.add(f"eth{mac[-1]}", "veth", address=mac)

    attach(a)
    with DeviceScanner(["eth"], key="mac", netns=neighbour.name) as found:
        reconciler = HotplugReconciler(found, attach, pytest.fail, max_attempts=3, clock=clock)
        first = reconciler.reconcile([a, b, c])
        for _ in range(30):
            clock.now += 1
            last = reconciler.reconcile([a, b, c])

    assert first.missing == {b} and attempts == [a, b, c, b, b]
    assert last.failed == {b: "no slot"} and not last.converged


def test_a_packet_crosses_the_bridge_after_a_rebuild(host, start, real_taps):
    agent, news = start(ports=[PORT, OTHER])
    with agent.waiter.expect([PORT.id, OTHER.id], timeout=PATIENCE):
        host.add_tap(PORT.device)
        receiver = host.open_tap(OTHER.device)
    with agent.waiter.expect(PORT.id, ["unplugged", "plugged"], PATIENCE):
        host.delete(PORT.device)
        sender = host.open_tap(PORT.device)
    news()
    frame = b"\xff" * 6 + b"\x02\0\0\0\0\x01" + b"\x88\xb5" + b"hello".ljust(46)

    def crossed():
        os.write(sender, frame)
        return select.select([receiver], [], [], 0)[0] and os.read(receiver, 2048) == frame

    assert until(crossed)
    os.close(sender)
    os.close(receiver)
    assert news() == []  # neither traffic nor carrier is news


def test_bad_subscribers_and_sinks_hold_up_nothing(host, start, caplog):
    class Down(Sink):
        up = False

        def deliver(self, events):
            if not self.up:
                raise OSError("no route")
            delivered.extend(event.seq for event in events)

    def raising(event):
        raised.append(event.seq)
        raise RuntimeError("a bug")

    delivered, raised, good, release, down = [], [], [], threading.Event(), Down()
    agent, _ = start(ports=[PORT, OTHER])
    agent.subscribe(lambda event: release.wait(PATIENCE))
    agent.subscribe(raising)
    agent.add_sink(down, "down")
    agent.subscribe(good.append)
    for count, port in enumerate([PORT, OTHER], 1):
        host.add_tap(port.device)
        until(lambda count=count: len(good) == len(raised) == count)

    expected = {"name": "down", "backlog": 2, "lost": 0, "error": "no route"}
    until(lambda: expected in agent.status()["sinks"])
    down.up = True
    release.set()
    assert agent.flush(PATIENCE) and delivered == raised == [1, 2]
    assert "a bug" in caplog.text


def test_unsubscribing_ends_the_calls(host, start):
    agent, news = start()
    events = []
    agent.subscribe(events.append)()
    host.add_tap("tap0")

    assert news() == ["plugged added"] and events == []


def test_a_named_subscriber_goes_on_where_it_left_off(host, tmp_path):
    seen = []
    for run, name in enumerate(["mine", None, "mine"]):
        host.add_tap(f"tap{run}")
        with Agent(state_file=tmp_path / "state.db") as agent:
            if name:
                agent.subscribe(seen.append, name)
            agent.start()
            agent.flush(PATIENCE)

    assert [(event.seq, event.device) for event in seen] == [(1, "tap0"), (2, "tap1"), (3, "tap2")]


def test_an_importer_brings_its_own_wiring(host, start):
    class Mine(Wiring):
        def wire(self, port, link):
            wired.append((port, link))

    wired, vm = [], vm_port(1)
    _, news = start(ports=[vm], wiring=Mine())
    tap = host.add_tap(vm.device)

    assert news() == ["plugged added"] and wired == [(vm, tap)]
    assert host.link(vm.device) == tap and host.writer.find(BRIDGE) is None


def test_wiring_gets_the_mac_that_the_device_has_now(host, start, mocker):
    wiring = Wiring()
    wire = mocker.patch.object(wiring, "wire")
    host.add_tap(PORT.device)
    agent, news = start(ports=[], wiring=wiring)
    host.set(PORT.device, address="fe:00:00:00:00:01")
    agent.bind(PORT)

    assert news() == ["plugged bound"] and wire.call_args.args[1].mac == "fe:00:00:00:00:01"


def test_wiring_in_another_namespace(host, neighbour, start):
    untouched = host.add_tap(PORT.device)
    neighbour.add_tap(PORT.device)
    _, news = start(ports=[PORT], netns=neighbour.name)

    assert news() == ["plugged present"]
    assert neighbour.host.link(PORT.device).master == neighbour.host.link(BRIDGE).ifindex
    assert host.link(PORT.device) == untouched and host.writer.find(BRIDGE) is None


def test_a_changed_ports_file_is_noticed_unasked(host, start, tmp_path):
    host.add_tap(PORT.device)
    agent, _ = start(ports=PortsFile(tmp_path / "ports.json"))

    with agent.waiter.expect(PORT.id, timeout=PATIENCE):
        write_ports(tmp_path / "ports.json", [PORT])
    with pytest.raises(ScannerError, match="come from its ports file"):
        agent.bind(OTHER)


def test_run_ends_on_a_stop_from_a_signal_handler(host):
    host.add_tap("tap0")
    events = []
    with Agent() as agent:
        agent.subscribe(events.append)
        with signalled(agent.stop, when=lambda: events):
            agent.run()

        with pytest.raises(ScannerError, match="only once"):
            agent.run()


def test_close_frees_every_descriptor_and_thread(tmp_path):
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before = held()
    with Agent(ports=PortsFile(tmp_path / "ports.json"), state_file=tmp_path / "db") as agent:
        agent.subscribe(print)
        agent.start()

    until(lambda: all(now <= then for now, then in zip(held(), before)))


def test_misuse_is_named(start):
    with pytest.raises(ScannerError, match="only observes"):
        start()[0].bind(PORT)
    with pytest.raises(ValueError, match="wiring needs ports"):
        Agent(wiring=Wiring())
    with pytest.raises(ValueError, match='must take "tap"'):
        Agent(ports=[], prefixes=["veth"])
    with pytest.raises(TypeError, match="PortsFile"):
        Agent(ports="ports.json")
    with pytest.raises(ValueError, match="cooldown"):
        Agent(cooldown=float("nan"))


def test_an_observer_forgets_devices_that_went(host, start):
    host.add_tap("tap0")
    agent, news = start()
    host.delete("tap0")
    news()

    assert agent.status()["ports"] == []


def test_status_tells_of_a_namespace_that_was_deleted(neighbour, start):
    agent, _ = start(netns=neighbour.name)
    assert agent.status()["errors"] == []
    neighbour.close()

    assert "restart the agent" in agent.status()["errors"][0]

"""A scanner among threads, event loops, namespaces and users."""

import asyncio
import contextlib
import os
import resource
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scanner import DeviceScanner, ScannerError
from scanner.agent import Agent
from scanner.netlink import messages
from tests.functional.host import Neighbour
from tests.functional.processes import python
from tests.helpers import PATIENCE, make_port, signalled, until


@pytest.fixture(params=[False, True], ids=["foreground", "background"])
def devices(request, host):
    host.add_tap("tap0")
    with DeviceScanner(background=request.param) as devices:
        devices.scan_devices()
        yield devices


@pytest.fixture
def sleeping(devices):
    """Return the future of a `wait` that is asleep on another thread."""
    with ThreadPoolExecutor() as pool:

        def start():
            future = pool.submit(devices.wait, PATIENCE)
            until(devices._feeds.last.waker._one_sleeper.locked)
            return future

        yield start


def readable(devices):
    return bool(select.select([devices], [], [], 0)[0])


def test_listing_on_another_thread_takes_nothing_from_the_loop(host, devices):
    before = devices.scan_devices()
    host.add_tap("tap1")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(devices.get_all_devices).result() == {"tap0", "tap1"}

    assert readable(devices) and devices.wait(0)
    assert devices.scan_devices(before)["added"] == {"tap1"}
    assert not devices.wait(0) and not readable(devices)


def test_a_descriptor_that_is_asked_for_late_shows_the_news_that_waits(host, devices):
    host.add_tap("tap1")

    assert devices.wait(PATIENCE) and readable(devices)


def test_scan_changes_takes_the_news_and_the_marks(host, devices):
    tap = host.add_tap("tap1")
    devices.mark_updated("tap0")
    news = devices.scan_changes()

    assert (news.added, news.updated, news.links["tap1"]) == ({"tap1"}, {"tap0"}, tap)
    assert not devices.wait(0) and not any(devices.scan_changes())


def test_a_change_wakes_every_waiter(host, sleeping):
    waits = [sleeping(), sleeping()]
    host.add_tap("tap1")

    assert [wait.result() for wait in waits] == [True, True]


def test_a_waiter_wakes_though_another_thread_read_the_message(host, devices, sleeping):
    wait = sleeping()
    with devices._feeds.last.lock:
        host.add_tap("tap1")
        devices.get_all_devices()

    assert wait.result() is True


def test_a_mark_wakes_the_waiter_and_is_reported_once(devices, sleeping):
    before = devices.scan_devices()
    wait = sleeping()
    devices.mark_updated("tap0", "tapmissing")

    assert wait.result() is True and readable(devices)
    after = devices.scan_devices(before)
    assert after["updated"] == {"tap0"} and not after.replugged
    assert not devices.scan_devices(after)["updated"]


def test_other_links_and_marks_for_missing_devices_do_not_end_a_wait(host, devices):
    host.add("br0", "bridge")
    devices.mark_updated("tapmissing")

    assert devices.wait(0.02) is False


def test_close_wakes_a_waiter(devices, sleeping):
    wait = sleeping()
    devices.close()

    assert wait.result(PATIENCE / 2) is False


def test_a_signal_handler_may_close(devices):
    with signalled(devices.close, when=devices._feeds.last.waker._one_sleeper.locked):
        assert devices.wait() is False


@pytest.mark.parametrize(
    "call", ["scan_devices", "scan_changes", "wait", "fileno", "get_all_devices"]
)
def test_a_closed_scanner_says_so(devices, call):
    devices.close()
    devices.close()

    with pytest.raises(ScannerError, match="closed"):
        getattr(devices, call)()


@pytest.mark.parametrize("background", [False, True])
def test_close_frees_every_descriptor_and_thread(background):
    def held():
        return set(os.listdir("/proc/self/fd")), set(threading.enumerate())

    before = held()
    with DeviceScanner(background=background) as devices:
        devices.fileno()
        assert len(held()[1] - before[1]) == background

    assert all(len(now) <= len(then) for now, then in zip(held(), before))


def test_a_background_reader_keeps_a_busy_caller_from_overflowing(host):
    host.add_tap("tap0")
    with DeviceScanner(receive_buffer=32768, background=True) as devices:
        for done in range(1, 31):
            host.flood("tap0", 10)
            until(lambda done=done: devices.stats.events >= 10 * done)

        assert devices.stats.overflows == 0


def test_asyncio_waits_on_fileno(host, devices):
    async def main():
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        before = devices.scan_devices()
        loop.add_reader(devices.fileno(), news.set)
        loop.call_soon(host.rebuild, "tap0")
        await asyncio.wait_for(news.wait(), PATIENCE)
        return devices.scan_devices(before)

    assert asyncio.run(main()).replugged == {"tap0"}


def test_descriptors_past_1023_work(host):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    filler = [os.dup(2) for _ in range(1030)]
    try:
        with DeviceScanner() as devices:
            assert devices.fileno() > 1023 and devices.wait(0.01) is False
    finally:
        for fd in filler:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("background", [False, True])
def test_under_eventlet(host, neighbour, background):
    neighbour.add_tap("tapthere")
    output = python(f"""
import eventlet; eventlet.monkey_patch()
import select
from scanner import DeviceScanner
from scanner.agent import Agent, Port
from scanner.cli.demo.links import LinkMaker

maker = LinkMaker()
with DeviceScanner(background={background}) as devices:
    info = devices.scan_devices()
    waits = [eventlet.spawn(devices.wait, {PATIENCE}) for _ in range(2)]
    selected = eventlet.spawn(select.select, [devices.fileno()], [], [], {PATIENCE})
    eventlet.sleep(0)
    with DeviceScanner(netns="other") as there:
        print(*there.get_all_devices())
    maker.add_tap("tap0")
    print(*devices.get_all_devices(), *(wait.wait() for wait in waits), len(selected.wait()[0]))
    print(*devices.scan_devices(info)["added"])
    last = eventlet.spawn(devices.wait)
    eventlet.sleep(0)
print(last.wait())
with Agent(ports=[]) as agent:
    agent.start()
    with agent.waiter.expect("tap0", timeout={PATIENCE}) as events:
        agent.bind(Port("0", "net"))
print(events[0].reason)
""")

    assert output.split("\n") == ["tapthere", "tap0 True True 1", "tap0", "False", "bound", ""]


@pytest.mark.parametrize("by", ["name", "path"])
def test_another_namespace(host, neighbour, by):
    host.add_tap("taphere")
    with DeviceScanner(netns=getattr(neighbour, by)) as devices:
        neighbour.add_tap("tapthere")

        assert devices.get_all_devices() == {"tapthere"}
        assert set(host.kernel()) == {"taphere"}


def test_a_missing_namespace_is_refused_and_not_made():
    with pytest.raises(ScannerError, match='namespace "nowhere" does not exist'):
        DeviceScanner(netns="nowhere")

    assert not os.path.exists("/run/netns/nowhere")


def test_a_path_that_is_no_namespace_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path, tmp_path / "fifo", "/proc/self/ns/uts", ""):
        with pytest.raises(ScannerError, match="not a network namespace"):
            DeviceScanner(netns=path)


def test_reading_our_own_namespace_needs_no_privilege(host, neighbour):
    host.add_tap("tap0")
    output = python("""
from scanner import DeviceScanner, ScannerError
from scanner.netlink import namespace

namespace.libc("unshare", namespace.CLONE_NEWUSER)  # no capability counts out here any more
for netns in (None, "/proc/self/ns/net", "other"):
    try:
        print(*DeviceScanner(netns=netns).get_all_devices())
    except ScannerError as error:
        print(error)
""")

    assert output.splitlines()[:2] == ["tap0", "tap0"]
    assert "needs root or CAP_SYS_ADMIN" in output


def test_importing_has_no_side_effects():
    output = python("""
import logging, os, sys, threading
before = os.listdir("/proc/self/fd")
import scanner, scanner.agent, scanner.hotplug, scanner.neutron, scanner.notify.nova
print(os.listdir("/proc/self/fd") == before, threading.active_count(), logging.root.handlers)
heavy = "oslo", "pyroute2", "neutron", "eventlet", "keystone"
print([name for name in sys.modules if name.startswith(heavy)])
""")

    assert output == "True 1 []\n[]\n"


def test_scanning_loads_no_heavy_module(host):
    output = python("""
import sys, scanner
scanner.DeviceScanner().scan_devices()
print({"pyroute2", "ctypes"}.intersection(sys.modules))
""")

    assert output == "set()\n"


def test_another_system_gets_a_clear_error(mocker):
    mocker.patch.object(sys, "platform", "darwin")

    with pytest.raises(ScannerError, match="needs Linux"):
        DeviceScanner()


def test_both_loops_see_a_rebuild_and_end_at_a_close(host, devices):
    async def main():
        seen = []
        async for changes in devices:
            seen.append(changes.replugged)
            devices.close() if changes.replugged else host.rebuild("tap0")
        return seen

    loop = iter(devices)
    assert next(loop).added == {"tap0"}
    host.rebuild("tap0")
    assert next(loop).replugged == {"tap0"}
    assert asyncio.run(main()) == [set(), {"tap0"}] and list(loop) == []


def test_kinds_choose_links_of_any_name(host):
    with DeviceScanner(None, kinds="bridge") as bridges, DeviceScanner(kinds=["veth"]) as veths:
        for name, kind in [("br0", "bridge"), ("tapbr", "bridge"), ("tapveth", "veth")]:
            host.add(name, kind)

        assert bridges.get_all_devices() == {"br0", "tapbr"}
        assert veths.get_all_devices() == {"tapveth", "veth0"}


def test_a_guest_that_opens_its_tap_is_a_change_only_for_who_asks(host, real_taps, devices):
    host.set("tap0", up=True)
    with DeviceScanner(also_report=["carrier"]) as asking:
        assert not asking.scan_changes().links["tap0"].carrier
        devices.scan_changes()
        with open(host.open_tap("tap0")):
            assert asking.wait(PATIENCE) and asking.scan_changes().links["tap0"].carrier
            assert not devices.wait(0)


def test_a_namespace_that_is_deleted_or_made_again_shows_as_stale(neighbour, devices):
    with DeviceScanner(netns=neighbour.name) as there:
        assert not there.is_stale() and not devices.is_stale()
        neighbour.close()
        assert there.is_stale()
        with contextlib.closing(Neighbour(neighbour.name)):
            assert there.is_stale()


def test_a_relative_path_leads_to_the_same_namespace_after_a_chdir(neighbour, monkeypatch, caplog):
    port = make_port(1)
    monkeypatch.chdir("/run")
    with DeviceScanner(netns="netns/other") as there, Agent(netns="netns/other", ports=[]) as agent:
        monkeypatch.chdir("/")
        neighbour.add_tap(port.device)
        agent.start()
        with agent.waiter.expect(port.id, timeout=PATIENCE):
            agent.bind(port)

        assert not there.is_stale() and agent.status()["errors"] == []
        assert "Guests can reach" not in caplog.text


@pytest.mark.parametrize("background", [False, True])
def test_250_scanners_fit_the_usual_limit_and_running_out_says_so(host, neighbour, background):
    output = python(f"""
import errno, os, resource
from scanner import DeviceScanner, ScannerError

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
scanners = []
try:
    while True:
        scanners.append(DeviceScanner(netns="other", receive_buffer=4096, background={background}))
        scanners[-1].fileno()
except ScannerError as error:
    print(len(scanners) >= 250, "Too many open files" in str(error))
""")

    assert output == "True True\n"


def test_a_scanner_uses_only_what_selinux_allows_neutrons_agent(host):
    """That is pipes, route sockets and the messages that the policy has a class for."""
    output = python("""
import socket, sys
from scanner import DeviceScanner
from scanner.netlink import messages

families, kinds, frame = set(), set(), messages.frame
sys.addaudithook(lambda what, args: what == "socket.__new__" and families.add(args[1]))
messages.frame = lambda kind, *rest: kinds.add(kind) or frame(kind, *rest)
with DeviceScanner(background=True) as devices:
    devices.fileno()
    devices.wait(0.001)
print(families == {socket.AF_NETLINK}, kinds == {messages.RTM_GETLINK})
""")

    assert output == "True True\n"


def test_a_link_that_an_interrupted_dump_skipped_is_not_taken_for_gone(host, mocker):
    """Older kernels can skip one. This kernel cannot, so its replies are edited."""
    for name in ("tap0", "tap1", "tapgone"):
        host.add_tap(name)
    with DeviceScanner(receive_buffer=4096) as devices:
        devices.scan_changes()
        request = devices._feeds.last.source._channel.request

        def skipping(kind, flags, body):
            for reply, reply_flags, data in request(kind, flags, body):
                if flags != messages.NLM_F_DUMP:
                    yield reply, reply_flags, data
                elif b"tap0\0" not in data:
                    yield reply, reply_flags | messages.NLM_F_DUMP_INTR, data

        mocker.patch.object(devices._feeds.last.source._channel, "request", skipping)
        host.flood("tap1")
        host.delete("tapgone")
        changes = devices.scan_changes()

    assert (changes.removed, changes.replugged) == ({"tapgone"}, set())
    assert changes.updated == {"tap0", "tap1"}

"""A scanner or an agent that is open when its process forks."""

import pytest

from tests.functional.processes import python
from tests.helpers import PATIENCE

START = f"""
import os, select, signal, sys
from scanner import DeviceScanner
from scanner.cli.demo.links import LinkMaker

signal.alarm({PATIENCE})
LinkMaker().add_tap("tap0")
"""


@pytest.mark.parametrize("background", [False, True])
def test_parent_and_child_each_get_every_change(host, background):
    output = python(f"""{START}
devices = DeviceScanner(background={background})
devices.scan_changes()
LinkMaker().rebuild("tap0")
if pid := os.fork():
    os.waitpid(pid, 0)
    changes = devices.scan_changes()
    print(*changes.replugged, *changes.added)
else:
    first = devices.scan_changes()
    LinkMaker().add_tap("tap1")
    print(*first.replugged, devices.wait({PATIENCE}), *devices.scan_changes().added, flush=True)
    devices.close()
    os._exit(0)
""")

    assert output == "tap0 True tap1\ntap0 tap1\n"


@pytest.mark.parametrize("background", [False, True])
def test_a_daemon_goes_on_sleeping_on_the_descriptor_that_it_had(host, background):
    output = python(f"""{START}
devices = DeviceScanner(background={background})
fd = devices.fileno()
devices.scan_changes()
if os.fork():
    os._exit(0)
for name in ("tap1", "tap2"):
    LinkMaker().add_tap(name)
    print(select.select([fd], [], [], {PATIENCE})[0] == [fd], *devices.scan_changes().added)
""")

    assert output == "True tap1\nTrue tap2\n"


def test_a_daemon_that_closed_and_reused_its_descriptors_keeps_them_and_its_scanner(host):
    output = python(f"""{START}
devices = DeviceScanner()
devices.fileno()
if os.fork():
    os._exit(0)
os.closerange(3, 100)
files = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
print(*devices.scan_changes().added)
devices.close()
print(all(os.read(fd, 1) == b"" for fd in files))
""")

    assert output == "tap0\nTrue\n"


def test_a_forked_worker_does_not_keep_a_closed_agents_lock(host, tmp_path):
    output = python(f"""{START}
from scanner.agent import Agent

end_of_parent, _ = os.pipe()
with Agent(state_file="{tmp_path}/state.db"):
    if not os.fork():
        os.close(_)
        os.read(end_of_parent, 1)
        os._exit(0)
with Agent(state_file="{tmp_path}/state.db"):
    print("started")
""")

    assert output == "started\n"


DAEMONISE = """
parent = os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == parent:
    os.sched_yield()
"""


def test_a_daemon_goes_on_with_the_selector_that_it_had(host):
    output = python(f"""{START}
import selectors
devices, selector = DeviceScanner(), selectors.DefaultSelector()
selector.register(devices, selectors.EVENT_READ)
devices.scan_changes()
{DAEMONISE}
for name in ("tap1", "tap2"):
    LinkMaker().add_tap(name)
    print(len(selector.select({PATIENCE})), *devices.scan_changes().added)
print(selector.select(0))
""")

    assert output == "1 tap1\n1 tap2\n[]\n"


def test_a_daemon_that_can_no_longer_enter_the_namespace_goes_on(host, neighbour):
    output = python(f"""{START}
from scanner.netlink import namespace
devices = DeviceScanner(netns="other")
there = namespace.inside("other", LinkMaker)
{DAEMONISE}
there.add("tapthere", "veth")
namespace.libc("unshare", namespace.CLONE_NEWUSER)  # no capability counts out here any more
print(*devices.scan_changes().added)
""")

    assert output == "tapthere\n"


def test_threads_that_start_together_in_a_child_open_one_set_of_sockets(host):
    output = python(f"""{START}
from concurrent.futures import ThreadPoolExecutor
devices = DeviceScanner()
{DAEMONISE}
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(8) as pool:
    print(*set().union(*pool.map(lambda _: devices.get_all_devices(), range(8))))
print(devices.stats.resyncs)
""")

    assert output == "tap0\n1\n"

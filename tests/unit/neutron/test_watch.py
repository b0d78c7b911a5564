from types import SimpleNamespace

import pytest

from scanner.neutron import ScannerManagerMixin
from scanner.neutron.pipeline.adapters import adapter_for
from scanner.neutron.pipeline.watch import DeviceWatch
from scanner.testing import FakeNamespace


class Manager(ScannerManagerMixin):
    def ensure_port_admin_state(self, device, up):
        self.scanner_netns.set(device, up=up)


@pytest.fixture
def links():
    links = FakeNamespace()
    links.add("br0", "bridge")
    links.add("tap0")
    links.set("tap0", master="br0", up=True)
    return links


@pytest.fixture
def watch(links):
    """It has seen tap0 up."""
    manager = Manager()
    manager.scanner_netns = links
    loop = SimpleNamespace(mgr=manager)
    watch = DeviceWatch(loop, adapter_for(loop), pytest.fail)
    watch.begin_scan()
    watch.end_scan(manager.get_devices_modified_timestamps(["tap0"]))
    with manager.device_scanner:
        yield watch


def test_an_admin_down_ports_link_goes_down_again_without_a_scan_or_a_log(links, watch, caplog):
    watch.note_details({"device": "tap0", "admin_state_up": False})
    links.set("tap0", up=False)
    links.set("tap0", up=True)

    assert not watch.read() and not links.set("tap0").up
    assert not caplog.messages


def test_a_link_that_went_down_is_going_once_and_a_re_created_one_until_the_next_scan(links, watch):
    links.set("tap0", up=False)
    assert [watch.take_going(["tap0"]) for _ in range(2)] == [{"tap0"}, set()]

    links.delete("tap0")
    links.add("tap0", ifindex=3)
    assert [watch.take_going(["tap0"]) for _ in range(2)] == [{"tap0"}, {"tap0"}]

import copy
import itertools
import threading

import pytest

from scanner import DeviceScanner, Link
from scanner.netlink import messages
from tests.helpers import until


def reported(info):
    sets = {key: info[key] for key in ("added", "updated", "removed")}
    sets.update(replugged=info.replugged, changed=info.changed)
    return {key: devices for key, devices in sets.items() if devices}


REPLUGGED = {"updated": {"tap0"}, "replugged": {"tap0"}}


def ifindexes(info):
    return {name: link.ifindex for name, link in info.links.items()}


@pytest.fixture
def before(host, devices):
    host.add_tap("tap0")
    return devices.scan_devices()


def test_first_scan_equals_neutrons_dict(host):
    ifindex = host.add_tap("tap0").ifindex
    host.add("br0", "bridge")

    with DeviceScanner() as devices:
        assert devices.scan_devices(None, sync=True) == {
            "current": {"tap0"},
            "added": {"tap0"},
            "updated": set(),
            "removed": set(),
            "timestamps": {"tap0": ifindex},
        }


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_rebuild_between_two_scans_is_a_replug(host, devices, before, same_ifindex):
    host.rebuild("tap0", same_ifindex)
    after = devices.scan_devices(before)

    assert reported(after) == REPLUGGED
    assert (ifindexes(after) == ifindexes(before)) == same_ifindex
    assert after["timestamps"]["tap0"] != before["timestamps"]["tap0"]
    assert reported(devices.scan_devices(after)) == {}


def test_every_rebuild_on_one_ifindex_is_seen(host, devices, before):
    for _ in range(3):
        host.rebuild("tap0", same_ifindex=True)
        before = devices.scan_devices(before)
        assert reported(before) == REPLUGGED


def test_stamp_of_a_missing_device_is_none_and_its_return_is_a_replug(host, devices, before):
    host.delete("tap0")
    stamps = devices.get_devices_modified_timestamps(["tap0"])
    host.add_tap("tap0")

    assert stamps == {"tap0": None}
    assert reported(devices.scan_devices({**before, "timestamps": stamps})) == REPLUGGED


def test_rebuild_of_a_stopped_vm_is_an_addition(host, devices, before):
    host.delete("tap0")
    stopped = devices.scan_devices(before)
    host.add_tap("tap0")

    assert reported(stopped) == {"removed": {"tap0"}}
    assert reported(devices.scan_devices(stopped)) == {"added": {"tap0"}}


def test_a_tap_that_is_set_up_is_one_addition_with_its_final_record(host, devices):
    before = devices.scan_devices()
    bridge = host.add("br0", "bridge")
    tap = host.boot("tap0", "br0")
    host.set("tap0", address="fe:16:3e:00:00:01", mtu=1450)
    after = devices.scan_devices(before)

    assert reported(after) == {"added": {"tap0"}}
    kind = "tun" if host.real_taps else "veth"
    assert after.links == {
        "tap0": Link("tap0", tap.ifindex, "fe:16:3e:00:00:01", kind, bridge.ifindex, 1450, True)
    }


def test_carrier_flaps_are_nothing(host, devices):
    host.add("tap0", "veth")
    host.set("tap0", up=True)
    before = devices.scan_devices()

    for up in (True, False, True):
        seen = devices.stats.events
        host.set("veth0", up=up)
        # One message for the peer, and one for our tap's carrier.
        until(lambda seen=seen: devices.wait(0) or devices.stats.events >= seen + 2)

    assert not devices.wait(0)
    assert reported(devices.scan_devices(before)) == {}


def test_a_tap_older_than_the_scanner_is_seen_like_any_other(host):
    host.add_tap("tap0")
    with DeviceScanner() as devices:
        first = devices.scan_devices()
        host.set("tap0", mtu=1400)
        second = devices.scan_devices(first)
        host.delete("tap0")

        assert reported(second) == {"changed": {"tap0"}}
        assert reported(devices.scan_devices(second)) == {"removed": {"tap0"}}


def test_leaving_a_bridge_is_a_change_and_no_removal(host, devices):
    host.add("br0", "bridge")
    host.boot("tap0", "br0")
    before = devices.scan_devices()
    host.attach("tap0", None)
    after = devices.scan_devices(before)

    assert reported(after) == {"changed": {"tap0"}}
    assert after.links["tap0"].master is None


def test_a_change_that_is_undone_between_scans_is_still_a_change(host, devices, before):
    host.set("tap0", up=True)
    host.set("tap0", up=False)

    assert reported(devices.scan_devices(before)) == {"changed": {"tap0"}}


def test_an_older_scan_serves_as_previous(host, devices, before):
    host.set("tap0", mtu=1400)
    host.add_tap("tap1")
    devices.scan_devices(before)

    assert reported(devices.scan_devices(before)) == {"changed": {"tap0"}, "added": {"tap1"}}


def test_moving_to_another_namespace_is_a_removal(host, neighbour, devices, before):
    host.move("tap0", neighbour.name)

    assert reported(devices.scan_devices(before)) == {"removed": {"tap0"}}


def test_a_trip_to_another_namespace_and_back_is_a_replug(host, neighbour, devices, before):
    host.move("tap0", neighbour.name)
    neighbour.send_home("tap0")
    after = devices.scan_devices(before)

    assert reported(after) == REPLUGGED
    assert ifindexes(after) == ifindexes(before)


@pytest.mark.parametrize("away", ["tap1", "other0"])
def test_a_rename_away_and_back_is_a_replug(host, devices, before, away):
    host.set("tap0", ifname=away)
    host.set(away, ifname="tap0")

    assert reported(devices.scan_devices(before)) == REPLUGGED


def test_a_rename_is_a_removal_and_an_addition(host, devices, before):
    host.set("tap0", ifname="tap1")

    assert reported(devices.scan_devices(before)) == {"removed": {"tap0"}, "added": {"tap1"}}


def test_a_tap_that_comes_and_goes_between_scans_is_nothing(host, devices, before):
    host.add_tap("tap1")
    host.set("tap1", up=True)
    host.delete("tap1")

    assert not devices.wait(0)
    assert reported(devices.scan_devices(before)) == {}


def test_after_an_overflow_the_scan_matches_the_kernel(host, caplog):
    for name in ("tapstays", "tapgoes", "taprebuilt"):
        host.add_tap(name)
    with DeviceScanner(receive_buffer=8192) as devices:
        before = devices.scan_devices()
        host.flood("tapstays")
        host.delete("tapgoes")
        host.rebuild("taprebuilt")
        host.add_tap("tapcomes")
        after = devices.scan_devices(before)

        assert ifindexes(after) == host.kernel()
        assert reported(after) == {
            "added": {"tapcomes"},
            "removed": {"tapgoes"},
            "updated": {"tapstays", "taprebuilt"},
            "replugged": {"taprebuilt"},
            "changed": {"tapstays"},
        }
        assert (devices.stats.overflows, devices.stats.resyncs) == (1, 1)
        assert "overflowed" in caplog.text
        host.delete("tapcomes")
        assert reported(devices.scan_devices(after)) == {"removed": {"tapcomes"}}


def test_a_rebuild_hidden_by_an_overflow_is_at_least_updated(host):
    host.add_tap("tap0")
    host.add("br0", "bridge")
    with DeviceScanner(receive_buffer=8192) as devices:
        before = devices.scan_devices()
        host.flood("br0")
        host.rebuild("tap0", same_ifindex=True)

        assert devices.wait(0)
        assert reported(devices.scan_devices(before)) == {"updated": {"tap0"}}


@pytest.mark.parametrize("receive_buffer", [None, 4096])
def test_links_change_all_through_the_first_dump(host, mocker, receive_buffer):
    for number in range(300):
        host.add_tap(f"tap{number}")
    split, numbers, busy = messages.split, itertools.count(), threading.Lock()

    def churn_between_datagrams(datagram):
        if len(datagram) > 8192 and busy.acquire(blocking=False):
            number = next(numbers)
            host.add_tap(f"tapnew{number}")
            host.set(f"tap{number}", ifname=f"tapwas{number}")
            host.flood("tap299", 4)
            busy.release()
        return split(datagram)

    mocker.patch.object(messages, "split", churn_between_datagrams)
    with DeviceScanner(receive_buffer=receive_buffer) as devices:
        mocker.stopall()

        assert devices.stats.interrupted_dumps > 0
        assert bool(devices.stats.overflows) == bool(receive_buffer)
        info = devices.scan_devices()
        assert ifindexes(info) == host.kernel()
        assert info["timestamps"]["tap200"] == info.links["tap200"].ifindex


def test_a_failed_removal_is_not_repeated_for_a_device_that_is_back(host, devices, before):
    host.delete("tap0")
    failed = devices.scan_devices(before)
    host.add_tap("tap0")

    assert reported(devices.scan_devices(failed, sync=True)) == {"added": {"tap0"}}


def test_the_caller_owns_a_scan(host, devices, before):
    kept = copy.deepcopy(before)
    spoiled = devices.scan_devices(before)
    for value in spoiled.values():
        value.clear()
    host.rebuild("tap0")

    assert reported(devices.scan_devices(before)) == REPLUGGED
    assert before == kept and before.links == kept.links
    with pytest.raises(TypeError):
        before.links["tap1"] = None


@pytest.mark.parametrize("name", ["tap\udcff\udcfe", "tap\x1b[2J", "tapé'$(x)"])
def test_any_name_is_tracked(host, devices, before, name):
    host.add_tap(name)
    added = devices.scan_devices(before)
    host.rebuild(name)

    assert added["added"] == devices.scan_devices(added).replugged == {name}


@pytest.mark.parametrize(
    ("prefixes", "expected"),
    [("tap", {"tap0"}), (["br", "tap"], {"br0", "tap0"}), (None, {"br0", "tap0", "tbr"})],
)
def test_prefixes_choose_the_links(host, prefixes, expected):
    for name in ("tap0", "br0", "tbr"):
        host.add(name, "bridge")

    with DeviceScanner(prefixes) as devices:
        assert devices.get_all_devices() == expected


class TestByMac:
    MAC, OTHER = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"

    @pytest.fixture
    def devices(self, host):
        lower = host.add("lower", "veth").ifindex
        self.add = lambda name, mac: host.add(name, "macvtap", link=lower, address=mac)
        self.add("macvtap0", self.MAC)
        with DeviceScanner(["macvtap"], key="mac") as devices:
            yield devices

    def test_a_rebuild_under_another_name_is_a_replug(self, host, devices):
        before = devices.scan_devices()
        host.delete("macvtap0")
        self.add("macvtap1", self.MAC)
        after = devices.scan_devices(before)

        assert after.replugged == {self.MAC}
        assert after.links[self.MAC].name == "macvtap1"

    def test_a_new_mac_is_a_removal_and_an_addition(self, host, devices):
        before = devices.scan_devices()
        host.set("macvtap0", address=self.OTHER)

        after = devices.scan_devices(before)
        assert reported(after) == {"removed": {self.MAC}, "added": {self.OTHER}}

    def test_a_running_device_keeps_its_link_beside_another_with_its_mac(self, host, devices):
        host.set("macvtap0", up=True)
        first = devices.scan_devices()
        host.add("macvtap1", "veth", address=self.MAC)  # a second macvtap would be refused
        host.set("macvtap1", up=True)
        second = devices.scan_devices(first)
        host.delete("macvtap0")
        third = devices.scan_devices(second)

        assert reported(second) == {} and third.replugged == {self.MAC}
        assert [scan.links[self.MAC].name for scan in (second, third)] == ["macvtap0", "macvtap1"]

    def test_a_link_that_comes_up_takes_a_shared_mac_from_one_that_is_down(self, host, devices):
        first = devices.scan_devices()
        self.add("macvtap1", self.MAC)
        second = devices.scan_devices(first)
        host.set("macvtap1", up=True)
        third = devices.scan_devices(second)

        assert reported(second) == {} and third.replugged == {self.MAC}
        assert [scan.links[self.MAC].name for scan in (second, third)] == ["macvtap0", "macvtap1"]

    def test_a_mac_is_known_in_either_case(self, devices):
        before = devices.scan_devices()
        devices.mark_updated(self.MAC.upper())

        assert devices.scan_devices(before)["updated"] == {self.MAC}

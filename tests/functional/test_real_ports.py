"""Ports, bridges and taps as real clouds have them."""

import contextlib
import dataclasses
import ipaddress
import os
import select
import socket
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from pyroute2 import IPRoute

from scanner.agent import Agent, hostaccess
from scanner.agent.bridges import Patrol
from scanner.netlink.namespace import inside
from tests.functional.rig import Rig
from tests.helpers import BRIDGE, PATIENCE, make_port, until, vm_port

VM = vm_port(1)
ON_PROVIDER = vm_port(1, vif_type="bridge", bridge_name="br-provider")


@pytest.fixture
def rig(host, clock):
    with contextlib.closing(Rig(host, clock)) as rig:
        yield rig


def up_bridge(host, name, **attrs):
    """Make a bridge with a live uplink, so that the kernel gives it a link-local address."""
    host.add(name, "bridge", **attrs)
    host.add("uplink", "veth", **attrs)
    host.attach("uplink", name)
    for link in (name, "uplink", "veth0"):
        host.set(link, up=True)
    until(lambda: ipv6_addresses(name))
    return host.link(name)


def ipv6_addresses(name):
    lines = Path("/proc/thread-self/net/if_inet6").read_text().splitlines()
    return {str(ipaddress.ip_address(int(ln[:32], 16))) for ln in lines if ln.endswith(f" {name}")}


def add_address(link, address, prefix):
    with IPRoute() as ipr:
        ipr.addr("add", index=link.ifindex, address=address, prefixlen=prefix)


def test_a_tap_on_the_bridge_that_its_binding_names_stays_and_the_bridge_is_untouched(host, rig):
    up_bridge(host, "br-provider")
    addresses = ipv6_addresses("br-provider")
    rig.bind(ON_PROVIDER)
    host.boot(VM.device, "br-provider")

    assert rig.run(600) == ["plugged added"] and rig.is_wired(ON_PROVIDER)
    assert ipv6_addresses("br-provider") == addresses and host.writer.find(BRIDGE) is None


def test_attaching_a_tap_changes_neither_mac_nor_mtu_of_an_operators_bridge(host, rig):
    bridge = up_bridge(host, "br-provider", mtu=9000)
    host.set("uplink", address="f0:00:00:00:00:01")
    bridge = host.link(bridge.name)
    host.add_tap(VM.device)
    host.set(VM.device, address="02:00:00:00:00:01")
    rig.bind(ON_PROVIDER)

    assert rig.run(600) == ["plugged added"] and host.link("br-provider") == bridge


@pytest.mark.parametrize("exists", [False, True])
def test_an_operators_bridge_is_neither_made_nor_set_up(host, rig, exists):
    bridge = host.add("br-provider", "bridge") if exists else None
    host.add_tap(VM.device)
    rig.bind(ON_PROVIDER)

    assert rig.run(30) == ["failed the binding names br-provider, and no such bridge is up"]
    assert host.writer.find("br-provider") == bridge


def test_a_port_of_vif_type_tap_does_not_wait_for_a_hypervisor(host, rig):
    rig.bind(dataclasses.replace(VM, vif_type="tap"))
    host.add_tap(VM.device)

    assert rig.run(0) == ["plugged added"] and rig.is_wired(VM)


def test_a_port_of_another_back_end_is_left_alone_and_status_says_why(host, daemon):
    tap = host.add_tap(VM.device)
    daemon.configure(attach_grace=0)
    daemon.bind({**vars(VM), "binding:vif_type": "ovs"})
    daemon.start()

    assert daemon.news() == [] and host.link(VM.device) == tap and not host.writer.find(BRIDGE)
    assert 'another back end has bound it (vif_type "ovs")' in daemon.run("status").stdout


def test_a_port_that_migrates_here_is_plugged_once(host, daemon):
    port = {**vars(VM), "binding:vif_type": "tap"}
    daemon.configure(host="here")
    daemon.bind({**port, "binding:host_id": "source", "binding:profile": {"migrating_to": "here"}})
    daemon.start()
    host.add_tap(VM.device)
    assert daemon.news() == [(VM.device, "plugged", "added")]

    daemon.bind({**port, "binding:host_id": "here", "binding:profile": {}})
    assert daemon.news() == []


def test_neither_a_bridge_that_another_party_made_nor_a_tap_keeps_ipv6(host, real_taps, rig):
    up_bridge(host, BRIDGE)
    with open(host.open_tap(VM.device)):
        host.attach(VM.device, BRIDGE)
        host.set(VM.device, up=True)
        until(lambda: ipv6_addresses(VM.device))
        rig.bind(VM)

        assert rig.run() == ["plugged added"]
        assert ipv6_addresses(BRIDGE) == ipv6_addresses(VM.device) == set()


@pytest.mark.parametrize("address", ["2001:db8::1", "fe80::1", "fe80::5054:ff:fe12:3456"])
@pytest.mark.parametrize("up", [False, True])
def test_an_address_that_someone_configured_stays(host, rig, caplog, address, up):
    add_address(up_bridge(host, BRIDGE) if up else host.add(BRIDGE, "bridge"), address, 64)
    rig.plug(VM, make_port(2))

    assert address in ipv6_addresses(BRIDGE) and caplog.text.count(f"{BRIDGE}: IPv6 stays on") == 1


def setting(name, key="ipv6/disable_ipv6"):
    family, key = key.split("/")
    return Path(f"/proc/sys/net/{family}/conf/{name}/{key}")


def ipv6_is_off(*names):
    return all(setting(name).read_text() == "1\n" for name in names)


def test_ipv6_stays_off_when_a_ports_mtu_goes_under_1280_and_back(host, rig):
    rig.plug(make_port(1, mtu=1500))
    for mtu in (1200, 1500):
        rig.bind(make_port(1, mtu=mtu))
        rig.run()

    assert ipv6_is_off(BRIDGE, VM.device)


@pytest.mark.parametrize("damage", ["tap's MTU", "bridge's MTU", "all", "ARP"])
def test_what_lets_guests_reach_the_host_again_is_undone_and_logged(neighbour, caplog, damage):
    def do_damage():
        if damage == "all":
            setting("all").write_text("0")
        elif damage == "ARP":
            setting(BRIDGE, "ipv4/arp_ignore").write_text("0")
        else:
            for mtu in (1200, 1500):
                neighbour.host.set(port.device if damage == "tap's MTU" else BRIDGE, mtu=mtu)

    def is_shut():
        arp_ignore = setting(BRIDGE, "ipv4/arp_ignore").read_text()
        return ipv6_is_off(BRIDGE, port.device) and arp_ignore == "1\n"

    port = make_port(1)
    neighbour.add_tap(port.device)
    neighbour.add_tap("tapstray")
    with Agent(netns=neighbour.name, ports=[port]) as agent:
        agent.start()
        inside(neighbour.name, do_damage)

        until(lambda: f"Guests could reach this host on {BRIDGE} again" in caplog.text)
        until(lambda: inside(neighbour.name, is_shut))
        assert not inside(neighbour.name, lambda: ipv6_is_off("tapstray"))


@pytest.fixture
def patrol(rig):
    """It has made its first round of twelve plugged ports."""
    rig.plug(*map(make_port, range(1, 13)))
    patrol = Patrol(rig.wiring, rig.devices, rig.store.states, lambda: rig.reconciler.steps)
    patrol()
    return patrol


@pytest.mark.parametrize("damage", ["under a guest", "before a guest", "MTU", "all", "unheard"])
def test_a_tap_is_closed_at_the_next_check_though_it_is_not_its_turn(
    host, real_taps, rig, patrol, monkeypatch, damage
):
    monkeypatch.setattr(hostaccess, "_IN_TURN", 0)
    tap = make_port(7).device
    with contextlib.ExitStack() as guests:
        if damage == "under a guest":
            guests.callback(os.close, host.open_tap(tap))
            until(lambda: host.link(tap).carrier)
            patrol()
        if damage == "unheard":  # the socket overflows
            monkeypatch.setattr("scanner.netlink.addresses.drain", lambda _: ([], True))
        if damage == "MTU":
            host.set(BRIDGE, mtu=1400)  # or it follows the tap's, and gives the damage away
            for mtu in (1200, 1500):
                host.set(tap, mtu=mtu)
        else:
            setting("all" if damage == "all" else tap).write_text("0")
        if damage == "before a guest":
            guests.callback(os.close, host.open_tap(tap))
        if "guest" in damage:
            until(lambda: ipv6_addresses(tap))
        assert not ipv6_is_off(tap)
        patrol()

        assert ipv6_is_off(tap)


def test_a_tap_of_which_the_kernel_says_nothing_gets_its_turn(rig, patrol, monkeypatch):
    monkeypatch.setattr(hostaccess, "_IN_TURN", 2)
    for tap in (make_port(number).device for number in (1, 12)):
        setting(tap).write_text("0")
        for _ in range(7):
            patrol()

        assert ipv6_is_off(tap)


def test_an_idle_check_reads_the_bridge_and_only_the_taps_in_turn(rig, patrol, monkeypatch):
    monkeypatch.setattr(hostaccess, "_IN_TURN", 2)
    monkeypatch.setattr(hostaccess, "_read", read := mock.Mock(wraps=hostaccess._read))
    patrol()

    names = {call.args[1] for call in read.call_args_list}
    assert BRIDGE in names and len(names) <= 3


def test_a_tap_is_closed_once_the_address_that_kept_it_open_goes(host, patrol, monkeypatch):
    tap = make_port(7).device
    setting(tap).write_text("0")
    add_address(host.link(tap), "2001:db8::1", 64)
    patrol()
    monkeypatch.setattr(hostaccess, "_IN_TURN", 0)
    patrol()
    assert not ipv6_is_off(tap)

    subprocess.run(["ip", "address", "del", "2001:db8::1/64", "dev", tap], check=True)
    patrol()
    assert ipv6_is_off(tap)


def router_advertisement(prefix):
    ends = b"".join(ipaddress.ip_address(address).packed for address in ("fe80::1", "ff02::1"))
    body = bytes(12) + struct.pack("!4B3I", 3, 4, 64, 0xC0, 600, 600, 0)
    body += ipaddress.ip_address(prefix).packed
    covered = ends + struct.pack("!IIHH", 4 + len(body), 58, 0x8600, 0) + body
    checksum = -int.from_bytes(covered, "big") % 0xFFFF
    start = bytes.fromhex("333300000001 fa163e000001 86dd 60000000 0030 3aff")
    return start + ends + struct.pack("!HH", 0x8600, checksum) + body


def test_a_guest_cannot_keep_ipv6_on_by_advertising_an_address(host, real_taps, rig):
    rig.plug(VM)
    setting(BRIDGE).write_text("0")
    with open(host.open_tap(VM.device), "wb", buffering=0) as guest:

        def has_learnt():
            guest.write(router_advertisement("2001:db8::"))
            return any(address.startswith("2001:db8:") for address in ipv6_addresses(BRIDGE))

        until(has_learnt, every=0.05)
    rig.plug(make_port(2))

    assert ipv6_is_off(BRIDGE)


def test_an_operator_can_turn_ipv6_on_again_with_an_address(host, rig):
    rig.plug(VM)
    setting(BRIDGE).write_text("0")
    add_address(host.link(BRIDGE), "2001:db8::1", 64)
    rig.plug(make_port(2))

    assert "2001:db8::1" in ipv6_addresses(BRIDGE)


def test_a_guest_gets_no_arp_answer_for_the_hosts_other_addresses(host, real_taps, rig):
    rig.plug(VM)
    add_address(host.link("lo"), "192.0.2.1", 32)
    add_address(host.link(BRIDGE), "10.0.0.1", 24)
    mac = bytes.fromhex("fa163e000001")
    start = b"\xff" * 6 + mac + bytes.fromhex("0806 0001 0800 0604 0001") + mac
    start += socket.inet_aton("10.0.0.2") + bytes(6)

    with open(host.open_tap(VM.device), "r+b", buffering=0) as guest:

        def answered():
            for target in ("192.0.2.1", "10.0.0.1"):
                guest.write(start + socket.inet_aton(target))
            frame = guest.read(2048) if select.select([guest], [], [], 0.1)[0] else b""
            return frame[12:14] == b"\x08\x06" and socket.inet_ntoa(frame[28:32])

        assert until(answered, PATIENCE) == "10.0.0.1"


def test_our_bridge_keeps_its_mac_as_ports_come_and_go(host, rig):
    rig.bind(VM)
    rig.run()
    mac = host.link(BRIDGE).mac
    rig.plug(make_port(2))
    assert host.link(BRIDGE).mac == mac

    host.delete(make_port(2).device)
    assert host.link(BRIDGE).mac == mac


def test_the_port_that_a_full_bridge_refuses_gets_an_error_that_names_the_limit(host, rig):
    host.add(BRIDGE, "bridge")
    names = [host.add_tap(f"full{number}").name for number in range(1023)]
    for name in names:
        host.attach(name, BRIDGE)
    rig.bind(make_port(1))
    host.add_tap(make_port(1).device)

    (event,) = rig.run(30)
    assert event.startswith("failed") and "a bridge holds at most 1,023 ports" in event
    host.delete_all(names)

"""What is remembered of l2population's messages, and what of them Neutron is left to write."""

from types import SimpleNamespace

import pytest

from scanner.netlink.queries import Entry
from scanner.neutron.linuxbridge.forwarding import Forwarding
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC

HERE, FAR, OTHER = "192.0.2.1", "192.0.2.2", "192.0.2.3"
MAC, ADDRESS = "fa:16:3e:00:00:0a", "10.0.0.1"
PORT, FLOOD = (MAC.upper(), ADDRESS), (FLOODING_MAC, "0.0.0.0")
ENTRY, NEIGHBOUR, FLOODING = Entry(MAC, FAR), Entry(MAC, ADDRESS, True), Entry(FLOODING_MAC, FAR)


@pytest.fixture
def host(monkeypatch):
    """It has the networks "net" on VNI 7 and "vlan". `kernel` is what vxlan-7 has."""
    host = SimpleNamespace(kernel=set(), arp_responder=True, vxlan_mode="unicast_flooding")
    host.local_ip, host.get_vxlan_device_name = HERE, "vxlan-{}".format
    monkeypatch.setattr("oslo_config.cfg.CONF", SimpleNamespace(VXLAN=host))
    segments = {
        name: SimpleNamespace(network_type=kind, segmentation_id=7)
        for name, kind in (("net", "vxlan"), ("vlan", "vlan"))
    }
    loop = SimpleNamespace(rpc_callbacks=SimpleNamespace(network_map=segments))
    host.forwarding = Forwarding(loop, host, lambda name: {"vxlan-7": host.kernel}[name])
    return host


def hear(host, verb, hosts):
    """Return what Neutron is left to write, and the entries that are at rest meanwhile."""
    tables = {"vlan": {"ports": {FAR: [PORT]}}, "unknown": {}, "net": {"ports": hosts}}
    tables = {"chg_ip": {"net": hosts}} if verb == "update" else tables
    with host.forwarding.hearing(f"{verb}_fdb_entries", {"fdb_entries": tables}):
        return hosts, host.forwarding.of("net", 7).at_rest()


def told(host):
    return host.forwarding.of("net", 7).at_rest()


@pytest.mark.parametrize(
    ("settings", "entries"),
    [
        ({}, {ENTRY, NEIGHBOUR, FLOODING}),
        ({"arp_responder": False}, {ENTRY, FLOODING}),
        ({"vxlan_mode": "multicast_flooding"}, {ENTRY, NEIGHBOUR}),
    ],
)
def test_far_hosts_entries_are_remembered_until_they_are_removed(host, settings, entries):
    vars(host).update(settings)
    _, meanwhile = hear(
        host, "add", {HERE: [("fa:16:3e:00:00:0b", "10.0.0.2")], FAR: [PORT, FLOOD]}
    )
    assert not meanwhile and told(host) == entries
    assert {name: each.vni for name, each in host.forwarding.networks.items()} == {"net": 7}

    host.kernel = entries
    assert hear(host, "remove", {FAR: [PORT, FLOOD]})[0] == {FAR: [PORT, FLOOD]}
    assert not told(host)


@pytest.mark.parametrize(
    ("kernel", "left", "at_rest"),
    [
        ({ENTRY, NEIGHBOUR, FLOODING}, [], {ENTRY, NEIGHBOUR, FLOODING}),
        ({ENTRY, NEIGHBOUR}, [FLOOD], {ENTRY, NEIGHBOUR}),
        ({ENTRY, FLOODING}, [PORT], {FLOODING}),
        ({Entry(MAC, OTHER), NEIGHBOUR}, [PORT, FLOOD], set()),
    ],
)
def test_neutron_writes_only_the_ports_that_the_kernel_lacks(host, kernel, left, at_rest):
    host.kernel = kernel

    assert hear(host, "add", {FAR: [PORT, FLOOD]}) == ({FAR: left}, at_rest)


def test_an_entry_that_is_being_removed_does_not_count_as_present(host):
    host.kernel = {ENTRY, NEIGHBOUR}
    removal = {"fdb_entries": {"net": {"ports": {FAR: [PORT]}}}}
    with host.forwarding.hearing("remove_fdb_entries", removal):
        assert hear(host, "add", {FAR: [PORT]})[0] == {FAR: [PORT]}


@pytest.mark.parametrize("has_ipv6", [False, True])
def test_an_ipv6_neighbour_is_left_out_unless_the_device_takes_them(host, has_ipv6):
    host.kernel, port = (
        {ENTRY, Entry(MAC, "fd00::9" if has_ipv6 else ADDRESS, True)},
        (MAC, "fd00::1"),
    )

    assert hear(host, "add", {FAR: [port]})[0] == {FAR: [port] * has_ipv6}


def test_a_changed_address_moves_only_the_neighbour(host):
    hear(host, "add", {FAR: [PORT]})
    hear(host, "update", {FAR: {"before": [PORT], "after": [(MAC, "10.0.0.9")]}, OTHER: {}})

    assert told(host) == {ENTRY, Entry(MAC, "10.0.0.9", True)}


def test_after_a_reconnect_only_what_is_named_again_is_put_back(host):
    hear(host, "add", {FAR: [PORT, FLOOD]})
    host.forwarding.note_reconnect()
    hear(host, "add", {FAR: [FLOOD]})

    assert told(host) == {FLOODING}


@pytest.mark.parametrize(
    ("network", "vni", "left"), [("new", 7, {ENTRY}), ("net", 7, set()), ("new", 8, set())]
)
def test_entries_are_left_over_only_if_their_vni_has_passed_on(host, network, vni, left):
    hear(host, "add", {FAR: [PORT]})

    assert host.forwarding.left_by_others(network, vni, {ENTRY, FLOODING}) == left

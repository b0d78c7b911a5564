from types import SimpleNamespace

import pytest

from scanner.netlink.queries import Entry
from scanner.neutron.linuxbridge.forwarding import NetworkEntries, settable
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC, L2Population


def test_a_late_removal_leaves_the_entry_for_a_ports_new_host():
    old, new = (Entry("fa:16:3e:00:00:01", host) for host in ("192.0.2.1", "192.0.2.2"))
    entries = NetworkEntries(vni=1)
    entries.add(old)
    entries.add(new)

    entries.remove(old)

    assert entries.at_rest() == {new}


def test_the_table_is_asked_for_again_once_the_others_stop_flooding_to_us():
    configuration = {"l2_population": True, "tunneling_ip": "192.0.2.1"}
    ours = L2Population(SimpleNamespace(agent_state={"configurations": configuration}))
    message = {"fdb_entries": {"net": {"ports": {"192.0.2.1": [(FLOODING_MAC, "0.0.0.0")]}}}}
    port = {"network_type": "vxlan", "network_id": "net"}

    ours.hear("add_fdb_entries", message)
    assert not ours.needs_table(port)
    ours.hear("remove_fdb_entries", message)
    assert ours.needs_table(port)


MAC, OTHER_MAC, HOST, OTHER_HOST = (
    "fa:16:3e:00:00:01",
    "fa:16:3e:00:00:02",
    "192.0.2.1",
    "192.0.2.2",
)
FORWARDING, OVER_IPV6 = Entry(MAC, HOST), Entry(MAC, "2001:db8:9::1")
NEIGHBOUR, IPV6_NEIGHBOUR = (
    Entry(MAC, ip, is_neighbour=True) for ip in ("10.0.0.1", "2001:db8::1")
)


@pytest.mark.parametrize(
    ("first", "second", "replaces"),
    [
        (FORWARDING, Entry(MAC, OTHER_HOST), True),
        (FORWARDING, Entry(OTHER_MAC, HOST), False),
        (Entry(FLOODING_MAC, HOST), Entry(FLOODING_MAC, OTHER_HOST), False),
        (NEIGHBOUR, NEIGHBOUR._replace(mac=OTHER_MAC), True),
        (NEIGHBOUR, IPV6_NEIGHBOUR, False),
        (NEIGHBOUR, FORWARDING, False),
    ],
)
def test_which_entries_replace_each_other(first, second, replaces):
    entries = NetworkEntries(vni=1)
    entries.add(first)
    entries.add(second)
    assert entries.confirmed() == ({second} if replaces else {first, second})

    entries.remove(second)
    assert entries.confirmed() == (set() if replaces else {first})


def test_after_a_reconnect_an_entry_counts_once_the_server_names_it_again():
    entries = NetworkEntries(vni=1)
    entries.add(FORWARDING)
    entries.add(NEIGHBOUR)
    entries.unconfirmed = {FORWARDING, NEIGHBOUR}

    entries.add(NEIGHBOUR)

    assert entries.confirmed() == entries.at_rest() == {NEIGHBOUR}


def test_an_entry_that_neutron_is_writing_is_not_missed_yet():
    entries = NetworkEntries(vni=1)
    entries.add(FORWARDING)
    entries.add(NEIGHBOUR)

    entries.changing[(MAC,)] += 1

    assert entries.at_rest() == {NEIGHBOUR}


@pytest.mark.parametrize(
    ("found", "takes_ipv6"),
    [(set(), False), ({NEIGHBOUR, OVER_IPV6}, False), ({Entry(MAC, "fd00::9", True)}, True)],
)
def test_ipv6_neighbours_are_set_only_on_a_device_that_has_some(found, takes_ipv6):
    others = {FORWARDING, OVER_IPV6, NEIGHBOUR}

    entries = settable({*others, IPV6_NEIGHBOUR}, found)

    assert entries == ({*others, IPV6_NEIGHBOUR} if takes_ipv6 else others)

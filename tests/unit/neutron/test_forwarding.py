from scanner.netlink.queries import Entry
from scanner.neutron.linuxbridge.forwarding import NetworkEntries


def test_a_late_removal_leaves_the_entry_for_a_ports_new_host():
    old, new = (Entry("fa:16:3e:00:00:01", host) for host in ("192.0.2.1", "192.0.2.2"))
    entries = NetworkEntries()
    entries.add(old)
    entries.add(new)

    entries.remove(old)

    assert entries.at_rest() == {new}

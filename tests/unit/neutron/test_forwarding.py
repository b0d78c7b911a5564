from types import SimpleNamespace

from scanner.netlink.queries import Entry
from scanner.neutron.linuxbridge.forwarding import NetworkEntries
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

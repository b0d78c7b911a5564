"""A subport is a VLAN device on its parent's tap, so its frames change their tag on the host."""

import pytest

from tests.neutron import damage
from tests.neutron.stack import sql
from tests.uml.ends import End, can_open, can_spoof

pytestmark = pytest.mark.timeout(1800)


class Trunk:
    def __init__(self, parent):
        self.stack, self.parent = parent.stack, parent
        self.id = self.stack.create("trunk", port_id=parent.id)["id"]
        self._wait_for_the_agent()

    def add(self, tag):
        """Return an ACTIVE subport, on a network of its own."""
        port = self.stack.add_vlan().port()
        self._ask("add_subports", port_id=port.id, segmentation_type="vlan", segmentation_id=tag)
        port.end = End(self.parent.end.wire, port.mac, port.address, tag)
        port.becomes("ACTIVE")
        self._wait_for_the_agent()
        return port

    def remove(self, port):
        self._ask("remove_subports", port_id=port.id)

    def _wait_for_the_agent(self):
        """The server fails one of two changes to a trunk that come at once."""
        ask = "SELECT status FROM neutron.trunks WHERE id = %s"
        self.stack.until(lambda: sql(ask, self.id)[0][0] in ("ACTIVE", "DEGRADED"))

    def _ask(self, action, **subport):
        self.stack.api("PUT", f"trunks/{self.id}/{action}", {"sub_ports": [subport]})


@pytest.fixture(scope="module")
def trunk(vlan):
    return Trunk(vlan.booted())


@pytest.fixture(scope="module")
def subport(trunk):
    return trunk.add(tag=7)


def test_a_subport_gets_its_tagged_frames_and_has_its_own_filters(trunk, subport):
    far = subport.vlan.far

    assert can_open(far, subport.end, "tcp") and not can_open(far, subport.end, "udp")
    assert not can_spoof(subport.end, far)
    assert can_open(trunk.parent.vlan.far, trunk.parent.end)


def test_a_subport_whose_removal_is_lost_goes_at_the_catch_up(stack, compute, trunk, subport):
    removed, parent = trunk.add(tag=8), trunk.parent
    stack.until(lambda: not stack.next_heartbeat()["scanner_waiting"])  # or a call is lost too
    with damage.deaf(stack):
        trunk.remove(removed)
        removed.update(**{"binding:host_id": ""})

    stack.until(lambda: not compute.find(removed.name))
    # An update of the parent binds the subports that the agent remembers.
    for is_up in (False, True):
        parent.update(admin_state_up=is_up)
        parent.becomes("ACTIVE" if is_up else "DOWN")

    assert not stack.api("GET", f"ports/{removed.id}")["port"]["binding:host_id"]
    assert not compute.find(removed.name)
    assert can_open(subport.vlan.far, subport.end)

"""Servers under a real Nova and libvirt, with Neutron's default timings."""

import signal

import pytest

from tests.cloud.cloud import Cloud
from tests.cloud.server import Server
from tests.cloud.standins import IMAGE
from tests.functional.conftest import NO_NAMESPACES
from tests.helpers import cannot_run
from tests.neutron.stack import running

pytestmark = pytest.mark.timeout(900)

# Each operation, the server's state after it, and its number of ports.
LIFE = [
    ("create", "active", 1),
    ("rebuild", "active", 1),
    ("hard_reboot", "active", 1),
    ("stop", "stopped", 1),
    ("rebuild", "stopped", 1),
    ("start", "active", 1),
    ("attach", "active", 2),
    ("detach", "active", 1),
    ("delete", "deleted", 0),
]


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    with running(tmp_path_factory.mktemp("cloud"), Cloud, settings="") as cloud:
        yield cloud


def devices(cloud):
    prefix = "tap" if cloud.kind == "linuxbridge" else "macvtap"
    return [link for name in cloud.host.kernel(prefix) if (link := cloud.host.writer.find(name))]


def is_wired(cloud, link):
    if cloud.kind == "macvtap":
        return link.up
    rules = cloud.run("iptables-save"), cloud.run("ebtables-save")
    return link.up and link.master and all(link.name in text for text in rules)


def wait_until_it_has(server, statuses, wired_links):
    def found():
        wired = [bool(is_wired(server.cloud, link)) for link in devices(server.cloud)]
        return list(server.ports().values()), wired

    server.cloud.until(lambda: found() == (statuses, [True] * wired_links), every=0.3)


@pytest.mark.parametrize("kind", ["linuxbridge", "macvtap"])
def test_every_operation_ends_well(cloud, kind):
    cloud.start_empty(kind)
    cloud.start_agent(extensions=["l2_scanner"])
    server, start = Server(cloud), len(cloud.log("compute"))
    for operation, state, ports in LIFE:
        getattr(server, operation)()
        # A stopped server is active for a moment at the end of its rebuild.
        cloud.until(lambda state=state: server.state() in (state, "error"))
        assert server.state() == state, operation

        status, links = ("ACTIVE", ports) if state == "active" else ("DOWN", 0)
        wait_until_it_has(server, [status] * ports, links)

    assert "Timeout waiting" not in cloud.log("compute")[start:]
    assert "on l2-scanner" in cloud.log() and " ERROR " not in cloud.log()


@pytest.mark.parametrize(("extensions", "state"), [([], "error"), (["l2_scanner"], "active")])
def test_a_macvtap_rebuild_inside_one_poll(cloud, extensions, state):
    cloud.start_empty("macvtap")
    # A heartbeat in the middle of a pass can make the stock agent sync, which would save it.
    cloud.start_agent(extensions=extensions, settings="report_interval = 1800\n")
    server = Server(cloud)
    server.create()
    wait_until_it_has(server, ["ACTIVE"], 1)
    (old,) = devices(cloud)

    # A rebuild fits between two polls only by chance. This makes it certain.
    cloud.signal("agent", signal.SIGSTOP)
    cloud.compute("POST", f"servers/{server.id}/action", {"rebuild": {"imageRef": IMAGE}})
    cloud.until(
        lambda: any(new.mac == old.mac and new.ifindex != old.ifindex for new in devices(cloud))
    )
    cloud.signal("agent", signal.SIGCONT)

    assert cloud.until(server.state) == state
    server.delete()

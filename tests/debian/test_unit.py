"""`etc/l2-scanner.service`, under a real systemd."""

import contextlib
import json

import pytest

from tests.debian.debian import CLONE, Debian
from tests.functional.conftest import host
from tests.helpers import BRIDGE, make_port, write_ports
from tests.neutron.stack import Stack

__all__ = ["host"]

pytestmark = pytest.mark.timeout(600)

PORT = make_port(1)
CONFIG = """\
[DEFAULT]
state_path = /var/lib/neutron
[scanner]
ports_file = /etc/neutron/ports.json
"""
FOR_NETNS = "[Service]\nCapabilityBoundingSet=CAP_SYS_ADMIN\nRestrictNamespaces=net\n"


@pytest.fixture
def debian(host, tmp_path):
    host.mount_sysfs()
    with (
        contextlib.closing(Stack(host, tmp_path)) as stack,
        contextlib.closing(Debian(stack, tmp_path)) as debian,
    ):
        debian.boot("--private-network")
        debian.pip_install()
        write_ports(debian.root / "etc/neutron/ports.json", [PORT])
        debian.run(
            "cp etc/l2-scanner.service /etc/systemd/system; mkdir /etc/l2-scanner; cd /etc/neutron;"
            "chown neutron:neutron ports.json; chmod 640 ports.json",
            CLONE,
        )
        yield debian


def check_that_it_plugs(debian, settings, inside=""):
    (debian.root / "etc/l2-scanner/l2-scanner.conf").write_text(CONFIG + settings)
    debian.run(f"{inside} ip link add {PORT.device} type veth; l2-scanner check-config")
    debian.run("systemctl daemon-reload; systemctl restart l2-scanner")
    status = json.loads(debian.run("cd /; runuser -u neutron -- l2-scanner status --json"))

    assert status["errors"] == [] and status["ports"][0]["state"] == "plugged"
    for name in (BRIDGE, PORT.device):
        assert debian.run(f"{inside} cat /proc/sys/net/ipv6/conf/{name}/disable_ipv6") == "1\n"


def test_the_unit_with_neutrons_files_and_user_and_in_another_namespace(debian):
    check_that_it_plugs(debian, "")
    debian.run("systemctl stop l2-scanner; journalctl --sync")
    journal = debian.run("journalctl --all --output cat --unit l2-scanner")
    assert journal.count("plugged") == 1 and "\x1b" not in journal and "WARNING" not in journal

    debian.run("ip netns add vms; mkdir /etc/systemd/system/l2-scanner.service.d")
    (debian.root / "etc/systemd/system/l2-scanner.service.d/netns.conf").write_text(FOR_NETNS)
    settings = "netns = vms\nstate_file = $state_path/state.db\n"
    check_that_it_plugs(debian, settings, inside="nsenter --net=/run/netns/vms")

"""The steps in docs/install.md, on Debian 12's own packages, under its own systemd."""

import contextlib
import re

import pytest

import scanner
from tests.debian.debian import PAGE, Debian
from tests.functional.conftest import NO_NAMESPACES
from tests.functional.test_docs import block
from tests.helpers import cannot_run
from tests.neutron.stack import HOST, TRANSPORT, running

pytestmark = pytest.mark.timeout(900)

AGENT_INI = "etc/neutron/plugins/ml2/linuxbridge_agent.ini"
LIBRARIES = "cd /; python3 -m pip list --verbose --exclude l2-scanner --format json"


@pytest.fixture
def debian(tmp_path):
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    with running(tmp_path) as stack, contextlib.closing(Debian(stack)) as debian:
        debian.set("etc/neutron/neutron.conf", "experimental", "linuxbridge = true")
        debian.set(AGENT_INI, "DEFAULT", f"host = {HOST}\ntransport_url = {TRANSPORT}")
        debian.set(AGENT_INI, "vxlan", "enable_vxlan = false")
        # In the file that Debian's own start script adds, and that a new command line would drop.
        ml2_conf = "etc/neutron/plugins/ml2/ml2_conf.ini"
        debian.set(ml2_conf, "securitygroup", "firewall_driver = iptables")
        debian.boot()
        debian.run("systemctl start neutron-linuxbridge-agent")
        stack.until(stack.heartbeat)
        yield debian


def log(debian):
    return (debian.root / "var/log/neutron/neutron-linuxbridge-agent.log").read_text()


def starts(debian):
    return re.findall("Daemon Started(.*)", log(debian))


def test_the_switch_and_the_way_back(debian):
    stack, libraries = debian.stack, debian.run(LIBRARIES)
    stack.barrier()
    assert starts(debian) == ["!"]
    stack.start_empty("linuxbridge")  # see the page's note on ebtables

    debian.install()
    assert debian.run(LIBRARIES) == libraries
    debian.set(AGENT_INI, "agent", "extensions = l2_scanner")
    debian.set(AGENT_INI, "DEFAULT", "debug = true")
    debian.run("systemctl restart neutron-linuxbridge-agent")
    stack.until(lambda: stack.heartbeat().get("scanner_version") == scanner.__version__)
    vm = stack.booted()
    assert "on l2-scanner" in debian.run(block(PAGE, "grep", "sh").splitlines()[0])

    vm.rebuild(same_ifindex=False)
    assert vm.hears(2) == ["unplugged", "plugged"]
    assert vm.name in stack.run("iptables-save") and vm.name in stack.run("ebtables-save")
    assert "openstack network agent show" in debian.run("l2-scanner status || true")
    stack.start_empty("linuxbridge")
    stack.until(lambda: vm.name not in stack.run("ebtables-save"))

    # As the user neutron, under Debian's sudo and rootwrap rules.
    assert "ebtables commands in one transaction" in log(debian)
    assert "in the stock way" not in log(debian)

    # The word is left in the config on purpose: the stock agent must start all the same.
    debian.run(block(PAGE, "pip uninstall", "sh"))
    stack.until(lambda: starts(debian) == ["!", ", on l2-scanner", "!"])
    stack.barrier()
    assert debian.run(LIBRARIES) == libraries
    assert debian.run("systemctl show -P NRestarts neutron-linuxbridge-agent") == "0\n"

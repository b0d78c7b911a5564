"""The steps in docs/install.md, on Debian 12's own packages, under its own systemd."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

import scanner
from tests.functional.conftest import NO_NAMESPACES
from tests.functional.host import mount, overlay
from tests.functional.test_docs import block
from tests.helpers import ROOT, cannot_run
from tests.neutron.stack import HOST, TRANSPORT, running

pytestmark = pytest.mark.timeout(900)

PAGE = "docs/install.md"
AGENT_INI = "etc/neutron/plugins/ml2/linuxbridge_agent.ini"
LIBRARIES = "cd /; python3 -m pip list --verbose --exclude l2-scanner --format json"


class Debian:
    """A compute host. It shares the stack's network namespace."""

    def __init__(self, stack, image):
        self.stack, self.root = stack, stack.folder / "debian"
        self.cgroup = Path(f"/sys/fs/cgroup/l2-scanner-test-{os.getpid()}")
        self.root.mkdir()
        overlay(image, self.root, stack.folder / "overlay")
        stack.run("git", "clone", "--quiet", ROOT, self.root / "root/l2-scanner")

    def set(self, path, section, line):
        file = self.root / path
        before, header, after = file.read_text().partition(f"[{section}]\n")
        assert header and before[-1:] in ("", "\n")
        file.write_text(f"{before}{header}{line}\n{after}")

    def boot(self):
        mount("none", self.cgroup.parent, "cgroup2")
        self.cgroup.mkdir()
        in_cgroup = "sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.cgroup
        flags = "--boot", "--register=no", "--keep-unit", "--capability=CAP_NET_ADMIN"
        self.stack.spawn("debian", *in_cgroup, "systemd-nspawn", *flags, "-D", self.root)
        self.stack.until(lambda: "Multi-User System" in self.stack.log("debian"))
        self.run("systemctl start neutron-linuxbridge-agent")

    def init(self):
        pid = self.stack.processes["debian"].pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with contextlib.suppress(FileNotFoundError):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    return child
        return None

    def run(self, script):
        enter = "nsenter", "--all", "--target", self.init(), "env", "-i", "HOME=/root"
        path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        return self.stack.run(*enter, path, "sh", "-ec", f"cd /root/l2-scanner\n{script}")

    def log(self):
        return (self.root / "var/log/neutron/neutron-linuxbridge-agent.log").read_text()

    def starts(self):
        return re.findall("Daemon Started(.*)", self.log())

    def close(self):
        if "debian" in self.stack.processes:
            os.kill(int(self.init()), signal.SIGKILL)
            self.stack.processes.pop("debian").wait()
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)


@pytest.fixture
def debian(tmp_path):
    image = os.environ.get("DEBIAN_ROOT")
    if NO_NAMESPACES or not image:
        cannot_run(NO_NAMESPACES or "It needs the Debian tree that `tools/test -e debian` makes.")
    with running(tmp_path) as stack, contextlib.closing(Debian(stack, image)) as debian:
        debian.set("etc/neutron/neutron.conf", "experimental", "linuxbridge = true")
        debian.set(AGENT_INI, "DEFAULT", f"host = {HOST}\ntransport_url = {TRANSPORT}")
        debian.set(AGENT_INI, "vxlan", "enable_vxlan = false")
        # In the file that Debian's own start script adds, and that a new command line would drop.
        ml2_conf = "etc/neutron/plugins/ml2/ml2_conf.ini"
        debian.set(ml2_conf, "securitygroup", "firewall_driver = iptables")
        debian.boot()
        stack.until(stack.heartbeat)
        yield debian


def test_the_switch_and_the_way_back(debian):
    stack, libraries = debian.stack, debian.run(LIBRARIES)
    stack.barrier()
    assert debian.starts() == ["!"]
    stack.start_empty("linuxbridge")  # see the page's note on ebtables

    debian.run(block(PAGE, "python3-pip", "sh").replace("apt-get install", "dpkg --status"))
    assert debian.run(LIBRARIES) == libraries
    debian.set(AGENT_INI, "agent", "extensions = l2_scanner")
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

    # The word is left in the config on purpose: the stock agent must start all the same.
    debian.run(block(PAGE, "pip uninstall", "sh"))
    stack.until(lambda: debian.starts() == ["!", ", on l2-scanner", "!"])
    stack.barrier()
    assert debian.run(LIBRARIES) == libraries
    assert debian.run("systemctl show -P NRestarts neutron-linuxbridge-agent") == "0\n"

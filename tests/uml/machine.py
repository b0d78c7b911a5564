"""The real stack, with its compute host under user-mode-linux.

That kernel has VLANs, bonds and the legacy tables, which the machine's own may lack.

    outside, in the test's namespace          inside
    server, RabbitMQ, MariaDB ── control ──── vec0 ── the agent
    far ── switch ─┬─ cable1 ──────────────── vec1 ─┬─ bond ── VLAN device ── bridge ── tap
                   └─ cable2 ──────────────── vec2 ─┘
"""

import itertools
import os
import shlex
import socket
import sys
from pathlib import Path

from tests.helpers import ROOT
from tests.neutron.frames import guest
from tests.neutron.stack import Stack, sql
from tests.uml.inside import INSIDE, OUTSIDE, PORT, Remote
from tests.uml.vlan import Vlan

KERNEL = Path("/usr/bin/linux.uml")
PATIENCE = 600  # for the starts; this kernel's system calls are slow

BOND = "bond-provider"  # so long that Neutron shortens the names of its VLAN devices
BOND_MTU = 1400  # less than its links allow, so that it could be raised
MAKE_BOND = f"""
ip link add {BOND} mtu {BOND_MTU} type bond mode active-backup
for link in vec1 vec2; do ip link set $link down; ip link set $link master {BOND}; done
ip link set {BOND} up
"""

SERVER = """
[DEFAULT]
service_plugins = qos,trunk
send_events_interval = 0
[ml2]
type_drivers = local,flat,vlan
extension_drivers = port_security,qos
[ml2_type_vlan]
network_vlan_ranges = provider
"""

AGENT = f"""
report_interval = 2
[DEFAULT]
transport_url = rabbit://guest:guest@{OUTSIDE}/
[oslo_concurrency]
lock_path = /run
[vxlan]
enable_vxlan = false
[linux_bridge]
physical_interface_mappings = provider:{BOND}
[scanner]
# One test's damage follows another's.
max_attempts = 100
cooldown = 1
"""


class UmlStack(Stack):
    """`host` is the namespace outside, and `compute` the host that the agent is on."""

    def __init__(self, host, folder):
        super().__init__(host, folder, SERVER)
        self.agent = self.far = None
        self._tags = itertools.count(101)
        # What the server has compiled, the agent need not compile again, and slowly.
        self._python = {
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def start(self):
        self._lay_cables()
        self._boot()
        super().start()
        self.group = self._add_group_with_a_set()
        self.until(self._has_booted, PATIENCE)
        remote = Remote()
        remote.connect()
        self.compute = remote.hands()
        self.compute.shell(MAKE_BOND)
        command = self.agent_command(extensions=["qos", "l2_scanner"], settings=AGENT)
        self.agent = remote.process(command, self.folder / "agent.out")
        self.until(lambda: "scanner_version" in self.heartbeat(), PATIENCE)

    def spawn(self, name, *command, **environment):
        super().spawn(name, *command, **self._python, **environment)

    def signal(self, name, number):
        if name == "agent":  # it is not one of this machine's processes
            self.agent.send_signal(number)
        else:
            super().signal(name, number)

    def until(self, condition, patience=300, every=0.3):
        def checked():
            has_ended = self.agent and self.agent.poll() is not None
            assert not has_ended, f"The agent has ended:\n{self.log()[-4000:]}"
            return condition()

        return super().until(checked, patience, every)

    def add_vlan(self, mtu=BOND_MTU):
        return Vlan(self, BOND, next(self._tags), mtu)

    def next_heartbeat(self):
        """Return one that the agent has put together after this call."""
        seen = set()
        ask = "SELECT heartbeat_timestamp FROM neutron.agents"
        self.until(lambda: seen.add(sql(ask)) or len(seen) > 2)
        return self.heartbeat()

    def wait_for_looks(self, count):
        """Return as a look at the host begins, after `count` whole ones. Each saves iptables."""

        def begun():
            return self.compute.read("/run/calls").count("iptables-save")

        before = begun()
        self.until(lambda: begun() > before + count)

    def close(self):
        super().close()
        if self.far:
            self.far.close()

    def _lay_cables(self):
        self.host.add("switch", "bridge")
        self.host.set("switch", up=True)
        for name in ("cable1", "cable2", "far"):
            self.host.boot(name, "switch")
        self.far = guest(self.host, "far")
        self.host.add_tap("control")
        self.host.set("control", up=True)
        self.run("ip", "address", "add", f"{OUTSIDE}/24", "dev", "control")

    def _boot(self):
        variables = {**self._python, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        (self.folder / "start").write_text(
            f"export {exports} PATH={Path(sys.executable).parent}:$PATH\n"
            f"hostname compute; ip link set lo up\n"
            f"ip address add {INSIDE}/24 dev vec0; ip link set vec0 up\n"
            f"cd {ROOT}; {sys.executable} -m tests.uml.inside\n"
        )
        taps = enumerate(("control", "cable1", "cable2"))
        self.spawn(
            "uml",
            KERNEL,
            *("mem=2G", f"uml_dir={self.folder}", "con=null", "con0=null,fd:1"),
            *("rootfstype=hostfs", "rootflags=/", "ro"),
            *(f"init={Path(__file__).with_name('init')}", f"FOLDER={self.folder}"),
            *(f"vec{number}:transport=tap,ifname={tap}" for number, tap in taps),
            TMPDIR="/run",  # its memory is a file there
        )

    def _add_group_with_a_set(self):
        """The set's members never change, since Neutron would then mend some damage by chance."""
        group, friends = self.add_group("tcp"), self.add_group()
        self.create("port", network_id=self.network, security_groups=[friends])
        self.allow(group, "icmp", remote_group_id=friends)
        return group

    def _has_booted(self):
        with socket.socket() as sock:
            sock.settimeout(1)
            return sock.connect_ex((INSIDE, PORT)) == 0

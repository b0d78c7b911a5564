"""Neutron's stack, with Nova's API, conductor, scheduler and compute, libvirt and QEMU."""

import os
import shutil
import sys
from pathlib import Path

from scanner.netlink import namespace
from tests.cloud import standins
from tests.functional.host import mount, overlay
from tests.helpers import cannot_run
from tests.neutron.stack import BIN, DATABASES, HOST, TRANSPORT, Stack, listens, request, sql

_CLONE_NEWUTS, _MS_MOVE = 0x04000000, 0x2000
_NOVA_PORT = 8774
_STANDINS = sys.executable, "-m", "tests.cloud.standins"

NOVA_CONFIG = f"""\
[DEFAULT]
host = {HOST}
my_ip = 127.0.0.1
transport_url = {TRANSPORT}
state_path = {{folder}}
compute_driver = libvirt.LibvirtDriver
osapi_compute_listen = 127.0.0.1
osapi_compute_workers = 1
service_down_time = 3600
# Our guest does not answer the power button.
shutdown_timeout = 0
# The default is 300.
vif_plugging_timeout = 45
[api_database]
connection = {DATABASES}/nova_api
[database]
connection = {DATABASES}/nova
[conductor]
workers = 1
[scheduler]
workers = 1
[glance]
api_servers = http://127.0.0.1:{standins.GLANCE_PORT}
[neutron]
auth_type = admin_token
token = token
endpoint = http://127.0.0.1:9696
endpoint_override = http://127.0.0.1:9696
[placement]
auth_type = admin_token
token = admin
endpoint = http://127.0.0.1:{standins.PLACEMENT_PORT}
endpoint_override = http://127.0.0.1:{standins.PLACEMENT_PORT}
[libvirt]
virt_type = qemu
cpu_mode = none
[oslo_concurrency]
lock_path = {{folder}}
[quota]
driver = nova.quota.NoopQuotaDriver
[vnc]
enabled = false
[wsgi]
api_paste_config = {{folder}}/nova-paste.ini
[nova_sys_admin]
helper_command = privsep-helper --config-file {{folder}}/nova.conf
[vif_plug_linux_bridge_privileged]
helper_command = privsep-helper --config-file {{folder}}/nova.conf
[workarounds]
# Without this a hard reboot waits for no agent, and says nothing about one.
wait_for_vif_plugged_event_during_hard_reboot = normal
"""

FILES = {
    "placement.conf": "[api]\nauth_strategy = noauth2\n"
    f"[placement_database]\nconnection = {DATABASES}/placement\n",
    "/etc/libvirt/libvirtd.conf": 'auth_unix_ro = "none"\nauth_unix_rw = "none"\n',
    "/etc/libvirt/qemu.conf": 'user = "root"\ngroup = "root"\nsecurity_driver = "none"\n'
    "remember_owner = 0\ncgroup_controllers = []\nnamespaces = []\n",
}


class Cloud(Stack):
    """A process can start one. It changes that process's own mounts and host name for good."""

    nova_url = f"http://127.0.0.1:{_NOVA_PORT}"

    def start(self):
        if not (shutil.which("libvirtd") and shutil.which("qemu-system-x86_64")):
            cannot_run("The cloud needs libvirt and QEMU; .ci/run names their packages.")
        self.hide_the_machine()
        self.write_config()
        super().start()
        self.start_hypervisor()
        self.start_nova()

    def hide_the_machine(self):
        """Give libvirt its own folders, devices and user."""
        namespace.libc("unshare", _CLONE_NEWUTS)
        self.run("hostname", HOST)
        for folder in ("/var/cache", "/var/lib", "/var/log"):
            mount("none", folder, "tmpfs")
        overlay("/etc", "/etc", self.folder / "etc")
        Path("/etc/libvirt").mkdir(exist_ok=True)
        additions = {
            "hosts": f"127.0.0.1 localhost {HOST}",
            "passwd": "libvirt-qemu:x:64055:64055::/:/bin/false",
            "group": "libvirt-qemu:x:64055:",
        }
        for name, line in additions.items():
            with open(f"/etc/{name}", "a") as file:
                print(line, file=file)
        # In the machine's /dev, tap7 may be another namespace's macvtap.
        dev = self.folder / "dev"
        dev.mkdir()
        mount("none", dev, "tmpfs")
        for folder in ("net", "pts", "shm"):
            (dev / folder).mkdir()
        for name in ("null", "zero", "full", "random", "urandom", "tty", "net/tun"):
            node = os.stat(f"/dev/{name}")
            os.mknod(dev / name, node.st_mode, node.st_rdev)
        mount("none", dev / "pts", "devpts", options="newinstance,ptmxmode=666")
        (dev / "ptmx").symlink_to("pts/ptmx")
        (dev / "fd").symlink_to("/proc/self/fd")
        mount(dev, "/dev", flags=_MS_MOVE)

    def write_config(self):
        paste = Path(sys.prefix, "etc/nova/api-paste.ini").read_text()
        keystone = "keystonemiddleware.auth_token:filter_factory"
        files = {
            **FILES,
            "nova.conf": NOVA_CONFIG.format(folder=self.folder),
            "nova-paste.ini": paste.replace(keystone, "tests.cloud.standins:admin_filter"),
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
        (self.folder / "instances").mkdir()

    def start_hypervisor(self):
        self.spawn("udev", *_STANDINS, "make_macvtap_nodes")
        self.spawn("virtlogd", "virtlogd")
        # Every QEMU ends with this namespace of processes. The shell is there to reap them,
        # as libvirt waits 40 s for a zombie.
        own_processes = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
        self.spawn("libvirtd", *own_processes, "sh", "-c", "libvirtd; exit")

    def start_nova(self):
        config = "--config-file", self.folder / "nova.conf"
        for name in ("nova", "nova_api", "nova_cell0", "placement"):
            sql(f"CREATE DATABASE {name} CHARACTER SET utf8")
        placement = "--config-file", self.folder / "placement.conf"
        self.run(BIN / "placement-manage", *placement, "db", "sync")
        self.spawn("placement", *_STANDINS, "serve_placement", OS_PLACEMENT_CONFIG_DIR=self.folder)
        self.spawn("glance", *_STANDINS, "serve_glance")
        for step in ("api_db sync", "cell_v2 map_cell0", "cell_v2 create_cell", "db sync"):
            self.run(BIN / "nova-manage", *config, *step.split())
        self.until(lambda: listens(standins.PLACEMENT_PORT))
        for service in ("conductor", "scheduler", "api-os-compute", "compute"):
            self.spawn(service, BIN / f"nova-{service}", *config, PYTHONPATH=".")
        self.until(lambda: sql("SELECT 1 FROM placement.inventories") and listens(_NOVA_PORT))
        self.run(BIN / "nova-manage", *config, "cell_v2", "discover_hosts")
        flavor = {"id": "small", "name": "small", "ram": 64, "vcpus": 1, "disk": 1}
        self.compute("POST", "flavors", {"flavor": flavor})

    def compute(self, method, path, body=None):
        version = {"OpenStack-API-Version": "compute 2.79"}
        return request(method, f"{self.nova_url}/v2.1/{path}", body, **version)

"""RabbitMQ, MariaDB, Neutron's server, an agent and a recorder for Nova, in one namespace."""

import contextlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

from tests.fake_nova import FakeNova
from tests.helpers import ROOT, until

RELEASE = int(importlib.metadata.version("neutron").split(".")[0])
RABBITMQ = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
MARIADB = Path("/usr/sbin/mariadbd")
BIN = Path(sys.executable).parent
PATIENCE = 90
HOST = "compute1"
# On SQLite the server fails at random with "database is locked".
DATABASE = "mysql+pymysql://root@127.0.0.1/neutron"

CONFIG = """\
[DEFAULT]
host = {host}
core_plugin = ml2
auth_strategy = noauth
api_paste_config = {prefix}/etc/neutron/api-paste.ini
transport_url = rabbit://guest:guest@127.0.0.1:5672/
state_path = {folder}
bind_host = 127.0.0.1
api_workers = 1
# With two workers the server may swap a port's two events.
rpc_workers = 1
rpc_state_report_workers = 0
rpc_response_timeout = 10
rpc_response_max_timeout = 10
send_events_interval = {batching}
dhcp_agent_notification = false
agent_down_time = 3600
[agent]
root_helper = env
report_interval = {report_interval}
[database]
connection = {database}
[oslo_concurrency]
lock_path = {folder}
[quotas]
quota_driver = neutron.db.quota.driver_null.DbQuotaDriverNull
[nova]
auth_type = admin_token
token = token
endpoint = {nova}/v2.1
[ml2]
type_drivers = local,flat
mechanism_drivers = {kind}
extension_drivers = port_security
[experimental]
linuxbridge = true
[vxlan]
enable_vxlan = false
local_ip = 127.0.0.1
[macvtap]
physical_interface_mappings = physnet:lower
[securitygroup]
firewall_driver = {firewall}
[scanner]
max_attempts = 2
retry_delay = 0.1
"""


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


class Stack:
    def __init__(self, host, folder, kind, report_interval=1):
        """`kind` is "linuxbridge" or "macvtap"."""
        self.host, self.folder, self.kind = host, folder, kind
        self.processes = {}
        self.nova = FakeNova()
        self.config = folder / "neutron.conf"
        firewall = "iptables" if kind == "linuxbridge" else "noop"
        names = {"prefix": sys.prefix, "nova": self.nova.url, "host": HOST, "firewall": firewall}
        # The server batches events for Nova; 29 allows no less than a second.
        times = {"batching": int(RELEASE > 25), "report_interval": report_interval}
        self.config.write_text(
            CONFIG.format(folder=folder, kind=kind, database=DATABASE, **names, **times)
        )

    def start(self):
        self.host.mount_sysfs()
        self.lower = self.host.add("lower", "veth").ifindex
        for name in ("lower", "veth0"):
            self.host.set(name, up=True)
        (self.folder / "plugins").write_text("[].")
        self.spawn("epmd", "epmd")  # or RabbitMQ starts one that outlives it
        self.spawn(
            "rabbitmq",
            RABBITMQ,
            HOME=self.folder,
            RABBITMQ_NODENAME="rabbit@localhost",
            RABBITMQ_MNESIA_BASE=self.folder / "mnesia",
            RABBITMQ_LOG_BASE=self.folder,
            RABBITMQ_ENABLED_PLUGINS_FILE=self.folder / "plugins",
            RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none",
        )
        self.start_database()
        self.until(lambda: listens(5672))
        self.start_server()
        physical = {"provider:network_type": "flat", "provider:physical_network": "physnet"}
        fields = physical if self.kind == "macvtap" else {"provider:network_type": "local"}
        self.network = self.create("network", **fields)["id"]
        self.create("subnet", network_id=self.network, cidr="192.0.2.0/24", ip_version=4)
        self.bridge = f"brq{self.network[:11]}"

    def start_database(self):
        flags = "--no-defaults", f"--datadir={self.folder}/mariadb", "--user=root"
        subprocess.run(["mariadb-install-db", *flags], check=True, capture_output=True)
        quick = "--skip-grant-tables", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"
        self.spawn("mariadb", MARIADB, *flags, *quick, "--socket=/run/mariadb.sock")
        self.until(lambda: listens(3306))
        schema = "-m", "tests.neutron.server", "make_schema", DATABASE
        subprocess.run([sys.executable, *schema], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)

    def start_server(self):
        if RELEASE == 25:
            self.spawn("server", BIN / "neutron-server", "--config-file", self.config)
        else:
            if "api" not in self.processes:
                files = {
                    "OS_NEUTRON_CONFIG_DIR": self.folder,
                    "OS_NEUTRON_CONFIG_FILES": self.config,
                }
                api = "-m", "tests.neutron.server", "serve_api", "9696"
                self.spawn("api", sys.executable, *api, **files)
                self.until(lambda: listens(9696))
            self.spawn("server", BIN / "neutron-rpc-server", "--config-file", self.config)
        self.until(lambda: listens(9696))
        self.agent()  # a server whose first query is for a port answers 500

    def start_agent(self, ours=True, *flags):
        """Start it, and return once the server has had its first heartbeat."""
        self.stop("agent")
        for agent in self.api("GET", "agents")["agents"]:
            self.api("DELETE", f"agents/{agent['id']}")
        program = BIN / f"{'l2-scanner' if ours else 'neutron'}-{self.kind}-agent"
        self.spawn("agent", program, "--config-file", self.config, *flags)
        self.until(self.agent)

    def agent(self):
        return next(iter(self.api("GET", "agents")["agents"]), None)

    def spawn(self, name, *command, **environment):
        path = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
        with open(self.folder / f"{name}.out", "a") as log:
            self.processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env={**os.environ, "PATH": path, **{k: str(v) for k, v in environment.items()}},
                start_new_session=True,
            )

    def stop(self, name):
        if process := self.processes.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def log(self, name="agent"):
        return (self.folder / f"{name}.out").read_text(errors="replace")

    def until(self, condition, patience=PATIENCE, every=0.05):
        def checked():
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} has ended:\n{self.log(name)[-4000:]}"
            return condition()

        return until(checked, patience, every)

    def api(self, method, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:9696/v2.0/{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
            method=method,
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=PATIENCE) as response:
            return json.loads(response.read() or "null")

    def create(self, kind, **fields):
        path = f"{kind.replace('_', '-')}s"
        return self.api("POST", path, {kind: {"project_id": "test", **fields}})[kind]

    def port(self, **fields):
        owner = {"device_owner": "compute:nova", "device_id": str(uuid.uuid4())}
        fields = {"network_id": self.network, "binding:host_id": HOST, **owner, **fields}
        return Vm(self, self.create("port", **fields))

    def close(self):
        for name in reversed(list(self.processes)):
            self.stop(name)
        self.nova.close()


class Vm:
    """A port, and the hypervisor's side of it."""

    def __init__(self, stack, port):
        self.stack, self.host, self.id, self.mac = (
            stack,
            stack.host,
            port["id"],
            port["mac_address"],
        )
        self.name = f"tap{self.id[:11]}" if stack.kind == "linuxbridge" else f"macvtap{self.id[:8]}"
        self._heard = 0

    def boot(self, ifindex=0):
        if self.stack.kind == "macvtap":
            self.host.add(self.name, "macvtap", ifindex, link=self.stack.lower, address=self.mac)
            return
        with contextlib.suppress(FileExistsError):
            self.host.add(self.stack.bridge, "bridge")
        self.host.boot(self.name, self.stack.bridge, ifindex)

    def rebuild(self, same_ifindex):
        ifindex = self.host.link(self.name).ifindex
        self.host.delete(self.name)
        self.boot(ifindex if same_ifindex else 0)

    def update(self, **fields):
        self.stack.api("PUT", f"ports/{self.id}", {"port": fields})

    def status(self):
        return self.stack.api("GET", f"ports/{self.id}")["port"]["status"]

    def becomes(self, status):
        """Wait for it: the server tells Nova of a status before it commits it."""
        self.stack.until(lambda: self.status() == status)

    def is_up(self):
        return self.host.link(self.name).up

    def news(self):
        """Return what Nova has heard since the last call."""
        events = self.stack.nova.of(self.id)
        fresh, self._heard = events[self._heard :], len(events)
        return fresh

    def hears(self, count):
        self.stack.until(
            lambda: len(self.stack.nova.of(self.id)) >= self._heard + count, every=0.005
        )
        return self.news()

"""RabbitMQ, MariaDB, Neutron's server, an agent and a recorder for Nova, in one namespace."""

import contextlib
import importlib.metadata
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
import uuid
from datetime import datetime
from pathlib import Path

import pymysql

from tests.fake_nova import FakeNova
from tests.functional.host import Host, unmount
from tests.helpers import PROJECT, ROOT, cannot_run, until
from tests.neutron.vm import Vm

RELEASE = int(importlib.metadata.version("neutron").split(".")[0])
# Neutron dropped the linuxbridge agent after 25.
KINDS = ["linuxbridge", "macvtap"] if RELEASE <= 25 else ["macvtap"]
# Without eventlet, Neutron's own command hangs before it loads any extension.
NEEDS_LAUNCHER = RELEASE >= 27
RABBITMQ = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
MARIADB = Path("/usr/sbin/mariadbd")
BIN = Path(sys.executable).parent
PATIENCE = 180
HOST = "compute1"
LOCAL_IP = "198.51.100.1"
TRANSPORT = "rabbit://guest:guest@127.0.0.1:5672/"
# On SQLite the server fails at random with "database is locked".
DATABASES = "mysql+pymysql://root@127.0.0.1"

# No timing is changed from Neutron's defaults here, except when an agent counts as dead.
CONFIG = f"""\
[DEFAULT]
host = {HOST}
core_plugin = ml2
auth_strategy = noauth
api_paste_config = {sys.prefix}/etc/neutron/api-paste.ini
transport_url = {TRANSPORT}
state_path = {{folder}}
bind_host = 127.0.0.1
api_workers = 1
# With two workers the server may swap a port's two events.
rpc_workers = 1
rpc_state_report_workers = 0
dhcp_agent_notification = false
agent_down_time = 3600
[agent]
root_helper = env
[database]
connection = {DATABASES}/neutron
[oslo_concurrency]
lock_path = {{folder}}
[oslo_messaging_rabbit]
# True only for Neutron 20, where such a thread can deadlock eventlet's locks.
heartbeat_in_pthread = false
[quotas]
quota_network = -1
quota_port = -1
quota_subnet = -1
quota_security_group = -1
quota_security_group_rule = -1
[nova]
auth_type = admin_token
token = token
endpoint = {{nova}}/v2.1
[ml2]
type_drivers = local,flat,vxlan
mechanism_drivers = {",".join(KINDS)}
extension_drivers = port_security
[experimental]
linuxbridge = true
[vxlan]
local_ip = {LOCAL_IP}
[macvtap]
physical_interface_mappings = physnet:lower
"""

L2POPULATION = f"""\
[ml2]
mechanism_drivers = {",".join(KINDS)},l2population
[vxlan]
l2_population = true
"""

# More features and shorter waits. Neutron 29 batches events for a second at the least.
FOR_TESTS = f"""{L2POPULATION}
[ml2]
extension_drivers = port_security,qos
[DEFAULT]
service_plugins = qos
rpc_response_timeout = 15
rpc_response_max_timeout = 15
send_events_interval = {int(RELEASE > 25)}
[agent]
report_interval = 2
[scanner]
max_attempts = 2
retry_delay = 0.1
"""


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def _connect():
    # Tests poll with it, and making a TLS context for each connection would load the machine.
    return pymysql.connect(host="127.0.0.1", user="root", autocommit=True, ssl_disabled=True)


def sql(statement, *values):
    with _connect() as connection:
        cursor = connection.cursor()
        cursor.execute(statement, values or None)
        return cursor.fetchall()


def request(method, url, body=None, **headers):
    headers["Content-Type"] = "application/json"
    data = body and json.dumps(body).encode()
    message = urllib.request.Request(url, data, headers, method=method)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(message, timeout=PATIENCE) as response:
        return json.loads(response.read() or "null")


@contextlib.contextmanager
def running(folder, stack_class=None, **how):
    """Yield a started stack, in a namespace of its own."""
    if not (RABBITMQ.exists() and MARIADB.exists()):
        cannot_run("The real stack needs rabbitmq-server and mariadb-server.")
    with (
        contextlib.closing(Host()) as host,
        contextlib.closing((stack_class or Stack)(host, folder, **how)) as stack,
    ):
        stack.start()
        yield stack
    unmount("/sys")


class Stack:
    def __init__(self, host, folder, settings=FOR_TESTS):
        self.host, self.folder = host, folder
        self.processes = {}
        self.nova = FakeNova()
        self.config = folder / "neutron.conf"
        self.configure(settings)
        # The tests make Nova's calls, without its role.
        calls = "create_port_binding", "activate", "delete_port_binding"
        calls += ("update_port:binding:profile",)
        (folder / "policy.yaml").write_text("".join(f"'{call}': ''\n" for call in calls))
        self.kind = KINDS[0]
        self.networks = {}

    @property
    def nova_url(self):
        return self.nova.url

    @property
    def network(self):
        return self.networks[self.kind]

    def configure(self, settings):
        """Set what is added to `CONFIG`, for all that starts from now on."""
        self.config.write_text(CONFIG.format(folder=self.folder, nova=self.nova_url) + settings)

    def start(self):
        self.host.mount_sysfs()
        self.lower = self.host.add("lower", "veth").ifindex
        for name in ("lower", "veth0"):
            self.host.set(name, up=True)
        subprocess.run(["ip", "address", "add", f"{LOCAL_IP}/24", "dev", "lower"], check=True)
        self.start_rabbitmq()
        self.start_database()
        self.until(lambda: listens(5672))
        self.start_server()
        self.networks["linuxbridge"] = self.add_network(network_type="local")
        self.networks["macvtap"] = self.add_network(network_type="flat", physical_network="physnet")

    def start_rabbitmq(self):
        (self.folder / "plugins").write_text("[].")
        if "epmd" not in self.processes:
            self.spawn("epmd", "epmd")  # or RabbitMQ starts one that outlives it
        no_spinning = "+sbwt none +sbwtdcpu none +sbwtdio none"
        self.spawn(
            "rabbitmq",
            RABBITMQ,
            HOME=self.folder,
            RABBITMQ_NODENAME="rabbit@localhost",
            RABBITMQ_MNESIA_BASE=self.folder / "mnesia",
            RABBITMQ_LOG_BASE=self.folder,
            RABBITMQ_ENABLED_PLUGINS_FILE=self.folder / "plugins",
            RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=f"{no_spinning} -rabbit loopback_users []",
        )

    def queues(self):
        command = RABBITMQ.with_name("rabbitmqctl"), "-n", "rabbit@localhost", "list_queues", "name"
        return self.run("env", f"HOME={self.folder}", *command)

    def start_database(self):
        flags = "--no-defaults", f"--datadir={self.folder}/mariadb", "--user=root"
        flags += (f"--tmpdir={self.folder}",)  # or it deletes another MariaDB's files from /tmp
        subprocess.run(["mariadb-install-db", *flags], check=True, capture_output=True)
        quick = "--skip-grant-tables", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"
        self.spawn("mariadb", MARIADB, *flags, *quick, "--socket=/run/mariadb.sock")
        self.until(lambda: listens(3306))
        sql("CREATE DATABASE neutron CHARACTER SET utf8")
        self.run(
            sys.executable, "-m", "tests.neutron.server", "make_schema", f"{DATABASES}/neutron"
        )

    def start_server(self):
        self.stop("server")
        if RELEASE <= 25:
            self.until(lambda: not listens(9696))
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
        self.api("GET", "agents")  # a server whose first query is for a port answers 500

    def lose_the_call_about(self, vm):
        """Boot `vm`, and restart the server once it has taken the agent's first call."""
        with self.hanging_call(vm, "securitygrouprules"):
            self.stop("server")
        self.start_server()

    @contextlib.contextmanager
    def hanging_call(self, vm, table):
        """Boot `vm`, and hold up the agent's call for which the server reads `table`."""
        with _connect() as database:
            database.cursor().execute(f"LOCK TABLES neutron.{table} WRITE")
            vm.boot()
            self.until(lambda: "Waiting for table" in str(sql("SHOW PROCESSLIST")))
            yield

    def agent_command(self, launcher=False, extensions=(), settings=""):
        """Return the command of an agent of `self.kind`, having written its own config file."""
        own = self.folder / f"agent-{uuid.uuid4()}.ini"
        firewall = "iptables" if self.kind == "linuxbridge" else "noop"
        own.write_text(
            f"[securitygroup]\nfirewall_driver = {firewall}\n"
            f"[agent]\nextensions = {','.join(extensions)}\n{settings}"
        )
        if launcher:
            program = [BIN / f"l2-scanner-{self.kind}-agent"]
        elif not NEEDS_LAUNCHER:
            program = [BIN / f"neutron-{self.kind}-agent"]
        else:
            program = [sys.executable, "-m", "tests.neutron.server", "macvtap_agent"]
        return [*program, "--config-file", self.config, "--config-file", own]

    def start_agent(self, *flags, **how):
        """Start it, and return once the server has had its first heartbeat."""
        self.stop("agent")
        self.forget_agents()
        (self.folder / "agent.out").write_text("")
        self.spawn("agent", *self.agent_command(**how), *flags)
        self.until(self.heartbeat)

    @contextlib.contextmanager
    def agent_stopped(self):
        """Kill the agent, and afterwards start it again as it was, with a new log."""
        command = self.processes["agent"].args
        self.stop("agent")
        yield
        (self.folder / "agent.out").write_text("")
        self.spawn("agent", *command)

    def start_empty(self, kind):
        """End the agent and delete every VM's device, for an agent of `kind` to start on."""
        self.stop("agent")
        self.kind = kind
        if devices := [*self.host.kernel("tap"), *self.host.kernel("macvtap")]:
            self.host.delete_all(devices)

    def forget_agents(self, host=HOST):
        for agent in self.api("GET", f"agents?host={host}")["agents"]:
            self.api("DELETE", f"agents/{agent['id']}")

    def heartbeat(self, host=HOST):
        """Return the agent's configuration. Polling the API for it would load the machine."""
        rows = sql("SELECT configurations FROM neutron.agents WHERE host = %s", host)
        return next((json.loads(text) for (text,) in rows), {})

    def spawn(self, name, *command, **environment):
        # Programs in the folder's bin/ go before the real ones.
        path = f"{self.folder}/bin:{BIN}:{os.environ['PATH']}:/usr/sbin"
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

    def run(self, *command):
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def signal(self, name, number):
        os.killpg(self.processes[name].pid, number)

    def stop(self, name):
        if name in self.processes:
            with contextlib.suppress(ProcessLookupError):
                self.signal(name, signal.SIGKILL)
            self.processes.pop(name).wait()

    def log(self, name="agent"):
        return (self.folder / f"{name}.out").read_text(errors="replace")

    def logged_times(self, pattern):
        """Return the wall-clock time of each line of the agent's log that has `pattern`."""
        stamps = re.findall(rf"^(\S+ \S+) .*{pattern}", self.log(), re.MULTILINE)
        return [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]

    def until(self, condition, patience=PATIENCE, every=0.1):
        def checked():
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} has ended:\n{self.log(name)[-4000:]}"
            return condition()

        return until(checked, patience, every)

    def until_equal(self, read, wanted, what):
        found = []
        with contextlib.suppress(AssertionError):
            self.until(lambda: found.append(read()) or found[-1] == wanted, patience=60, every=0.3)
        last = found[-1]
        assert last == wanted, f"{what}: extra {last - wanted}, missing {wanted - last}"

    def forwarding(self, vni, *inside):
        """Return the entries that Neutron has set on a VXLAN device."""
        lines = self.run(*inside, "bridge", "fdb", "show").splitlines()
        ours = [line.replace(f" dev vxlan-{vni}", "") for line in lines if f"vxlan-{vni} " in line]
        return "\n".join(sorted(line for line in ours if " dst " in line and "permanent" in line))

    def api(self, method, path, body=None):
        return request(method, f"http://127.0.0.1:9696/v2.0/{path}", body)

    def create(self, kind, path=None, **fields):
        path = path or f"{kind.replace('_', '-')}s"
        return self.api("POST", path, {kind: {"project_id": PROJECT, **fields}})[kind]

    def status(self, port_id):
        return sql("SELECT status FROM neutron.ports WHERE id = %s", port_id)[0][0]

    def add_network(self, **provider):
        fields = {f"provider:{name}": value for name, value in provider.items()}
        network = self.create("network", **fields)["id"]
        subnet = {"cidr": "10.0.0.0/16", "ip_version": 4, "enable_dhcp": False}
        self.create("subnet", network_id=network, **subnet)
        return network

    def add_group(self, *protocols):
        """Return a security group that lets all out, and `protocols` in from anywhere."""
        made = self.create("security_group", name="group")
        group = made["id"]
        # From Neutron 23 on, the usual egress rules come from rows that only migrations make.
        for family in () if made["security_group_rules"] else ("IPv4", "IPv6"):
            fields = {"security_group_id": group, "direction": "egress", "ethertype": family}
            self.create("security_group_rule", **fields)
        for protocol in protocols:
            self.allow(group, protocol)
        return group

    def allow(self, group, protocol, version=4, **fields):
        fields.update(direction="ingress", protocol=protocol, ethertype=f"IPv{version}")
        self.create("security_group_rule", security_group_id=group, **fields)

    def ingress_rules(self, group, **fields):
        rules = self.api("GET", f"security-group-rules?security_group_id={group}&direction=ingress")
        rules = [
            {**r, "protocol": (r["protocol"] or "").removeprefix("ipv6-")}
            for r in rules["security_group_rules"]
        ]
        return [rule["id"] for rule in rules if fields.items() <= rule.items()]

    def revoke(self, group, **fields):
        for rule in self.ingress_rules(group, **fields):
            self.api("DELETE", f"security-group-rules/{rule}")

    def port(self, **fields):
        return self.ports(1, **fields)[0]

    def ports(self, count, **fields):
        usual = {"project_id": PROJECT, "network_id": self.network, "binding:host_id": HOST}
        wanted = [
            {**usual, "device_owner": "compute:nova", "device_id": str(uuid.uuid4()), **fields}
            for _ in range(count)
        ]
        body = {"ports": wanted} if count > 1 else {"port": wanted[0]}
        made = self.api("POST", "ports", body)
        return [Vm(self, port) for port in made.get("ports") or [made["port"]]]

    def booted(self, **fields):
        vm = self.port(**fields)
        vm.boot()
        assert vm.hears(1) == ["plugged"]
        vm.becomes("ACTIVE")
        return vm

    def barrier(self, **fields):
        """Return once the agent has been through a whole pass that began after this call."""
        return self.booted(**fields)

    def close(self):
        for name in reversed(list(self.processes)):
            self.stop(name)
        self.nova.close()

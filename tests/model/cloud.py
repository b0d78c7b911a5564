"""The server, one host with our agent, and the messages between them."""

import copy
import itertools
import json

from tests.model.host import start_agent
from tests.model.kernel import Kernel
from tests.model.server import Port, Server


class Cloud:
    def __init__(self, calls, monkeypatch):
        self.calls, self.clock, self.monkeypatch = calls, calls.clock, monkeypatch
        self.kernel, self.server = Kernel(), Server(self._send)
        self.numbers = itertools.count(1)
        self.is_connected, self.message_delay, self._last_message_at = True, 0.01, 0
        self.unheard = set()  # entries whose removal was lost. They stay, as under the stock agent.
        self.loop = None
        self.restart()

    def restart(self, meanwhile=lambda: None):
        """The old agent is killed. Its calls still reach the server, before the new one starts."""
        old, self.loop = self.loop, None
        if old:
            self.close(old)
        meanwhile()
        self.calls.finish()
        self.loop = start_agent(self.kernel, self.server, self.clock, self.monkeypatch)

    def close(self, loop):
        loop.mgr.device_scanner.close()
        if upkeep := loop._scanner_daemon._upkeep:
            upkeep.survey.links.scanner.close()

    def lose_messages(self, meanwhile):
        self.run(0.01)
        self.is_connected = False
        meanwhile()
        self.is_connected = True
        (server,) = self.loop.connection.servers
        server.listener._poll_style_listener.conn.connection.channel = object()

    def run(self, seconds):
        self.calls.run(self.loop._scanner_daemon, seconds)

    def boot(self, count=1, network="net1", groups=("web",), **fields):
        ports = [Port(next(self.numbers), network, list(groups), **fields) for _ in range(count)]
        for port in ports:
            self.server.add(port)
            self.kernel.plug(port)
        return ports

    def heartbeat(self):
        self.loop._report_state()
        return self.loop.agent_state["configurations"]

    def damage(self):
        return self.heartbeat()["scanner_damage"]

    def status(self, *ports):
        """Return what `l2-scanner status` is told."""
        service = self.loop._scanner_daemon._status
        service._wake, service._look_took = service.check, 0
        return json.loads(json.dumps(service.answer({"ask": "status", "ports": ports})))

    def named(self):
        return {row["tap"] for row in self.status()["ports"] if row["why"]}

    def set_repair(self, is_on):
        self.loop._scanner_repairs = is_on

    def allows(self, port, tcp_port):
        chain = f"-i{port.id[:10]} "
        return any(chain in r and f"--dport {tcp_port} " in r for r in self.kernel.rules())

    def assert_all_is_right(self):
        server, kernel = self.server, self.kernel
        for port in server.ports.values():
            is_up = port.is_enabled and port.device in kernel.links
            assert port.status == ("ACTIVE" if is_up else "DOWN"), port
        assert server.floods_to_us == {n for n in server.tunnels() if server.count_active(n)}
        heartbeat = self.heartbeat()
        assert heartbeat["scanner_waiting"] == 0
        assert all("undoing" in what for what in heartbeat["scanner_damage"].values())
        disabled = {port.device for port in server.ports.values() if not port.is_enabled}
        assert self.named() == disabled.intersection(kernel.links)
        networks = {port.network for port in server.ports.values() if port.device in kernel.links}
        ours, stock = kernel.state(networks), self._fresh_stock_kernel().state(networks)
        for name, (*link, entries) in ours["links"].items():
            is_sent_its_table = server.count_active(f"net{name[6:]}")
            stale = self.unheard - stock["links"].get(name, [set()])[-1]
            ours["links"][name] = *link, entries - stale if is_sent_its_table else set()
        for part in stock:
            assert ours[part] == stock[part]

    def _fresh_stock_kernel(self):
        messages = []
        kernel, server = Kernel(), self.server.clone()
        kernel.set("bond0", mtu=self.kernel.links["bond0"].mtu)
        server.send = lambda rpc, **arguments: messages.append((rpc, arguments))
        for port in server.ports.values():
            if port.device in self.kernel.links:
                kernel.plug(port)
        with self.monkeypatch.context() as patches:
            loop = start_agent(kernel, server, self.clock, patches, is_ours=False)
            assert not loop.process_network_devices(loop.scan_devices(None, sync=True))
            for rpc, arguments in messages:
                getattr(loop.rpc_callbacks, rpc)(None, **arguments)
        return kernel

    def _send(self, rpc, **arguments):
        """Messages keep their order, and those for an agent that is not there are lost."""
        arguments = copy.deepcopy(arguments)
        tables = arguments["fdb_entries"].values() if rpc == "remove_fdb_entries" else ()
        removed = {(m, host) for t in tables for host, ps in t["ports"].items() for m, _ in ps}
        new = removed - self.unheard
        self.unheard |= new

        def deliver(loop=self.loop):
            if loop is self.loop:
                self.unheard -= new
                getattr(loop.rpc_callbacks, rpc)(None, **arguments)

        if self.loop and self.is_connected:
            self._last_message_at = max(self._last_message_at, self.clock.now + self.message_delay)
            self.calls.after(self._last_message_at - self.clock.now + 1e-9, deliver)

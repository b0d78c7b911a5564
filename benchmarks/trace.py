"""What `trace` costs a guest beside a flood, and whether its memory stays flat.

One thread does everything in bouts of a few milliseconds: it writes the flood's frames, and moves
a guest's TCP stream. The kernel forwards within each call, so a bout's CPU time holds all of its
work, and throughput is bytes for each CPU second. A machine's speed drifts by more than what is
measured, so the trace is switched on and off several times a second.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from unittest import mock

from neutron.agent import securitygroups_rpc  # noqa: F401
from neutron.agent.linux import iptables_firewall
from neutron.privileged.agent.linux import utils
from oslo_config import cfg

from benchmarks import measure
from scanner.cli.trace.tracer import Tracer
from scanner.netlink import namespace
from tests import packets
from tests.functional.host import Neighbour
from tests.neutron.bridge import BRIDGE, TRACE, Bridge, Station
from tests.neutron.test_anti_spoofing import Programs
from tests.neutron.test_host import ports, rule, run

PORTS, TURNS, LONG_SECONDS = 50, 120, 45
RULES = [rule(**ports("tcp", 22, 22)), rule(direction="egress")]


@contextlib.contextmanager
def guests():
    with (
        measure.scratch() as folder,
        measure.host_with() as host,
        mock.patch.object(utils, "execute_process", Programs()),
    ):
        cfg.CONF.set_override("lock_path", str(folder), "oslo_concurrency")
        with Bridge(host, iptables_firewall.IptablesFirewallDriver()) as net:
            # Their names sort last, so the guest's rules come first, and cost the least.
            idle = [net.add(f"tapf{n:07x}-00", n) for n in range(10, 8 + PORTS)]
            for station in (net.vm, net.neighbour, *idle):
                net.filter(station, {"group": RULES})
            yield net


@contextlib.contextmanager
def tracing(net):
    command = [sys.executable, "-c", TRACE, json.dumps(net.port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Tracing")
        os.set_blocking(process.stdout.fileno(), False)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            os.set_blocking(process.stdout.fileno(), True)
            summary = process.stdout.read()
    assert b"This is a sample" in summary, summary


def floods(net):
    macs, addresses = net.far.to(net.vm)
    sources = (f"172.16.{n // 256}.{n % 256}" for n in range(20000))
    return {
        "one flow": [packets.udp(macs, addresses, (50000, 53))],
        "20,000 sources": [packets.udp(macs, (s, addresses[1]), (50000, 53)) for s in sources],
    }


class Stream(contextlib.ExitStack):
    """A TCP connection from the guest to beyond the uplink, between real stacks."""

    def __init__(self, net):
        super().__init__()
        net.host.delete(net.vm.name)
        server = Station("uplink2", None, 8)
        listener, self._client = self._socket(net, server), self._socket(net, net.vm)
        listener.bind((server.address, 5001))
        listener.listen()
        self._client.connect((server.address, 5001))
        self._server = self.enter_context(listener.accept()[0])
        self._buffer = bytearray(1 << 18)

    def cost(self):
        """Return the CPU time for a byte."""
        began, moved = time.thread_time(), 0
        for _ in range(4):
            sent = moved + self._client.send(self._buffer, socket.MSG_DONTWAIT)
            while moved < sent:
                moved += self._server.recv_into(self._buffer)
        return (time.thread_time() - began) / moved

    def _socket(self, net, end):
        inside = self.enter_context(contextlib.closing(Neighbour(end.name)))
        run(f"""
            ip link add {end.name} up master {BRIDGE} type veth \\
                peer eth0 address {end.mac} netns {end.name}
            ip -n {end.name} address add {end.address}/24 dev eth0
            ip -n {end.name} link set eth0 up
        """)
        self.callback(net.host.delete, end.name)
        return self.enter_context(namespace.inside(inside.path, socket.socket))


def bout(net, stream, flood):
    """Return the CPU time for a byte of the stream, and for a hundred frames of the flood."""
    began = time.thread_time()
    for frame in itertools.islice(flood, 100):
        os.write(net.far.wire.fileno(), frame)
    spent = time.thread_time() - began
    return stream.cost(), spent


def shares(net, stream, flood):
    """Yield the two rates with a trace, over those just before and just after it."""

    def costs():
        bouts = [bout(net, stream, flood) for _ in range(12)][5:]  # the first fill the caches
        return list(map(statistics.median, zip(*bouts)))

    before = costs()
    for _ in range(TURNS):
        with Tracer(net.port(), 60, net.port):
            traced = costs()
        after = costs()
        yield [(one + other) / 2 / cost for one, other, cost in zip(before, after, traced)]
        before = after


def the_command(net, stream, flood):
    """Return its share of a core, and its MiB once it has all the flows that it keeps and later."""
    sizes = []
    with tracing(net) as trace:
        for _ in range(2):
            began, used = time.monotonic(), measure.cpu_seconds(trace.pid)
            while time.monotonic() < began + LONG_SECONDS:
                bout(net, stream, flood)
                trace.stdout.read()
            sizes.append(measure.proc_status(trace.pid, "VmRSS") / 1024)
        return (measure.cpu_seconds(trace.pid) - used) / LONG_SECONDS, sizes


def quartiles(values):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"


def verdict(is_met):
    return "met" if is_met else "MISSED"


def main():
    rows = []
    with guests() as net, Stream(net) as stream:
        for name, frames in floods(net).items():
            flood = itertools.cycle(frames)
            kept, dropped = zip(*shares(net, stream, flood))
            what = f"the guest's TCP throughput beside a flood of {name}"
            rows.append((what, quartiles(kept), "0.95", verdict(statistics.median(kept) >= 0.95)))
            rows.append(("  the rate at which the host can drop it", quartiles(dropped), "", ""))
        share, (first, last) = the_command(net, stream, flood)
    rows.append(("the command's CPU in that flood", f"{share:.1%} of a core", "", ""))
    what = f"its MiB after {LONG_SECONDS} s and after {2 * LONG_SECONDS} s"
    rows.append((what, f"{first:.1f}, {last:.1f}", "flat", verdict(last < first * 1.02)))
    title = f"With a trace over without, at {PORTS} ports: median and quartiles of {TURNS} turns"
    measure.show(title, ("", "measured", "target", ""), rows)

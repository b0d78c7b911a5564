"""What a restart of the firewall, the network or RabbitMQ does, and how the host then looks."""

import contextlib
import json
import re
import signal
import subprocess

from tests.neutron.stack import listens

FLUSH = """
for program in iptables ip6tables; do
    for table in filter raw nat; do $program -t $table -F; $program -t $table -X; done
done
ipset destroy
ebtables -t nat -F
"""


def flush_all(stack):
    """It starts again if a chain or a set is in use, as when a repair falls in the middle."""
    stack.until(lambda: subprocess.run(["sh", "-ec", FLUSH]).returncode == 0)


def delete_the_bridge(stack, bridge, vni):
    stack.host.delete(bridge)


def make_the_bridge_again(stack, bridge, vni):
    stack.host.delete(bridge)
    stack.run("sh", "-c", f"ip link add {bridge} type bridge || true")


def delete_the_vxlan_device(stack, bridge, vni):
    stack.host.delete(f"vxlan-{vni}")


def set_both_down(stack, bridge, vni):
    for name in (bridge, f"vxlan-{vni}"):
        stack.host.set(name, up=False)


TO_LINKS = delete_the_bridge, make_the_bridge_again, delete_the_vxlan_device, set_both_down


@contextlib.contextmanager
def paused(stack):
    """Make all that happens meanwhile reach the agent at once."""
    stack.signal("agent", signal.SIGSTOP)
    try:
        yield
    finally:
        stack.signal("agent", signal.SIGCONT)


@contextlib.contextmanager
def deaf(stack):
    """RabbitMQ restarts, and the agent reconnects only after the server has sent its messages."""
    with paused(stack):
        stack.stop("rabbitmq")
        stack.start_rabbitmq()
        stack.until(lambda: listens(5672))
        stack.start_server()
        yield


def firewall(stack):
    """Return Neutron's rules and the members of its sets, in no order."""
    programs = ["iptables-save"], ["ip6tables-save"], ["ebtables-save"], ["ipset", "save"]
    return {
        f"{program[0]} {line}"
        for program in programs
        for line in stack.run(*program).splitlines()
        if re.match("-A .*neutron|add ", line)
    }


def links(stack, bridge, vni):
    """Return the bridge and its ports, with the forwarding entries that Neutron has set."""
    found = {
        link["ifname"]: (link["mtu"], "UP" in link["flags"])
        for link in json.loads(stack.run("ip", "-json", "link"))
        if bridge in (link["ifname"], link.get("master"))
    }
    return found, f"vxlan-{vni}" in found and stack.forwarding(vni)

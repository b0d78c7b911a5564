"""What a restart of the firewall, the network or RabbitMQ does, and how the host then looks."""

import contextlib
import json
import re
import select
import signal
import subprocess
from pathlib import Path
from socket import if_indextoname

from tests.neutron.frames import arp_request
from tests.neutron.stack import BIN, LOCAL_IP, listens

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


def save(stack):
    """Return what puts the tables back as they are now, as `netfilter-persistent reload` does."""
    saved = {p: stack.run(f"{p}-save") for p in ("iptables", "ip6tables", "ebtables")}

    def reload():
        for program, text in saved.items():  # it fails if a set has gone since
            subprocess.run([f"{program}-restore"], input=text, text=True)

    return reload


def change_a_rule_in_place(stack):
    chain = re.findall(r"^:(neutron-linuxbri-i\S+)", stack.run("iptables-save"), re.M)[-1]
    subprocess.run(["iptables", "-R", chain, "1", "-j", "ACCEPT"])


def swap_a_member(stack):
    for name, member in re.findall(r"^add (NIPv4\S+) (\S+)", stack.run("ipset", "save"), re.M)[:1]:
        subprocess.run(f"ipset del {name} {member}; ipset add {name} 10.0.0.0/8", shell=True)


def delete_the_limits(stack):
    for tap in re.findall(r"qdisc tbf \w+: dev (tap\S+)", stack.run("tc", "qdisc")):
        stack.run("tc", "qdisc", "del", "dev", tap, "root")


TO_RULES = flush_all, change_a_rule_in_place, swap_a_member, delete_the_limits


def delete_the_entries(stack, bridge, vni):
    for line in stack.forwarding(vni).splitlines():
        stack.run("bridge", "fdb", "del", *line.split()[:3], "dev", f"vxlan-{vni}")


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


def status(stack, *words):
    """Run `l2-scanner status`. The agent looks at the host for it, so a test need not wait."""
    command = [BIN / "l2-scanner", "status", "--config-file", stack.config, *words]
    return subprocess.run(command, capture_output=True, text=True)


def is_idle(stack):
    agents = json.loads(status(stack, "--json").stdout)["agents"]
    return bool(agents) and not agents[0]["waiting"]


def named(stack):
    """Return what `status` says of each tap that it names. Few have a guest, and so a carrier."""
    rows = json.loads(status(stack, "--json").stdout)["ports"]
    return {
        row["tap"]: row["why"] for row in rows if row["why"] and "no carrier, so" not in row["why"]
    }


def set_repair(stack, is_on):
    agent, said = stack.processes["agent"], f"Repair is {'on' if is_on else 'off'}"
    count, ini = stack.log().count(said), Path(agent.args[-1])
    text = re.sub(r"\[scanner\]\nrepair = \w+\n", "", ini.read_text())
    ini.write_text(f"{text}[scanner]\nrepair = {is_on}\n")
    agent.send_signal(signal.SIGHUP)
    stack.until(lambda: stack.log().count(said) > count)


def hide_the_host(stack, bridge):
    """Make the bridge as os-vif does."""
    with contextlib.suppress(FileExistsError):
        stack.host.add(bridge, "bridge")
    settings = "ipv6/conf/{}/disable_ipv6=1", "ipv4/conf/{}/arp_ignore=1"
    stack.run("sysctl", "-w", *(f"net/{setting.format(bridge)}" for setting in settings))
    stack.host.set(bridge, up=True)


def reaches_the_host(stack, vm):
    """Tell whether the host answers its ARP, or has an IPv6 address on its bridge."""
    while select.select([vm.guest], [], [], 0)[0]:
        vm.guest.read(2048)
    with contextlib.suppress(OSError):  # its tap is down
        vm.guest.write(arp_request(vm.mac, vm.address, LOCAL_IP))
    while select.select([vm.guest], [], [], 0.2)[0]:
        if vm.guest.read(2048)[12:22].hex() == "08060001080006040002":
            return True
    master = stack.host.link(vm.name).master
    return bool(master and "inet6" in stack.run("ip", "address", "show", if_indextoname(master)))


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

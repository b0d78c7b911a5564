"""Does one action of a remedy, with the smallest change that does it. None needs the server.

Neutron's `ensure_bridge` is of no use here: it moves addresses, drops routes, and takes a link
from any master.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scanner.netlink.queries import Entry
from scanner.neutron.common.interfaces import BridgeManager
from scanner.neutron.common.root import execute
from scanner.neutron.firewall.names import EBTABLES
from scanner.neutron.host.history import LinkHistory
from scanner.neutron.host.state import HIDING, Action
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC
from scanner.neutron.linuxbridge.qos import Policies

_SetChange = tuple[str, bool, Sequence[str], Sequence[str]]  # name, is gone, missing, extra


class Remedies:
    def __init__(self, manager: BridgeManager, policies: Policies, links: LinkHistory) -> None:
        self._manager = manager
        self._policies = policies
        self._links = links

    def do(self, action: Action) -> None:
        getattr(self, action.verb.name.lower())(action.target, action.value)

    def make_bridge(self, name: str, _: None) -> None:
        """It stays down until the host is hidden."""
        execute(["ip", "link", "add", name, "type", "bridge", "forward_delay", "0"])

    def make_uplink(self, name: str, segment: tuple[str, str, int, int | None]) -> None:
        kind, parent, number, mtu = segment
        if kind == "vxlan":
            self._manager.ensure_vxlan(number, mtu)
        else:
            self._manager.ensure_vlan(parent, number)

    def hide_host(self, bridge: str, settings: Iterable[str]) -> None:
        values = (f"net/{HIDING[s][0]}/conf/{bridge}/{s}={HIDING[s][1]}" for s in settings)
        execute(["sysctl", "-w", *values])

    def filter_bridge(self, bridge: str, programs: Iterable[str]) -> None:
        switches = (word for program in programs for word in (f"nf_call_{program}", "1"))
        _set_link(bridge, "type", "bridge", *switches)

    def bring_up(self, name: str, _: None) -> None:
        _set_link(name, "up")

    def attach(self, name: str, bridge: str) -> None:
        from neutron.agent.linux import bridge_lib

        self._links.put_back.add(name)
        if not bridge_lib.BridgeDevice(bridge).addif(name):  # it starts no process
            raise RuntimeError(f"the kernel refuses to put {name} on {bridge}")

    def detach(self, name: str, _: None) -> None:
        _set_link(name, "nomaster")
        self._links.put_back.discard(name)

    def set_mtu(self, name: str, mtu: int) -> None:
        _set_link(name, "mtu", str(mtu))

    def delete(self, name: str, _: None) -> None:
        execute(["ip", "link", "delete", "dev", name])

    def write_rules(self, program: str, tables: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Each table changes in one step. A chain must exist before a rule leads to it."""
        lines = []
        for table, commands in tables:
            order = {"-N": 0, "-F": 0, "-X": 2}
            commands = sorted(commands, key=lambda command: order.get(command[:2], 1))
            if program == EBTABLES:
                self._manager.run_ebtables([command.split() for command in commands])
                return
            # A declaration makes a chain or empties it, whichever it needs by then.
            commands = [f":{c[3:]} - [0:0]" if c[:2] in ("-N", "-F") else c for c in commands]
            lines += [f"*{table}", *commands, "COMMIT"]
        execute([f"{program}-restore", "--noflush", "--wait", "5"], "\n".join([*lines, ""]))

    def write_sets(self, _: str, changes: Iterable[_SetChange]) -> None:
        """A set is changed in place, as an operator may have swapped it for a larger one."""
        lines = []
        for name, is_gone, missing, extra in changes:
            family = "inet6" if name.startswith("NIPv6") else "inet"
            lines += [f"create {name} hash:net family {family}"] if is_gone else []
            lines += [f"del {name} {member}" for member in extra]
            lines += [f"add {name} {member}" for member in missing]
        execute(["ipset", "restore", "-exist"], "\n".join([*lines, ""]))

    def add_entries(self, vxlan: str, entries: Iterable[Entry]) -> None:
        """Neutron's own way deletes an entry first, and may then lose it to a learnt one."""
        _change_entries(vxlan, entries, "replace", "append")

    def delete_entries(self, vxlan: str, entries: Iterable[Entry]) -> None:
        _change_entries(vxlan, entries, "del", "del")

    def set_limit(self, tap: str, hook: str) -> None:
        self._policies.set_limit_again(tap, hook)


def _set_link(name: str, *words: str) -> None:
    execute(["ip", "link", "set", "dev", name, *words])


def _change_entries(vxlan: str, entries: Iterable[Entry], verb: str, flooding_verb: str) -> None:
    scripts: dict[str, list[str]] = {"bridge": [], "ip": []}
    for mac, address, is_neighbour in sorted(entries):
        if is_neighbour:
            scripts["ip"].append(f"neigh {verb} {address} lladdr {mac} dev {vxlan}\n")
        else:
            command = flooding_verb if mac == FLOODING_MAC else verb
            scripts["bridge"].append(f"fdb {command} {mac} dev {vxlan} dst {address}\n")
    for program, lines in scripts.items():
        if lines:
            execute([program, "-force", "-batch", "-"], "".join(lines))

"""Compares the kernel's iptables, ipsets and ebtables with what Neutron has set.

Only root can read them, and a whole listing is costly. So the usual look is at the few rules
that a flush or a reload takes away, and only now and then a look is at every chain.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_network
from typing import Any

from scanner.core.text import listing
from scanner.neutron.linuxbridge.root import execute
from scanner.neutron.pipeline.backlog import Step
from scanner.neutron.pipeline.steps import Port
from scanner.neutron.repair.damage import Damage


def find_damage(
    firewall: Any, devices: list[Any], ports: Mapping[Any, Port], is_whole: bool
) -> Iterator[Damage]:
    """`firewall` is None if the agent has no iptables firewall. `ports` are the wired `devices`."""
    is_in_use = firewall and (firewall.ports or firewall.trusted_ports)
    if is_in_use and (found := [*_in_iptables(firewall.iptables, is_whole), *_in_ipsets(firewall)]):
        yield Damage("the firewall", f"{listing(found, 4)} changed", Step.RESTORE, devices)
    if bare := _without_anti_spoofing(ports, is_whole):
        yield Damage("anti-spoofing", f"[{listing(bare)}] lost rules", Step.PROTECT, bare)


def restore(firewall: Any) -> None:
    """Have Neutron's managers write again what they hold in memory."""
    sets = firewall.ipset.ipset_sets
    for name in list(sets):
        members = sets.pop(name)  # so that it takes the set for a new one
        try:
            firewall.ipset.set_members_mutate(name, name[1:5], members)
        finally:
            sets[name] = members
    firewall.iptables.apply()


def _in_iptables(manager: Any, is_whole: bool) -> Iterator[str]:
    families = {"iptables": manager.ipv4, "ip6tables": manager.ipv6 if manager.use_ipv6 else {}}
    for program, tables in families.items():
        if tables and (is_whole or not _has_all_jumps(program, tables)):
            # Another table may hold the rules of an extension that is no longer in use.
            saved = re.findall(r"^\*(\w+)$(.*?)^COMMIT$", execute([f"{program}-save"]), re.M | re.S)
            lines = [line for name, text in saved if name in tables for line in text.splitlines()]
            wanted = [line for table in tables.values() for line in set(map(str, table.rules))]
            # The kernel may spell a rule in its own way, so Neutron's own are only counted.
            is_same = _count(wanted, manager.wrap_name) == _count(lines, manager.wrap_name)
            if not is_same or _jumps(tables) - collections.Counter(lines):
                yield program


def _has_all_jumps(program: str, tables: Mapping[str, Any]) -> bool:
    """One process lists the built-in chains of all tables, and changes nothing."""
    script = []
    wanted: collections.Counter[str] = collections.Counter()
    for name, table in tables.items():
        jumps = _jumps({name: table})
        wanted += jumps
        chains = sorted({jump.split()[1] for jump in jumps})
        script += [f"*{name}", *(f"-S {chain}" for chain in chains), "COMMIT"]
    try:
        text = execute([f"{program}-restore", "--noflush"], "\n".join([*script, ""]))
    except RuntimeError:
        return False
    return not wanted - collections.Counter(text.splitlines())


def _jumps(tables: Mapping[str, Any]) -> collections.Counter[str]:
    """Return the rules that lead from the built-in chains to Neutron's. Tables can share one."""
    return collections.Counter(
        jump
        for table in tables.values()
        for jump in {str(r) for r in table.rules if not r.wrap and r.chain.isupper()}
    )


def _count(lines: Iterable[str], prefix: str) -> collections.Counter[str]:
    """Return the number of rules in each of Neutron's own chains."""
    return collections.Counter(line.split()[1] for line in lines if line.startswith(f"-A {prefix}"))


def _in_ipsets(firewall: Any) -> Iterator[str]:
    if sets := firewall.ipset.ipset_sets:
        text = execute(["ipset", "list", "-terse"])
        sizes = dict(re.findall(r"^Name: (\S+).*?^Number of entries: (\d+)", text, re.M | re.S))
        for name, members in sets.items():
            # Two members can be one network, but a large group is slow to parse.
            size = int(sizes.get(name, -1))
            if size != len(members) and size != len({ip_network(m, False) for m in members}):
                yield f"ipset {name}"


def _without_anti_spoofing(ports: Mapping[Any, Port], is_whole: bool) -> list[Any]:
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    protected = {device: port for device, port in ports.items() if _is_protected(port.details)}
    if not protected:
        return []
    text = execute(["ebtables", "-t", "nat", "-L", *([] if is_whole else ["PREROUTING"])])
    chains = set(re.findall(r"-j (neutron\S+)", text))
    if is_whole:
        chains -= set(re.findall(r"chain: (\S+), entries: 0,", text))
    return [
        device
        for device, port in protected.items()
        if arp_protect.MAC_CHAIN_PREFIX + device not in chains
        or not (port.may_use_any_address or arp_protect.chain_name(device) in chains)
    ]


def _is_protected(details: Mapping[str, Any]) -> bool:
    from neutron_lib.utils import net

    return details.get("port_security_enabled", True) and not net.is_port_trusted(details)

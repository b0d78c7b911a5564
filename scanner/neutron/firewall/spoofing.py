"""Tells which ports have their anti-spoofing already."""

from __future__ import annotations

from collections.abc import Iterable

from scanner.neutron.common.interfaces import Details
from scanner.neutron.firewall import ebtables, saved
from scanner.neutron.firewall.names import EBTABLES, Chains
from scanner.neutron.firewall.spelling import is_same


def in_place(ports: Iterable[Details]) -> dict[str, Details]:
    """By device. The stock way would drop such a port's frames while it writes the same again."""
    found = saved.read_tables(EBTABLES, is_nft=False)[0]["nat"]
    return {port["device"]: port for port in ports if _has_its_rules(port, found)}


def _has_its_rules(port: Details, found: Chains) -> bool:
    wanted = ebtables.rules(port)
    jumps = [rule for rule in found.get("PREROUTING", ()) if port["device"] in rule]
    own = {chain: jumps if chain == "PREROUTING" else found.get(chain, ()) for chain in wanted}
    return bool(wanted) and all(
        len(own[chain]) == len(rules) and all(map(is_same, own[chain], rules))
        for chain, rules in wanted.items()
    )

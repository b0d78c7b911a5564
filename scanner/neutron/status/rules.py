"""Puts a port's rules in Neutron's words, with the kernel's rules that stand for each. No I/O.

It runs on the socket's own thread, so it takes no lock, logs nothing, and copies what it walks.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from scanner.neutron.common.interfaces import Details, Firewall, Record, Rule
from scanner.neutron.firewall import ebtables
from scanner.neutron.firewall.answers import remote_of

_PREFIX_FIELDS = {"ingress": "source_ip_prefix", "egress": "dest_ip_prefix"}
_CHAIN_LETTERS = {"ingress": "i", "egress": "o", "address": "s"}
_ID_LETTERS = 10  # of a tap's name, in its iptables chains' names
_ICMP = "icmp", "icmpv6", "ipv6-icmp", "1", "58"


def of_port(
    device: str, firewall: Firewall | None, details: Details | None, is_protected: bool
) -> dict[str, Any]:
    """Return the port's filters as JSON data. `is_protected` says that it has ebtables rules.

    `rules` has those of its groups, and then those that Neutron adds, whose `group` is None.
    `chains` has its chains by role, as `counters.dropped` takes them.
    """
    record = firewall.filtered_ports.get(device) if firewall else None
    known, prefix = details or {}, f"{firewall.iptables.wrap_name}-" if firewall else None
    pairs = list(known.get("allowed_address_pairs") or ())
    macs = [known.get("mac_address"), *(pair["mac_address"] for pair in pairs)]
    chains = {}
    if record:
        tail = device[len("tap") :][:_ID_LETTERS]
        chains.update({role: f"{prefix}{letter}{tail}" for role, letter in _CHAIN_LETTERS.items()})
    is_trusted = known.get("device_owner", "").startswith("network:")
    if is_protected and known.get("port_security_enabled", True) and not is_trusted:
        chains.update(zip(("mac", "arp"), (start + device for start in ebtables.PREFIXES)))
    return {
        "groups": list(record.get("security_groups") or ()) if record else [],
        "rules": list(_rules(firewall, record)) if firewall and record else [],
        "macs": list(dict.fromkeys(mac.lower() for mac in macs if mac)),
        "addresses": [each["ip_address"] for each in (*known.get("fixed_ips", ()), *pairs)],
        "chains": chains,
        "chain_prefix": prefix,
    }


def in_words(rule: Rule) -> str:
    """Return, for example, "ingress IPv4 tcp 22 from 10.0.0.0/8"."""
    direction, protocol = rule["direction"], str(rule.get("protocol") or "")
    low, high = rule.get("port_range_min"), rule.get("port_range_max")
    what = f"protocol {protocol}" if protocol.isdigit() else protocol or "any protocol"
    if low is not None and protocol in _ICMP:
        what += f" type {low}" if high is None else f" type {low} code {high}"
    elif low is not None:
        what += f" {low}" if high in (low, None) else f" {low}-{high}"
    if remote := remote_of(rule):
        peer = f"the {'group' if rule.get('remote_group_id') else 'address group'} {remote}"
    else:
        peer = rule.get(_PREFIX_FIELDS[direction]) or "anywhere"
    towards = "from" if direction == "ingress" else "to"
    return f"{direction} {rule['ethertype']} {what} {towards} {peer}"


def _rules(firewall: Firewall, record: Record) -> Iterator[dict[str, Any]]:
    groups = list(record.get("security_groups") or ())
    found = [(group, rule) for group in groups for rule in list(firewall.sg_rules.get(group, ()))]
    for group, rule in [*found, *((None, own) for own in record.get("security_group_rules", ()))]:
        yield {
            "group": group,
            "direction": rule["direction"],
            "ethertype": rule["ethertype"],
            "text": in_words(rule),
            "iptables": _as_iptables(firewall, record, rule),
        }


def _as_iptables(firewall: Firewall, record: Record, rule: Rule) -> list[str]:
    """Have Neutron spell the rule. Without ipsets it makes one for each member of a group."""
    ipv4, ipv6 = firewall._split_sgr_by_ethertype([dict(rule)])  # it changes what it is given
    rules = [*ipv4, *ipv6]
    if (remote := remote_of(rule)) and not firewall.enable_ipset:
        members = list(firewall.sg_members.get(remote, {}).get(rule["ethertype"], ()))
        view = copy.copy(firewall)  # a look into its own members would add to them
        view.sg_members = {remote: {rule["ethertype"]: members}}
        expand = view._expand_sg_rule_with_remote_ips
        rules = [one for each in rules for one in expand(each, record, rule["direction"])]
    spelt = map(firewall._convert_sg_rule_to_iptables_args, rules)
    return [" ".join(words) for words in spelt if words]

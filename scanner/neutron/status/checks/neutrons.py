"""Checks for the ways in which Neutron's own firewall leaves a port open, or breaks it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

from scanner.core.ports import bridge_of
from scanner.core.text import listing
from scanner.neutron.common.interfaces import Firewall, Rule
from scanner.neutron.firewall.answers import remote_of
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Fails, Finding

_ZONE_RULE = re.compile(r"(?:-i|-m physdev --physdev-in) (\S+) .*-j CT --(zone|notrack)")
_ADVICE = "set firewall_driver = iptables in [securitygroup], and restart the agent"


def firewall_driver(facts: Facts) -> Iterator[Finding]:
    from oslo_config import cfg

    options = cfg.CONF.SECURITYGROUP if facts.manager else None
    if not (options and options.enable_security_group):
        return
    if not options.firewall_driver:
        what = f"no firewall_driver is set; {_ADVICE}, or set noop if you mean that"
    elif _is_hybrid(facts.firewall):
        what = f"the rules of the hybrid firewall_driver name no real tap; {_ADVICE}"
    else:
        return
    exposed = [
        tap
        for tap, port in facts.ports.items()
        if port.details.get("port_security_enabled", True)
        and not port.details["device_owner"].startswith("network:")
    ]
    if exposed:
        yield Finding("firewall_driver", f"no security group is in force, as {what}", exposed)
    else:  # a network node never has such a port
        yield Finding("firewall_driver", f"a VM here would be open, as {what}", (), Fails.NOTHING)


def address_groups(facts: Facts) -> Iterator[Finding]:
    if not (firewall := facts.firewall):
        return
    named = {
        group: {rule["remote_address_group_id"] for rule in rules if _names_addresses(rule)}
        for group, rules in firewall.sg_rules.items()
    }
    ignored: dict[str, list[str]] = collections.defaultdict(list)
    for tap, record in firewall.filtered_ports.items():
        for group in filter(named.get, record.get("security_groups") or ()):
            followed = set().union(*firewall._get_remote_sg_ids(record).values())
            ignored[group] += [tap] * bool(tap in facts.ports and named[group] - followed)
    for group, taps in ignored.items():
        what = (
            f"this Neutron ignores the address group in a rule of the security group {group}, "
            "so that rule admits anyone; give it a remote IP prefix instead"
        )
        yield from [Finding(f"security group {group}", what, taps)] if taps else []


def zones(facts: Facts) -> Iterator[Finding]:
    """A reply is admitted only if it is tracked in the same zone as the request."""
    firewall = facts.firewall
    if not firewall or _is_hybrid(firewall):
        return
    first: dict[str, str] = {}  # by link; the first rule that matches a packet decides
    for rule in firewall.iptables.ipv4["raw"].rules:
        if match := _ZONE_RULE.match(rule.rule):
            first.setdefault(match[1], match[2])
    for segment in facts.segments:
        tracked = [tap for tap in segment.taps if first.get(tap) == "zone"]
        bridge, subject = segment.bridge or "", f"the zone of network {segment.id}"
        if bridge == bridge_of(segment.id) and first.get(bridge) == "notrack":
            stateless = [
                tap
                for tap, record in firewall.filtered_ports.items()
                if record["network_id"] == segment.id and first.get(tap) == "notrack"
            ]
            what = (
                f"Neutron's rule for the stateless [{listing(stateless, 3)}] stops connection "
                f"tracking on all of {bridge}, so replies to its stateful ports are dropped; "
                "keep the two kinds on different networks or hosts"
            )
        elif bridge != bridge_of(segment.id) and tracked and _has_an_uplink(facts, bridge):
            what = (
                f"Neutron's zone rule names {bridge_of(segment.id)} and not the mapped {bridge}, "
                "so replies from the uplink are dropped; use physical_interface_mappings, "
                "or stateless security groups"
            )
        else:
            continue
        if broken := [tap for tap in tracked if not _admits_all(firewall, tap)]:
            yield Finding(subject, what, broken)


def _is_hybrid(firewall: Firewall | None) -> bool:
    return bool(getattr(firewall, "OVS_HYBRID_PLUG_REQUIRED", False))


def _names_addresses(rule: Rule) -> bool:
    return bool(rule.get("remote_address_group_id"))


def _has_an_uplink(facts: Facts, name: str) -> bool:
    bridge, taps = facts.links.get(name), facts.ports
    ports = (x.link for x in facts.links.values() if x.link.name not in taps)
    return bool(bridge and any(port.master == bridge.link.ifindex for port in ports))


def _admits_all(firewall: Firewall, tap: str) -> bool:
    """Tell whether replies reach it without being tracked."""
    record = firewall.filtered_ports.get(tap, {})
    groups = record.get("security_groups") or ()
    open_to = {
        rule["ethertype"]
        for group in groups
        for rule in firewall.sg_rules.get(group, ())
        if rule["direction"] == "ingress"
        and str(rule.get("protocol") or 0) in ("0", "ip")
        and str(rule.get("source_ip_prefix") or "/0").endswith("/0")
        and not remote_of(rule)
    }
    return open_to >= {"IPv6" if ":" in ip else "IPv4" for ip in record.get("fixed_ips", ())}

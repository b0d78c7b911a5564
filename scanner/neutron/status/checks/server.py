"""Checks a port against what the server has, once someone has asked about that port."""

from __future__ import annotations

from collections.abc import Iterator

from scanner.core.text import listing
from scanner.neutron.status import grants
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Finding

_CAUSES = {
    "BUILD": "it is probably waiting for the network's DHCP agent; see whether that is alive",
    "DOWN": "it may be waiting for the network's DHCP agent, or else update the port",
}


def server_port(facts: Facts) -> Iterator[Finding]:
    for tap, theirs in facts.server_ports.items():
        port = facts.ports.get(tap)
        # A router's port that several hosts share has the status of the host that it is bound to.
        if not (port and port.reported and facts.is_at_rest(tap) and theirs.is_bound_here):
            continue
        record = facts.firewall.filtered_ports.get(tap, {}) if facts.firewall else {}
        if theirs.grants and (changed := grants.of(port.details, record).differs(theirs.grants)):
            what = f"the server has other {listing(changed)} for it than this agent was told"
            yield Finding(f"the port of {tap}", f"{what}; update the port, to send them", [tap])
        elif theirs.status != "ACTIVE":
            what = f"it was reported up, but the server has it as {theirs.status}"
            advice = _CAUSES.get(theirs.status, "see the server's log")
            yield Finding(f"the port of {tap}", f"{what}; {advice}", [tap])

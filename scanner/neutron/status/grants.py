"""What a port is allowed, in one form for each way in which the server says it. No I/O."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Iterable
from typing import Any, NamedTuple

from scanner.neutron.common.interfaces import Details, Record


class Grants(NamedTuple):
    is_enabled: bool
    has_port_security: bool
    addresses: frozenset[tuple[str, str]]  # each with its MAC; the address pairs too
    groups: frozenset[str] | None  # None where the agent does not filter

    def differs(self, other: Grants) -> list[str]:
        """Return what differs, in words."""
        are_known = self.groups is not None and other.groups is not None
        changes = {
            "settings": self[:2] != other[:2],
            "addresses": self.addresses != other.addresses,
            "security groups": are_known and self.groups != other.groups,
        }
        return [name for name, has_changed in changes.items() if has_changed]

    def is_within(self, new: Grants) -> bool:
        """Tell whether `new` takes nothing away."""
        keeps_groups = (self.groups or frozenset()) <= (new.groups or frozenset())
        is_as_open = new.is_enabled and new.has_port_security <= self.has_port_security
        return is_as_open and keeps_groups and self.addresses <= new.addresses


def of(port: Details, record: Record) -> Grants:
    """`port` is its details, or the port of an update. `record` has its groups, if anything has."""
    mac, pairs = port["mac_address"], port.get("allowed_address_pairs") or ()
    addresses = [(mac, fixed["ip_address"]) for fixed in port["fixed_ips"]]
    addresses += [(pair["mac_address"], pair["ip_address"]) for pair in pairs]
    groups = frozenset(record["security_groups"] or ()) if "security_groups" in record else None
    is_secured = port.get("port_security_enabled", True)
    return Grants(port["admin_state_up"], is_secured, _plain(mac, addresses), groups)


def of_object(port: Any) -> Grants:
    """`port` is what `bulk_pull` returns."""
    mac = port.mac_address
    addresses = [(mac, fixed.ip_address) for fixed in port.fixed_ips or ()]
    addresses += [(pair.mac_address, pair.ip_address) for pair in port.allowed_address_pairs or ()]
    is_secured = port.security.port_security_enabled if port.security else True
    groups = frozenset(port.security_group_ids or ())
    return Grants(port.admin_state_up, is_secured, _plain(mac, addresses), groups)


def _plain(mac: object, addresses: Iterable[tuple[object, object]]) -> frozenset[tuple[str, str]]:
    """The API keeps an address pair as it was typed."""
    return frozenset((_mac(m), _network(str(address))) for m, address in [(mac, ""), *addresses])


def _mac(mac: object) -> str:
    return str(mac).lower().replace("-", ":")


def _network(text: str) -> str:
    address, _, mask = text.partition("/")
    with contextlib.suppress(ValueError):
        if ":" in mask:  # Neutron reads an IPv6 netmask, and `ipaddress` does not
            text = f"{address}/{bin(int(ipaddress.ip_address(mask))).count('1')}"
        return str(ipaddress.ip_network(text, strict=False))
    return text

"""What the server has said about security groups during one update of the firewall. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from scanner.neutron.common.interfaces import Addresses, Members, Record, Rule

_K = TypeVar("_K")
_V = TypeVar("_V")


class Answers:
    """A slow call can be answered after a later one, and then hold rules that are revoked.

    So each update also takes in the answers to the other updates' calls. For each of its own groups
    it uses the call that was made last. To ask again instead might never end on a slow server.
    """

    def __init__(self) -> None:
        self.ports: dict[str, Record] = {}  # by device
        self._own_groups: set[str] = set()
        self._own_remote_groups: set[str] = set()
        # Each with the number of its call. Members are by remote group and IP version.
        self._rules: dict[str, tuple[int, list[Rule]]] = {}
        self._members: dict[tuple[str, str], tuple[int, Addresses]] = {}

    def take(self, number: int, info: Mapping[str, Any], is_own: bool) -> None:
        """Take the answer of `security_group_info_for_devices`. Calls are numbered as made."""
        if is_own:
            self.ports.update({port["device"]: port for port in info["devices"].values()})
            self._own_groups.update(info["security_groups"])
            self._own_remote_groups.update(info["sg_member_ips"])
        for group, rules in info["security_groups"].items():
            _keep_later(self._rules, group, number, rules)
        for group, families in info["sg_member_ips"].items():
            for family, addresses in families.items():
                _keep_later(self._members, (group, family), number, addresses)

    @property
    def rules(self) -> dict[str, list[Rule]]:
        """By group."""
        return {group: r for group, (_, r) in self._rules.items() if group in self._own_groups}

    @property
    def members(self) -> dict[str, Members]:
        """By remote group and IP version."""
        named = {remote_of(rule) for rules in self.rules.values() for rule in rules}
        members: dict[str, dict[str, Addresses]] = {group: {} for group in self._own_remote_groups}
        for (group, family), (_, addresses) in self._members.items():
            if group in members or group in named:
                members.setdefault(group, {})[family] = addresses
        return {**members}


def remote_of(rule: Rule) -> str | None:
    """Return the security group or the address group whose members a rule admits."""
    return rule.get("remote_group_id") or rule.get("remote_address_group_id")


def _keep_later(known: dict[_K, tuple[int, _V]], key: _K, number: int, value: _V) -> None:
    if key not in known or known[key][0] < number:
        known[key] = number, value

"""Makes Neutron cut a revoked rule's connections later, if the update that revokes it fails.

Neutron changes its memory, applies it, and then cuts for what the memory has lost. After a failure,
a retry would find nothing lost. The memory is not rolled back: one of the tables may have taken the
update, and the next update or repair would write the revoked rule back into it.
[unknown is unsafe]
"""

from __future__ import annotations

from collections.abc import Iterable

from scanner.neutron.common.interfaces import Firewall, Members, Record, Rule


class FailedUpdates:
    """Comes between the firewall and the end of each of its updates."""

    def __init__(self, firewall: Firewall) -> None:
        self.has_last_failed = False  # so the kernel may have other rules than Neutron's memory
        self._firewall = firewall
        # All that may have been in force since the last update that worked.
        self._rules: dict[str, list[Rule]] = {}
        self._members: dict[str, Members] = {}
        self._ports: dict[str, Record] = {}
        self._apply = firewall.filter_defer_apply_off
        firewall.filter_defer_apply_off = self._end_update

    def _end_update(self) -> None:
        try:
            self._apply()
        except Exception:
            self.has_last_failed = True
            self._remember_the_old_state()
            raise
        if self.has_last_failed:
            self.has_last_failed = False
            self._cut_for_the_old_state()

    def _remember_the_old_state(self) -> None:
        firewall = self._firewall
        for group, rules in firewall.pre_sg_rules.items():
            known = self._rules.setdefault(group, [])
            known += [rule for rule in rules if rule not in known]
        for group, families in firewall.pre_sg_members.items():
            members = self._members.get(group, {})
            self._members[group] = {
                version: {
                    (address, mac)
                    for each in (families, members)
                    for address, mac in each.get(version, ())
                }
                for version in {*families, *members}
            }
        for device, port in firewall._pre_defer_filtered_ports.items():
            groups = {*_groups_of(port), *_groups_of(self._ports.get(device, {}))}
            self._ports[device] = {**port, "security_groups": groups}

    def _cut_for_the_old_state(self) -> None:
        firewall = self._firewall
        firewall.pre_sg_rules, self._rules = self._rules, {}
        firewall.pre_sg_members, self._members = self._members, {}
        firewall._pre_defer_filtered_ports, self._ports = self._ports, {}
        firewall.security_group_updated("sg_rule", firewall.pre_sg_rules)
        firewall.security_group_updated("sg_member", [], list(firewall._pre_defer_filtered_ports))
        if not firewall.enable_ipset:  # an ipset's lost members are cut for as it changes
            firewall.security_group_updated("sg_member", firewall.pre_sg_members)
        firewall._remove_conntrack_entries_from_sg_updates()


def _groups_of(port: Record) -> Iterable[str]:
    return port.get("security_groups") or ()

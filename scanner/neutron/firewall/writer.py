"""Hands the server's answers about security groups to Neutron's iptables firewall.

This is the second half of Neutron's `setup_port_filters`. The firewall still decides every rule.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from scanner.neutron.common.interfaces import GroupAgent, Members
from scanner.neutron.firewall.answers import Answers, remote_of
from scanner.neutron.firewall.refusals import Refusals


class FirewallWriter:
    def __init__(self, sg_agent: GroupAgent, review: Callable[[list[str]], None]) -> None:
        self._sg_agent = sg_agent
        self._firewall = sg_agent.firewall
        self._review = review
        self._refusals = Refusals()

    def refusal(self, device: str) -> str | None:
        """Say why a device lacks one of its rules, if it does."""
        port = self._firewall.filtered_ports.get(device, {})
        return self._refusals.cause(port.get("security_groups") or ())

    def try_refused_rules(self, answers: Answers) -> None:
        self._refusals.try_again(self._firewall, answers.rules)

    def leaves_iptables_alone(self, answers: Answers) -> bool:
        firewall, known = self._firewall, self._firewall.sg_members
        return self._refusals.leave_out(answers.rules).items() <= firewall.sg_rules.items() and (
            firewall.enable_ipset
            or all(
                _addresses(m) == _addresses(known.get(g, {})) for g, m in answers.members.items()
            )
        )

    def apply(self, answers: Answers, devices: set[str], are_back: set[str]) -> None:
        """Set the groups, and the filters of `devices`, in one update of iptables."""

        def update() -> None:
            with self._firewall.defer_apply():
                self.set_groups(answers)
                if devices:
                    self._set_ports(answers, devices, are_back)

        try:
            update()
        except Exception:
            # An earlier update that failed for another cause may have left a refused rule too.
            rules = {**self._firewall.sg_rules, **answers.rules}
            if not self._refusals.find(self._firewall, rules):
                raise
            # Before the update, so that Neutron does not take them for revoked, and cut for them.
            self._firewall.sg_rules.update(self._refusals.leave_out(rules))
            update()

    def set_groups(self, answers: Answers) -> None:
        # The firewall cuts connections only for the changes that it has been told to look for,
        # and this answer may be ahead of the server's message about one.
        firewall, members = self._firewall, answers.members
        self._note_lost_ranges(members)
        firewall.security_group_updated("sg_rule", set(answers.rules))
        firewall.security_group_updated("sg_member", set(members))
        if not firewall.enable_ipset:  # it would forget the IP versions that only other ports use
            members = {g: {**firewall.sg_members.get(g, {}), **members[g]} for g in members}
        rules, before = self._refusals.leave_out(answers.rules), dict(firewall.sg_members)
        try:
            self._sg_agent._update_security_group_info(rules, members)
        except Exception:  # an ipset has not changed, so the retry must see what it loses
            firewall.sg_members.update(before)
            raise
        # An address of two members is listed twice, and would stay listed once when it goes.
        for addresses in firewall.ipset.ipset_sets.values():
            addresses[:] = dict.fromkeys(addresses)

    def _note_lost_ranges(self, members: Mapping[str, Members]) -> None:
        """Neutron cuts no connection for an address group, and only one address of a range."""
        for group, families in members.items():
            known = self._firewall.sg_members.get(group, {})
            lost = _addresses({f: known.get(f, ()) for f in families}) - _addresses(families)
            if any("/" in address for address in lost):  # as all of an address group's have
                self._review(self._devices_that_admit(group))

    def _devices_that_admit(self, remote: str) -> list[str]:
        """It goes by the rules, as a port's record may not name a new remote group yet."""
        rules, ports = self._firewall.sg_rules, self._firewall.filtered_ports
        groups = {group for group in rules if remote in map(remote_of, rules[group])}
        return [d for d in ports if not groups.isdisjoint(ports[d].get("security_groups") or ())]

    def _set_ports(self, answers: Answers, devices: set[str], are_back: set[str]) -> None:
        firewall, known = self._firewall, self._firewall.ports
        if updated := devices.intersection(known):
            firewall.security_group_updated("sg_member", [], updated)
        ports = {device: port for device, port in answers.ports.items() if device in devices}
        firewall.remove_trusted_ports(list(ports))
        for device, port in ports.items():
            (firewall.update_port_filter if device in known else firewall.prepare_port_filter)(port)
        # The server leaves out trusted ports and deleted ones. A running device keeps its rules
        # all the same, but a new link gets none that a fresh agent would not make.
        for device in are_back.intersection(known).difference(answers.ports):
            firewall.remove_port_filter(known[device])
        firewall.process_trusted_ports(sorted(devices.difference(firewall.ports)))


def _addresses(members: Members) -> set[str]:
    return {address for family in members.values() for address, _ in family}

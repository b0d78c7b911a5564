"""Security groups: asks the server for them, and hands them to Neutron's firewall.

Neutron's security group agent does both in one call, so a lost answer would hold up every port.
With its own agent and its iptables firewall we therefore make the two halves ourselves. The
firewall still decides every rule, and every connection to cut.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import listing
from scanner.neutron.linuxbridge import conntrack
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.pipeline import theirs
from scanner.neutron.pipeline.jobs import OVERDUE, Call, Job

LOG = logging.getLogger(__name__)

# An apply costs much the same for one change as for many, so changes gather between two rounds.
_LEAST_REST, _LONGEST_REST = 0.4, 2.0
_MEMBERS_EVERY = 1.25  # seconds; members come and go in storms, and only rules need not wait
ADDRESS_GROUPS = "security_group_remote_address_groups"
# All that a port's record takes from its groups.
_GROUP_FIELDS = "security_groups", "security_group_source_groups", ADDRESS_GROUPS

Record = Mapping[str, Any]  # the server's word on one port


class OutdatedError(Exception):
    """An answer came after that of a later call, and may hold rules that are revoked."""


@dataclasses.dataclass(eq=False)
class _Round:
    asked_at: float
    rest: float  # after it
    is_overtaken: bool = False
    changed_meanwhile: set[str] = dataclasses.field(default_factory=set)  # groups
    ports: dict[Any, Record] = dataclasses.field(default_factory=dict)
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)  # by group
    members: dict[str, Any] = dataclasses.field(default_factory=dict)  # by remote group


class Filters:
    """Groups are shared between ports, so one round runs at a time, unless it is overdue."""

    def __init__(self, loop: Any, clock: Clock) -> None:
        # A new firewall's first apply drops the rules of every port that it has not been told of.
        # So each round takes in these devices, and until one has worked nothing else may run.
        self.unclaimed: set[Any] = set()
        # Devices that may have connections which no rule allows, and which Neutron will not cut.
        self.unchecked_flows: set[Any] = set()
        self._loop = loop
        self._clock = clock
        self._rounds: list[_Round] = []
        self._rest_until = self._refresh_at = 0.0

    @property
    def firewall(self) -> Any:
        """Neutron's iptables firewall, or None if the agent has another or uses none."""
        sg_agent = self._loop.sg_agent
        is_iptables = hasattr(getattr(sg_agent, "firewall", None), "ipconntrack")
        is_used = is_iptables and not sg_agent.noopfirewall_or_firewall_disabled
        return sg_agent.firewall if is_used else None

    def begin(self, devices: Collection[Any]) -> None:
        """Take on a new firewall, on a host that has `devices`."""
        if self.firewall and isinstance(self._loop.mgr, LinuxBridgeMixin):
            conntrack.sift_clean_ups(self.firewall.ipconntrack, self.unchecked_flows.update)
        if self.firewall and devices:
            rules = self.firewall.iptables.get_rules_for_table("filter")
            self.unclaimed = set(" ".join(rules).split()).intersection(devices)

    def may_start(self, is_urgent: bool) -> bool:
        now = self._clock()
        is_busy = any(now < other.asked_at + OVERDUE for other in self._rounds)
        return not is_busy and (is_urgent or now >= self._rest_until)

    def is_refresh_due(self) -> bool:
        return self._loop.sg_agent.firewall_refresh_needed() and self._clock() >= self._refresh_at

    def due_times(self) -> list[float]:
        return [self._rest_until, self._refresh_at]

    def hear(self, rpc: str, arguments: Mapping[str, Any]) -> None:
        """Take an RPC from the server. Any thread."""
        if rpc == "security_groups_rule_updated":
            self._refresh_at = 0.0
        for running in self._rounds.copy():
            running.changed_meanwhile.update(arguments.get("security_groups") or ())

    def set_up(self, devices: set[Any], new: set[Any], are_back: set[Any]) -> Job:
        """Set the filters of `devices`, of which some may be `new` or be back on a new link."""
        devices, new = devices | self.unclaimed, new | self.unclaimed
        known = set(getattr(getattr(self._loop.sg_agent, "firewall", None), "ports", ()))
        if not self.is_in_halves():
            # Only for a device that is not passed as new does the firewall cut connections.
            self._call_neutron(new - known, devices - (new - known))
        else:
            if devices - known:
                LOG.info("Preparing filters for devices %s", devices - known)
            if devices & known:
                LOG.info("Refresh firewall rules")
            with self._round() as answer:
                yield from self._ask(answer, list(devices))
                self._apply(answer, partial(self._set_ports, answer, devices, are_back))
        self.unclaimed = set()

    def refresh_groups(self, devices: set[Any]) -> Generator[Call, Any, set[Any]]:
        """Apply a change to the groups of `devices`. Return those that still need `set_up`.

        Ports with the same groups get the same answer, so it asks about one of each sort.
        """
        self._refresh_at = self._clock() + _MEMBERS_EVERY
        if not self.is_in_halves():
            self._loop.sg_agent.devices_to_refilter |= devices
            self._call_neutron(set(), set())
            return set()
        LOG.info("Refresh firewall rules")
        ports = self.firewall.ports
        sorts = {device: _groups(ports[device]) for device in devices if device in ports}
        with self._round() as answer:
            yield from self._ask(answer, list({sort: d for d, sort in sorts.items()}.values()))
            # Without repairs, only an apply takes Neutron's jumps back above another program's.
            if self._loop._scanner_repairs and self._leaves_iptables_alone(answer):
                self._set_groups(answer)
            else:
                self._apply(answer, lambda: None)
        up_to_date = set(map(_groups, answer.ports.values()))
        return {device for device, sort in sorts.items() if sort not in up_to_date}

    def cut_connections(self, gone: Collection[Any]) -> None:
        """Do this much of a removal at once, since a new port may take a gone one's address."""
        self.unclaimed.difference_update(gone)
        for device in gone if self.firewall else ():
            self.firewall._remove_conntrack_entries_from_port_deleted({"device": device})

    def remove(self, devices: set[Any]) -> None:
        sg_agent, ports = self._loop.sg_agent, self.firewall.filtered_ports if self.firewall else {}
        for device in devices.intersection(ports):
            # The connections of its addresses may be another port's by now.
            ports[device] = {**ports[device], "fixed_ips": []}
        # Neutron would take an unknown device for a trusted one if it refiltered it.
        sg_agent.devices_to_refilter -= devices
        sg_agent.remove_devices_filter(devices)

    def is_in_halves(self) -> bool:
        return bool(self.firewall) and theirs.is_known_sg_agent(self._loop.sg_agent)

    def _leaves_iptables_alone(self, answer: _Round) -> bool:
        firewall, known = self.firewall, self.firewall.sg_members
        return answer.rules.items() <= firewall.sg_rules.items() and (
            firewall.enable_ipset
            or all(_addresses(m) == _addresses(known.get(g, {})) for g, m in answer.members.items())
        )

    def _call_neutron(self, new: set[Any], updated: set[Any]) -> None:
        with self._round(), theirs.keeping_refilters(self._loop.sg_agent):
            self._loop.sg_agent.setup_port_filters(new, updated)

    @contextlib.contextmanager
    def _round(self) -> Iterator[_Round]:
        answer = _Round(self._clock(), _LEAST_REST)
        cuts_in = self._clock() < self._rest_until
        self._rounds.append(answer)
        try:
            yield answer
            # Neutron notes a group's change only for the ports that the firewall has by then.
            if answer.changed_meanwhile & {*answer.rules, *answer.members}:
                self._loop.sg_agent.devices_to_refilter |= set(answer.ports)
            if not cuts_in:  # or a stream of new taps would hold back a revoked rule for ever
                self._rest_until = self._clock() + answer.rest
        finally:
            self._rounds.remove(answer)

    def _ask(self, answer: _Round, devices: list[Any]) -> Job:
        from oslo_config import cfg

        loop, most = self._loop, getattr(cfg.CONF, "rpc_resources_processing_step", 20)
        for start in range(0, len(devices), most):
            part, answer.asked_at = devices[start : start + most], self._clock()
            call = partial(loop.sg_plugin_rpc.security_group_info_for_devices, loop.context, part)
            info = yield Call(f"asking for the security groups of [{listing(part)}]", call)
            if answer.is_overtaken:
                raise OutdatedError
            answer.ports.update({port["device"]: port for port in info["devices"].values()})
            answer.rules.update(info["security_groups"])
            answer.members.update(info["sg_member_ips"])
        for earlier in self._rounds[: self._rounds.index(answer)]:
            earlier.is_overtaken = True

    def _apply(self, answer: _Round, set_ports: Callable[[], None]) -> None:
        began = self._clock()
        with self.firewall.defer_apply():
            self._set_groups(answer)
            set_ports()
        answer.rest = min(max(2 * (self._clock() - began), _LEAST_REST), _LONGEST_REST)

    def _set_groups(self, answer: _Round) -> None:
        # The firewall cuts connections only for the changes that it has been told to look for,
        # and this answer may be ahead of the server's message about one.
        firewall, members = self.firewall, answer.members
        self._note_lost_ranges(members)
        firewall.security_group_updated("sg_rule", set(answer.rules))
        firewall.security_group_updated("sg_member", set(members))
        if not firewall.enable_ipset:  # it would forget the IP versions that only other ports use
            members = {g: {**firewall.sg_members.get(g, {}), **members[g]} for g in members}
        self._loop.sg_agent._update_security_group_info(answer.rules, members)
        # An address of two members is listed twice, and would stay listed once when it goes.
        for addresses in firewall.ipset.ipset_sets.values():
            addresses[:] = dict.fromkeys(addresses)

    def _note_lost_ranges(self, members: Mapping[str, Any]) -> None:
        """Neutron cuts no connection for an address group, and only one address of a range."""
        for group, families in members.items():
            known = self.firewall.sg_members.get(group, {})
            lost = _addresses({f: known.get(f, ()) for f in families}) - _addresses(families)
            if any("/" in address for address in lost):  # as all of an address group's have
                ports = self.firewall.filtered_ports.items()
                self.unchecked_flows.update(
                    d for d, p in ports if any(group in g for g in _groups(p))
                )

    def _set_ports(self, answer: _Round, devices: set[Any], are_back: set[Any]) -> None:
        firewall, known = self.firewall, self.firewall.ports
        if updated := devices.intersection(known):
            firewall.security_group_updated("sg_member", [], updated)
        firewall.remove_trusted_ports(list(answer.ports))
        for device, port in answer.ports.items():
            (firewall.update_port_filter if device in known else firewall.prepare_port_filter)(port)
        # The server leaves out trusted ports and deleted ones. A running device keeps its rules
        # all the same, but a new link gets none that a fresh agent would not make.
        for device in are_back.intersection(known).difference(answer.ports):
            firewall.remove_port_filter(known[device])
        firewall.process_trusted_ports(sorted(devices.difference(firewall.ports)))


def _groups(port: Record) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(port.get(field) or ()) for field in _GROUP_FIELDS)


def _addresses(members: Mapping[str, Any]) -> set[str]:
    return {address for family in members.values() for address, _ in family}

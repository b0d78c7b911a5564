"""Security groups: asks the server for them, and hands them to Neutron's firewall.

Neutron's security group agent does both in one call, so a lost answer would hold up every port.
With its own agent and its iptables firewall we therefore make the two halves ourselves. The
firewall still decides every rule, and every connection to cut.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import listing
from scanner.neutron.linuxbridge import conntrack
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.pipeline import theirs
from scanner.neutron.pipeline.answers import Answers, Record
from scanner.neutron.pipeline.jobs import OVERDUE, Call, Job, Jobs
from scanner.neutron.pipeline.refusals import Refusals
from scanner.neutron.pipeline.rollback import roll_back_failed_updates

LOG = logging.getLogger(__name__)

# All in seconds. After an update the firewall rests for as long as that took, so that ports are
# wired meanwhile, and changes gather: an update costs much the same for one as for many.
_LONGEST_REST = 2.0
# The least time between two refreshes. Members come and go in storms.
_RULES_EVERY, _MEMBERS_EVERY = 0.4, 1.25
ADDRESS_GROUPS = "security_group_remote_address_groups"
# All that a port's record takes from its groups.
_GROUP_FIELDS = "security_groups", "security_group_source_groups", ADDRESS_GROUPS


@dataclasses.dataclass(eq=False)
class _Update:
    """One update of the firewall, from its first call to the server until it is applied."""

    blocks_until: float  # then the next may start beside it
    changed_meanwhile: set[str] = dataclasses.field(default_factory=set)  # groups
    answers: Answers = dataclasses.field(default_factory=Answers)


class Filters:
    """Groups are shared between ports, so one update runs at a time, unless it is overdue."""

    def __init__(self, loop: Any, jobs: Jobs, clock: Clock) -> None:
        # A new firewall's first apply drops the rules of every port that it has not been told of.
        # So each update takes in these devices, and until one has worked nothing else may run.
        self.unclaimed: set[Any] = set()
        # Devices that may have connections which no rule allows, and which Neutron will not cut.
        self.unchecked_flows: set[Any] = set()
        self._loop = loop
        self._jobs = jobs
        self._clock = clock
        self._is_in_halves = False
        self._refusals = Refusals()
        self._held: set[Any] = set()  # the devices that lack a refused rule, as of their `set_up`
        self._updates: list[_Update] = []
        self._call_numbers = itertools.count()
        self._rest_until = 0.0
        self._refreshed_at = -math.inf
        self._has_a_rule_changed = False

    @property
    def firewall(self) -> Any:
        """Neutron's iptables firewall, or None if the agent has another or uses none."""
        sg_agent = self._loop.sg_agent
        is_iptables = hasattr(getattr(sg_agent, "firewall", None), "ipconntrack")
        is_used = is_iptables and not sg_agent.noopfirewall_or_firewall_disabled
        return sg_agent.firewall if is_used else None

    def begin(self, devices: Collection[Any]) -> None:
        """Take on a new firewall, on a host that has `devices`."""
        self._is_in_halves = bool(self.firewall) and theirs.is_known_sg_agent(self._loop.sg_agent)
        if self.firewall:
            roll_back_failed_updates(self.firewall)
        if self.firewall and isinstance(self._loop.mgr, LinuxBridgeMixin):
            conntrack.sift_clean_ups(self.firewall.ipconntrack, self.unchecked_flows.update)
        if self.firewall and devices:
            rules = self.firewall.iptables.get_rules_for_table("filter")
            self.unclaimed = set(" ".join(rules).split()).intersection(devices)

    def is_free(self) -> bool:
        is_busy = any(self._clock() < at for at in self._busy_until())
        return not is_busy and self._jobs.has_room_for_firewall()

    def is_refresh_due(self) -> bool:
        return self._loop.sg_agent.firewall_refresh_needed() and self._clock() >= self._refresh_at()

    def due_times(self) -> list[float]:
        return [*self._busy_until(), self._refresh_at()]

    def hear(self, rpc: str, arguments: Mapping[str, Any]) -> None:
        """Take an RPC from the server. Any thread."""
        if rpc == "security_groups_rule_updated":
            self._has_a_rule_changed = True
        for running in self._updates.copy():
            running.changed_meanwhile.update(arguments.get("security_groups") or ())

    def set_up(
        self, devices: set[Any], new: set[Any], are_back: set[Any]
    ) -> Generator[Call, Any, dict[Any, str]]:
        """Set the filters of `devices`, of which some may be `new` or be back on a new link.

        Return why some are left without a rule.
        """
        asked, new = devices | self.unclaimed, new | self.unclaimed
        known = set(getattr(getattr(self._loop.sg_agent, "firewall", None), "ports", ()))
        if not self._is_in_halves:
            # Only for a device that is not passed as new does the firewall cut connections.
            self._call_neutron(new - known, asked - (new - known))
        else:
            if asked - known:
                LOG.info("Preparing filters for devices %s", asked - known)
            if asked & known:
                LOG.info("Refresh firewall rules")
            with self._update() as answers:
                yield from self._ask(answers, list(asked))
                self._refusals.try_again(self.firewall, answers.rules)
                devices = devices | self.unclaimed  # a later update may have set those by now
                self._apply(answers, partial(self._set_ports, answers, devices, are_back))
        self.unclaimed = set()
        causes = {device: cause for device in devices if (cause := self._refusal(device))}
        self._held = (self._held - devices) | causes.keys()
        return causes

    def refresh_groups(self, devices: set[Any]) -> Generator[Call, Any, set[Any]]:
        """Apply a change to the groups of `devices`. Return those that still need `set_up`.

        Ports with the same groups get the same answer, so it asks about one of each sort.
        """
        if not devices:  # Neutron's own `setup_port_filters` has taken them meanwhile
            return set()
        self._refreshed_at, self._has_a_rule_changed = self._clock(), False
        if not self._is_in_halves:
            self._loop.sg_agent.devices_to_refilter |= devices
            self._call_neutron(set(), set())
            return set()
        LOG.info("Refresh firewall rules")
        ports = self.firewall.ports
        sorts = {device: _groups(ports[device]) for device in devices if device in ports}
        with self._update() as answers:
            yield from self._ask(answers, list({sort: d for d, sort in sorts.items()}.values()))
            self._refusals.try_again(self.firewall, answers.rules)
            # Without repairs, only an apply takes Neutron's jumps back above another program's.
            if self._loop._scanner_repairs and self._leaves_iptables_alone(answers):
                self._set_groups(answers)
            else:
                self._apply(answers, lambda: None)
        up_to_date = set(map(_groups, answers.ports.values()))
        outdated = {device for device, sort in sorts.items() if sort not in up_to_date}
        return outdated | {d for d in sorts if bool(self._refusal(d)) != (d in self._held)}

    def cut_connections(self, gone: Collection[Any]) -> None:
        """Do this much of a removal at once, since a new port may take a gone one's address."""
        self.unclaimed.difference_update(gone)
        for device in gone if self.firewall else ():
            self.firewall._remove_conntrack_entries_from_port_deleted({"device": device})

    def remove(self, devices: set[Any]) -> None:
        sg_agent, ports = self._loop.sg_agent, self.firewall.filtered_ports if self.firewall else {}
        records = {device: ports[device] for device in devices.intersection(ports)}
        # The connections of their addresses may be other ports' by now.
        ports.update({device: {**port, "fixed_ips": []} for device, port in records.items()})
        # Neutron would take an unknown device for a trusted one if it refiltered it.
        sg_agent.devices_to_refilter -= devices
        try:
            sg_agent.remove_devices_filter(devices)
        finally:  # those that a failure has left must not get rules for any address
            ports.update({device: port for device, port in records.items() if device in ports})
        self._held -= devices

    def _refusal(self, device: Any) -> str | None:
        port = self.firewall.filtered_ports.get(device, {}) if self.firewall else {}
        return self._refusals.cause(port.get("security_groups") or ())

    def _busy_until(self) -> list[float]:
        return [self._rest_until, *(update.blocks_until for update in self._updates)]

    def _refresh_at(self) -> float:
        return self._refreshed_at + (_RULES_EVERY if self._has_a_rule_changed else _MEMBERS_EVERY)

    def _leaves_iptables_alone(self, answers: Answers) -> bool:
        firewall, known = self.firewall, self.firewall.sg_members
        return self._refusals.leave_out(answers.rules).items() <= firewall.sg_rules.items() and (
            firewall.enable_ipset
            or all(
                _addresses(m) == _addresses(known.get(g, {})) for g, m in answers.members.items()
            )
        )

    def _call_neutron(self, new: set[Any], updated: set[Any]) -> None:
        with self._resting_afterwards(), theirs.keeping_refilters(self._loop.sg_agent):
            self._loop.sg_agent.setup_port_filters(new, updated)

    @contextlib.contextmanager
    def _resting_afterwards(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._rest_until = self._clock() + min(self._clock() - began, _LONGEST_REST)

    @contextlib.contextmanager
    def _update(self) -> Iterator[Answers]:
        update = _Update(self._clock() + OVERDUE)
        self._updates.append(update)
        try:
            # Calls that are made on the loop's thread hold up the ports as an apply does.
            with contextlib.nullcontext() if self._jobs.most else self._resting_afterwards():
                yield (answers := update.answers)
            # Neutron notes a group's change only for the ports that the firewall has by then.
            if update.changed_meanwhile & {*answers.rules, *answers.members}:
                self._loop.sg_agent.devices_to_refilter |= set(answers.ports)
        finally:
            self._updates.remove(update)

    def _ask(self, answers: Answers, devices: list[Any]) -> Job:
        from oslo_config import cfg

        loop, most = self._loop, getattr(cfg.CONF, "rpc_resources_processing_step", 20)
        (update,) = (each for each in self._updates if each.answers is answers)
        for start in range(0, len(devices), most):
            if self.unclaimed:  # another update would have to ask about all of those too
                update.blocks_until = self._clock() + OVERDUE
            part, number = devices[start : start + most], next(self._call_numbers)
            call = partial(loop.sg_plugin_rpc.security_group_info_for_devices, loop.context, part)
            info = yield Call(f"asking for the security groups of [{listing(part)}]", call)
            for each in self._updates:
                each.answers.take(number, info, is_own=each is update)

    def _apply(self, answers: Answers, set_ports: Callable[[], None]) -> None:
        def apply() -> None:
            with self.firewall.defer_apply():
                self._set_groups(answers)
                set_ports()

        with self._resting_afterwards():
            try:
                apply()
            except Exception:
                if not self._refusals.find(self.firewall, answers.rules):
                    raise
                apply()

    def _set_groups(self, answers: Answers) -> None:
        # The firewall cuts connections only for the changes that it has been told to look for,
        # and this answer may be ahead of the server's message about one.
        firewall, members = self.firewall, answers.members
        self._note_lost_ranges(members)
        firewall.security_group_updated("sg_rule", set(answers.rules))
        firewall.security_group_updated("sg_member", set(members))
        if not firewall.enable_ipset:  # it would forget the IP versions that only other ports use
            members = {g: {**firewall.sg_members.get(g, {}), **members[g]} for g in members}
        rules, before = self._refusals.leave_out(answers.rules), dict(firewall.sg_members)
        try:
            self._loop.sg_agent._update_security_group_info(rules, members)
        except Exception:  # an ipset has not changed, so the retry must see what it loses
            firewall.sg_members.update(before)
            raise
        # An address of two members is listed twice, and would stay listed once when it goes.
        for addresses in firewall.ipset.ipset_sets.values():
            addresses[:] = dict.fromkeys(addresses)

    def _note_lost_ranges(self, members: Mapping[str, Any]) -> None:
        """Neutron cuts no connection for an address group, and only one address of a range."""
        for group, families in members.items():
            known = self.firewall.sg_members.get(group, {})
            lost = _addresses({f: known.get(f, ()) for f in families}) - _addresses(families)
            if any("/" in address for address in lost):  # as all of an address group's have
                # A port's record may not name the group yet, so every port's flows are judged.
                self.unchecked_flows.update(self.firewall.filtered_ports)

    def _set_ports(self, answers: Answers, devices: set[Any], are_back: set[Any]) -> None:
        firewall, known = self.firewall, self.firewall.ports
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


def _groups(port: Record) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(port.get(field) or ()) for field in _GROUP_FIELDS)


def _addresses(members: Mapping[str, Any]) -> set[str]:
    return {address for family in members.values() for address, _ in family}

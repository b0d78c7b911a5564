"""Security groups: asks the server for them, and hands them to Neutron's firewall.

Neutron's security group agent does both in one call, so a lost answer would hold up every port.
With its own agent and its iptables firewall we therefore make the two halves ourselves: the
asking here, and the rest in `writer`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Collection, Generator, Iterable, Iterator
from functools import partial
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import listing
from scanner.neutron.common.interfaces import Arguments, Firewall, Loop, Record
from scanner.neutron.common.jobs import OVERDUE, Call, Jobs
from scanner.neutron.firewall import applies, conntrack, groupagent, teardown
from scanner.neutron.firewall.answers import Answers
from scanner.neutron.firewall.failures import FailedUpdates
from scanner.neutron.firewall.start import Start
from scanner.neutron.firewall.writer import FirewallWriter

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

    def __init__(self, loop: Loop, is_linuxbridge: bool, jobs: Jobs, clock: Clock) -> None:
        # The taps that may have connections which no rule allows, and which Neutron will not cut.
        # Each with whether it has had a hole.
        self.to_review: dict[str, bool] = {}
        # Devices whose groups we have to ask about, though the stock agent would not.
        self.to_reread: set[str] = set()
        # Whether a repair takes Neutron's jumps back above another program's ACCEPT.
        self.are_jumps_kept = False
        self._start = Start()
        self._loop = loop
        self._is_linuxbridge = is_linuxbridge
        self._jobs = jobs
        self._clock = clock
        self._writer: FirewallWriter | None = None  # without one, Neutron's agent does it all
        self._failures: FailedUpdates | None = None
        self._lacking_a_rule: set[str] = set()  # as iptables refused it at their `set_up`
        self._updates: list[_Update] = []
        self._call_numbers = itertools.count()
        self.last_update = 0.0, 0.0  # when it ended, and the seconds for which it held the loop
        self._refreshed_at = -math.inf
        self._has_a_rule_changed = False

    @property
    def firewall(self) -> Firewall | None:
        """Neutron's iptables firewall, or None if the agent has another or uses none."""
        sg_agent = self._loop.sg_agent
        is_iptables = hasattr(getattr(sg_agent, "firewall", None), "ipconntrack")
        is_used = is_iptables and not sg_agent.noopfirewall_or_firewall_disabled
        return sg_agent.firewall if is_used else None

    @property
    def is_starting(self) -> bool:
        """Tell whether the running ports still have the rules that an earlier agent left."""
        return bool(self._start.inherited)

    @property
    def is_in_force(self) -> bool:
        """Tell whether the kernel was given all that the firewall has in its memory."""
        has_failed = self._failures and self._failures.has_last_failed
        return not (self.is_starting or has_failed)

    def begin(self, devices: Collection[str]) -> None:
        """Take on a new firewall, on a host that has `devices`."""
        self._writer, sg_agent = None, self._loop.sg_agent
        if not (firewall := self.firewall):
            return
        if groupagent.is_known_sg_agent(sg_agent):
            self._writer = FirewallWriter(sg_agent, self.queue_review)
        self._failures = FailedUpdates(firewall)
        applies.watch(firewall.iptables, lambda: self.queue_review(firewall.filtered_ports, True))
        if self._is_linuxbridge:
            conntrack.sift_clean_ups(firewall.ipconntrack, self.queue_review)
            conntrack.note_failed_cuts(firewall.ipconntrack, self.queue_review)
            teardown.remove_chains_in_one_pass(firewall)
        self._start = Start(firewall, devices)

    def queue_review(self, taps: Iterable[str], was_open: bool = False) -> None:
        """Have `cuts` look at the connections of `taps`."""
        self.to_review.update({tap: was_open or self.to_review.get(tap, False) for tap in taps})

    def is_free(self) -> bool:
        """Tell whether an update may start."""
        is_busy = any(self._clock() < at for at in self._busy_until())
        return not is_busy and self._jobs.has_room_for_firewall()

    def is_refresh_due(self) -> bool:
        is_needed = self._loop.sg_agent.firewall_refresh_needed() or bool(self.to_reread)
        return is_needed and self._clock() >= self._refresh_at()

    def due_times(self) -> list[float]:
        return [*self._busy_until(), self._refresh_at()]

    def hear(self, rpc: str, arguments: Arguments) -> None:
        """Take an RPC from the server. Any thread."""
        if rpc == "security_groups_rule_updated":
            self._has_a_rule_changed = True
        for running in self._updates.copy():
            running.changed_meanwhile.update(arguments.get("security_groups") or ())

    def set_up(
        self, devices: set[str], new: set[str], are_back: set[str]
    ) -> Generator[Call, Any, dict[str, str]]:
        """Set the filters of `devices`, of which some may be `new` or be back on a new link.

        Return why some are left without a rule.
        """
        if writer := self._writer:
            asked = devices | self._start.inherited
            self._log_set_up(asked)
            with self._update() as update:
                answers = yield from self._ask(update, list(asked))
                writer.try_refused_rules(answers)
                # Read again, as an update that overtook this one may have ended the start.
                devices = devices | self._start.inherited
                with self._resting_afterwards():
                    writer.apply(answers, devices, are_back)
        else:
            devices, new = devices | self._start.inherited, new | self._start.inherited
            # Only for a device that is not passed as new does the firewall cut connections.
            new -= self._known_devices()
            self._call_neutron(new, devices - new)
        self.queue_review(self._start.end_for(devices))
        causes = {d: cause for d in devices if writer and (cause := writer.refusal(d))}
        self._lacking_a_rule = (self._lacking_a_rule - devices) | causes.keys()
        return causes

    def refresh_groups(
        self, devices: set[str], would_stock: bool
    ) -> Generator[Call, Any, set[str]]:
        """Apply a change to the groups of `devices`. Return those that still need `set_up`.

        Ports with the same groups get the same answer, so it asks about one of each sort.
        `would_stock` tells whether the stock agent would refresh now too.
        """
        if not devices:  # Neutron's own `setup_port_filters` has taken them meanwhile
            return set()
        self._refreshed_at, self._has_a_rule_changed = self._clock(), False
        if not (writer := self._writer):
            self._loop.sg_agent.devices_to_refilter |= devices
            self._call_neutron(set(), set())
            return set()
        LOG.info("Refresh firewall rules")
        ports = self._loop.sg_agent.firewall.ports
        sorts = {device: _groups(ports[device]) for device in devices if device in ports}
        one_of_each = list({sort: device for device, sort in sorts.items()}.values())
        with self._update() as update:
            answers = yield from self._ask(update, one_of_each)
            writer.try_refused_rules(answers)
            # An apply also puts Neutron's jumps at the top, above any ACCEPT and any block. So one
            # that changes no rule is made only when stock would, and no repair sees to the jumps.
            may_skip = self.is_in_force and (self.are_jumps_kept or not would_stock)
            if may_skip and writer.leaves_iptables_alone(answers):
                writer.set_groups(answers)
            else:
                with self._resting_afterwards():
                    writer.apply(answers, set(), set())
        up_to_date = set(map(_groups, answers.ports.values()))
        outdated = {device for device, sort in sorts.items() if sort not in up_to_date}
        return outdated | {
            d for d in sorts if bool(writer.refusal(d)) != (d in self._lacking_a_rule)
        }

    def cut_connections(self, gone: Collection[str]) -> None:
        """Do this much of a removal at once, since a new port may take a gone one's address."""
        self._start.forget(gone)
        if firewall := self.firewall:
            for device in gone:
                firewall._remove_conntrack_entries_from_port_deleted({"device": device})

    def remove(self, devices: set[str]) -> None:
        """Take away the filters of `devices`, which are gone."""
        sg_agent, ports = self._loop.sg_agent, self.firewall.filtered_ports if self.firewall else {}
        # The connections of their addresses may be other ports' by now.
        ports.update({d: {**ports[d], "fixed_ips": []} for d in devices.intersection(ports)})
        # Neutron would take an unknown device for a trusted one if it refiltered it.
        sg_agent.devices_to_refilter -= devices
        self.to_reread -= devices
        sg_agent.remove_devices_filter(devices)
        self._lacking_a_rule -= devices
        self.to_review = {tap: was for tap, was in self.to_review.items() if tap not in devices}

    def _known_devices(self) -> set[str]:
        return set(getattr(getattr(self._loop.sg_agent, "firewall", None), "ports", ()))

    def _log_set_up(self, devices: set[str]) -> None:
        """Log the lines that Neutron's own agent would."""
        if new := devices - self._known_devices():
            LOG.info("Preparing filters for devices %s", new)
        if devices - new:
            LOG.info("Refresh firewall rules")

    def _busy_until(self) -> list[float]:
        ended, seconds = self.last_update
        return [
            ended + min(seconds, _LONGEST_REST),
            *(update.blocks_until for update in self._updates),
        ]

    def _refresh_at(self) -> float:
        return self._refreshed_at + (_RULES_EVERY if self._has_a_rule_changed else _MEMBERS_EVERY)

    def _call_neutron(self, new: set[str], updated: set[str]) -> None:
        with self._resting_afterwards(), groupagent.keeping_refilters(self._loop.sg_agent):
            self._loop.sg_agent.setup_port_filters(new, updated)

    @contextlib.contextmanager
    def _resting_afterwards(self) -> Iterator[None]:
        """Put off the next update for as long as this block takes."""
        began = self._clock()
        try:
            yield
        finally:
            self.last_update = self._clock(), self._clock() - began

    @contextlib.contextmanager
    def _update(self) -> Iterator[_Update]:
        """Hold off other updates, and refresh afterwards if a group has changed meanwhile."""
        update = _Update(self._clock() + OVERDUE)
        self._updates.append(update)
        try:
            # Calls that are made on the loop's thread hold up the ports as an apply does.
            with contextlib.nullcontext() if self._jobs.most else self._resting_afterwards():
                yield update
            answers = update.answers
            # Neutron notes a group's change only for the ports that the firewall has by then.
            if update.changed_meanwhile & {*answers.rules, *answers.members}:
                self._loop.sg_agent.devices_to_refilter |= set(answers.ports)
        finally:
            self._updates.remove(update)

    def _ask(self, update: _Update, devices: list[str]) -> Generator[Call, Any, Answers]:
        from oslo_config import cfg

        loop, most = self._loop, getattr(cfg.CONF, "rpc_resources_processing_step", 20)
        for start in range(0, len(devices), most):
            if self.is_starting:  # another update would have to ask about all of those too
                update.blocks_until = self._clock() + OVERDUE
            part, number = devices[start : start + most], next(self._call_numbers)
            call = partial(loop.sg_plugin_rpc.security_group_info_for_devices, loop.context, part)
            info = yield Call(f"asking for the security groups of [{listing(part)}]", call)
            for each in self._updates:
                each.answers.take(number, info, is_own=each is update)
        return update.answers


def _groups(port: Record) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(port.get(field) or ()) for field in _GROUP_FIELDS)

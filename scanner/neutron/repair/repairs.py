"""Decides when to look for damage, and how often the same damage is repaired."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from scanner.core.retry import Clock, RetryLedger
from scanner.core.text import describe, printable
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.pipeline.backlog import Backlog, Step
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.jobs import Jobs
from scanner.neutron.pipeline.links import LinkWatch
from scanner.neutron.pipeline.steps import Port, is_deactivation_here
from scanner.neutron.repair import firewall
from scanner.neutron.repair.bridges import Bridges, Network
from scanner.neutron.repair.damage import Damage
from scanner.neutron.repair.reconnects import Reconnects

LOG = logging.getLogger(__name__)

# All in seconds.
_LOOK_EVERY = 11.0  # a full host takes up to 4 more to restore
_WHOLE_LOOK_EVERY = 300.0
_SETTLE = 0.3  # after a link change, for whatever makes it to finish
_AFTER_RECONNECT = 3.0, 18.0  # a thousand hosts reconnect together


class Repairs:
    def __init__(
        self,
        loop: Any,
        backlog: Backlog,
        batches: Batches,
        links: LinkWatch,
        jobs: Jobs,
        clock: Clock,
    ) -> None:
        self.count = 0
        self.ledger: RetryLedger[str] = RetryLedger(backlog.ledger.policy, clock)
        self._is_on = loop._scanner_repairs
        self._loop = loop
        self._backlog = backlog
        self._batches = batches
        self._links = links
        self._jobs = jobs
        self._clock = clock
        self._reconnects = Reconnects(loop)
        self._bridges = Bridges(loop.mgr, clock) if isinstance(loop.mgr, LinuxBridgeMixin) else None
        self._under_repair: dict[str, Damage] = {}
        self._firewall_at = self._whole_at = self._links_at = clock() + _LOOK_EVERY
        self._catch_up_at = math.inf
        batches.repairs[Step.RESTORE] = lambda _: firewall.restore(batches.filters.firewall)
        batches.repairs[Step.MEND] = self._mend

    def filenos(self) -> list[int]:
        return [self._bridges.scanner.fileno()] if self._bridges else []

    def due_times(self) -> list[float]:
        undecided = self._bridges.due_times() if self._bridges else []
        return [self._firewall_at, self._links_at, self._catch_up_at, *undecided]

    def hear(self, rpc: str, arguments: Mapping[str, Any]) -> None:
        """Leave alone what Neutron is about to take apart. Any thread."""
        is_here = is_deactivation_here(rpc, arguments)
        if is_here or rpc == "network_delete":
            field = "port_id" if is_here else "network_id"
            for port in self._batches.steps.ports.copy().values():
                port.is_given_up |= port.details[field] == arguments.get(field)

    def look(self) -> None:
        try:
            self._look(self._clock())
        except Exception:  # it must never keep the loop from its ports
            LOG.exception("Cannot look for damage")
            self._firewall_at = self._links_at = self._clock() + _LOOK_EVERY

    def _look(self, now: float) -> None:
        if self._reconnects.has_happened() and self._catch_up_at == math.inf:
            self._catch_up_at = now + random.uniform(*_AFTER_RECONNECT)
        if now >= self._catch_up_at:
            self._catch_up_at = math.inf
            self._catch_up()
        if self._bridges and self._bridges.read():
            self._links_at = min(self._links_at, now + _SETTLE)
        if now < min(self._firewall_at, self._links_at):
            return
        self._links_at = now + _LOOK_EVERY
        in_links = list(self._damage_to_links())
        is_due = now >= self._firewall_at or any(map(self._may_repair, in_links))
        in_firewall = self._damage_to_firewall() if is_due else []
        # No link is mended until the filters are known to be whole.
        found = in_firewall if in_firewall and self._is_on else in_firewall + in_links
        for damage in filter(self._may_repair, found):
            self._repair(damage)
        if in_links:
            waits = [self.ledger.wait_for(damage.subject) for damage in found]
            self._links_at = now + max(_SETTLE, min(waits))
        self._forget_old_damage()

    def _wired_ports(self) -> dict[Any, Port]:
        ports = self._batches.steps.ports.items()
        return {device: port for device, port in ports if port.is_plugged and not port.is_given_up}

    def _damage_to_firewall(self) -> list[Damage]:
        now, ports = self._clock(), self._wired_ports()
        self._firewall_at, is_whole = now + _LOOK_EVERY, now >= self._whole_at
        filters, devices = self._batches.filters, list(self._loop.mgr.get_all_devices())
        if not (self._bridges and devices) or filters.unclaimed:
            return []
        try:
            found = list(firewall.find_damage(filters.firewall, devices, ports, is_whole))
        except Exception as error:
            what = f"it cannot be read: {describe(error)}"
            found = [Damage("the firewall", what, Step.RESTORE, [])]
        if is_whole:
            self._whole_at = now + _WHOLE_LOOK_EVERY
        return found

    def _damage_to_links(self) -> Iterator[Damage]:
        if (bridges := self._bridges) is None:
            return
        ports = self._wired_ports()
        networks = bridges.networks(ports)
        has_tables = self._batches.steps.l2population.is_on
        bridges.emptied &= {network.uplink for network in networks if has_tables}
        for network in networks:
            for device in bridges.orphans(network):
                self._links.forgive_drift(device)
            mtu = network.details.get("mtu")
            behind = [d for d in network.devices if ports[d].details.get("mtu") != mtu]
            if damage := bridges.find_damage(network):
                yield damage._replace(devices=self._one_of(damage.devices))
            elif behind := [device for device in behind if device not in self._backlog]:
                what = f"some ports have missed that its MTU is {mtu}"
                yield Damage(f"the network of {network.bridge}", what, Step.FETCH, behind)
            elif network.uplink in bridges.emptied and (asking := self._ask_for_table(network)):
                what = "it has lost its forwarding entries"
                yield Damage(network.uplink, what, Step.FETCH, asking)

    def _ask_for_table(self, network: Network) -> list[Any]:
        """Return a device whose next report will bring the network's forwarding entries."""
        self._batches.steps.l2population.joined.discard(network.details["network_id"])
        ports = self._batches.steps.ports
        up = [device for device in network.devices if ports[device].is_up]
        return self._one_of(self._links.untouched(up))

    def _catch_up(self) -> None:
        """A sync of every host would swamp the server, so ask for only what may have changed."""
        filters, ports = self._batches.filters, self._batches.steps.ports
        devices, what = self._loop.mgr.get_all_devices(), "messages may have been lost"
        damage = Damage("after a reconnect", what, Step.FILTER, list(devices))
        if not (devices and self._repair(damage)):
            return
        filtered = set(filters.firewall.ports if filters.is_in_halves() else ())
        if self._jobs:  # a lost call holds its ports until it times out, but not their groups
            self._jobs.write_off_overdue()
            self._loop.sg_agent.devices_to_refilter |= filtered
        # The answer about a port's groups also shows whether the port itself has changed.
        fetched = self._links.untouched(devices - filtered.intersection(ports))
        for network in self._bridges.networks(self._wired_ports()) if self._bridges else ():
            fetched += self._ask_for_table(network)
        for limited in self._batches.steps.policies.doubt_all():
            fetched += self._one_of(self._links.untouched(devices.intersection(limited)))
        self._backlog.add_updates(fetched, [Step.FETCH])

    def _may_repair(self, damage: Damage) -> bool:
        last = self._under_repair.get(damage.subject)
        devices = last.devices if last and last.what == damage.what else ()
        is_waiting = any(self._backlog.needs(device, damage.step) for device in devices)
        return not is_waiting and not self.ledger.wait_for(damage.subject)

    def _repair(self, damage: Damage) -> bool:
        """Log `damage`, and tell whether its repair is in the backlog."""
        self.ledger.fail(damage.subject, damage.what)
        is_repaired = self._is_on and bool(damage.devices)
        verb = "Repairing" if is_repaired else "Not repairing"
        LOG.warning("%s %s: %s", verb, printable(damage.subject), printable(damage.what))
        if is_repaired:
            self.count += 1
            self._under_repair[damage.subject] = damage
            self._backlog.add_updates(damage.devices, [damage.step])
            if self._bridges:
                self._bridges.emptied.discard(damage.subject)
        return is_repaired

    def _forget_old_damage(self) -> None:
        for subject, failure in list(self.ledger.failures.items()):
            if self._clock() > failure.retry_at + self.ledger.policy.cooldown:
                self.ledger.forget(subject)
                self._under_repair.pop(subject, None)

    def _one_of(self, devices: list[Any]) -> list[Any]:
        """Prefer one that waits for nothing else."""
        return sorted(devices, key=self._backlog.__contains__)[:1]

    def _mend(self, devices: set[Any]) -> None:
        assert self._bridges is not None
        self._bridges.read()
        for network in self._bridges.networks(self._wired_ports()):
            damage = self._bridges.find_damage(network)
            if damage and devices.intersection(damage.devices):
                self._bridges.mend(network)
        self._links_at = self._clock()

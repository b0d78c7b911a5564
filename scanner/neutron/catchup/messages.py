"""Makes up for the messages that may be lost when the agent reconnects to RabbitMQ.

It reads the server's ports, networks, policies and trunks, and only what differs enters the
pipeline. Only the forwarding tables cannot be read: the server sends one in answer to an up
report, which changes nothing on a port that has just been read as ACTIVE.
"""

from __future__ import annotations

import collections
import logging
import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock, RetryLedger, RetryPolicy
from scanner.core.text import describe, listing
from scanner.neutron.catchup import trunks
from scanner.neutron.catchup.reader import Reader, is_bound_here
from scanner.neutron.common.addresses import plain_mac, plain_network
from scanner.neutron.common.interfaces import Details, QosPolicy, StockLoop
from scanner.neutron.common.jobs import Call, Job, Jobs
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.host.compare.links import left_alone
from scanner.neutron.host.state import Difference
from scanner.neutron.host.survey import Survey
from scanner.neutron.linuxbridge.qos import network_policy_id_of
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.steps import Port, Steps, this_host
from scanner.neutron.pipeline.table import Step

LOG = logging.getLogger(__name__)

_SPREAD = 1.0, 14.0  # seconds to wait at random, as a thousand hosts reconnect together
_RETRIES = RetryPolicy(retry_delay=5.0)
_RELEASE_EVERY = 2.0
_KEY = "catching up"

_Unchanged = dict[str, dict[str, Port]]  # the ACTIVE ports, by VXLAN network and device


class CatchUp:
    def __init__(
        self,
        loop: StockLoop,
        steps: Steps,
        filters: Filters,
        backlog: Backlog,
        survey: Survey,
        clock: Clock,
    ) -> None:
        self.count = 0
        self.held: set[str] = set()  # devices whose updates wait for the operator
        self._loop = loop
        self._steps = steps
        self._filters = filters
        self._backlog = backlog
        self._survey = survey
        self._clock = clock
        self._reader = Reader(loop)
        self._ledger: RetryLedger[str] = RetryLedger(_RETRIES, clock)
        self._due_at = self._release_at = math.inf
        self._running = 0  # attempts

    def due_times(self) -> list[float]:
        return [self._due_at if self._loop._scanner_repairs else math.inf, self._release_at]

    def note_reconnect(self) -> None:
        if not self._loop._scanner_repairs:
            LOG.warning("Not repairing after a reconnect: messages may have been lost")
        self._due_at = min(self._due_at, self._clock() + random.uniform(*_SPREAD))

    def standing(self) -> list[Difference]:
        """Name a catch-up from the reconnect until all of it has worked. Any thread."""
        if self._due_at == math.inf and not self._running:
            return []
        if not self._loop._scanner_repairs:
            state = "they are made up for once repair is on"
        elif failure := self._ledger.failures.get(_KEY):
            state = f"catching up fails: {failure.error}"
        else:
            state = "the agent is catching up"
        return [Difference(_KEY, "messages may have been lost in a reconnect", (), advice=state)]

    def check(self, jobs: Jobs, ports_jobs: Jobs) -> None:
        """It runs among `jobs`, apart from the ports' own, whose calls may be lost too."""
        if self._clock() >= self._release_at:
            self._release()
        if self._clock() >= self._due_at and self._loop._scanner_repairs:
            LOG.warning("Catching up after a reconnect: messages may have been lost")
            self._due_at = math.inf
            ports_jobs.write_off_overdue()
            jobs.start(_KEY, self._attempt())

    def _attempt(self) -> Job:
        """A part that fails keeps no other from running. The next attempt takes them all again."""
        errors = []
        self._running += 1
        for part in self._parts():
            try:
                yield from part
            except Exception as error:
                errors.append(describe(error))
        self._running -= 1
        if errors:
            LOG.warning("Cannot catch up yet: %s", errors[0])
            self._ledger.fail(_KEY, errors[0])
            self._due_at = min(self._due_at, self._ledger.failures[_KEY].retry_at)
        else:
            LOG.info("Caught up after a reconnect")
            self._ledger.forget(_KEY)
            self.count += 1

    def _parts(self) -> Iterator[Job]:
        """Yield the jobs of one attempt. Each has ended before the next is made."""
        loop, steps = self._loop, self._steps
        self._filters.to_reread |= set(getattr(loop.sg_agent.firewall, "ports", ()))
        port_ids = [port.details["port_id"] for port in steps.ports.values()]
        unchanged: _Unchanged = collections.defaultdict(dict)
        policies: list[Job] = []
        yield self._compare_trunks_and_ports(port_ids, unchanged)
        yield self._read_policies(policies)
        yield from policies
        for network, ports in unchanged.items() if steps.l2population.is_on else ():
            yield self._ask_for_table(network, ports)

    def _compare_trunks_and_ports(self, port_ids: list[str], unchanged: _Unchanged) -> Job:
        """A port's update writes the trunk driver's memory to the server, so trunks go first."""
        yield from trunks.catch_up(self._reader, self._loop.context, port_ids)
        yield from self._compare_ports(unchanged)

    def _read_policies(self, updates: list[Job]) -> Job:
        """Add to `updates` one job for each QoS policy."""
        policies = self._steps.policies

        def update(old: QosPolicy, new: QosPolicy) -> Job:
            apply = partial(policies.update, old, new)
            yield Call(f"applying QoS policy {new.id}", apply, is_local=True)

        known = policies.known()
        pulled = yield from self._reader.pull("QosPolicy", "id", known)
        updates += [update(known[policy.id], policy) for policy in pulled]

    def _compare_ports(self, unchanged: _Unchanged) -> Job:
        """Update the ports that differ from the server's, and note the others in `unchanged`."""
        ports, were_busy = self._steps.ports.copy(), set(self._backlog)
        details = [port.details for port in ports.values()]
        pulled = yield from self._reader.pull("Port", "id", [d["port_id"] for d in details])
        networks = yield from self._reader.pull("Network", "id", {d["network_id"] for d in details})
        fresh, mtus = {port.id: port for port in pulled}, {net.id: net.mtu for net in networks}
        records = getattr(self._loop.sg_agent.firewall, "ports", {})
        # Details change nothing on a port that is not bound here, and it may be by now.
        changed = self._loop.mgr.get_all_devices() - self._steps.ports.keys() - were_busy
        for device, port in ports.items():
            old, new = port.details, fresh.get(port.details["port_id"])
            if self._steps.ports.get(device) is not port:  # it has been fetched since
                continue
            if new is None or (new.device_owner.startswith("compute:") and not is_bound_here(new)):
                port.is_given_up = True
                continue
            groups = records.get(device, {}).get("security_groups", new.security_group_ids)
            if set(groups or ()) != set(new.security_group_ids or ()):
                self._backlog.add_updates([device], [Step.FILTER])
            is_idle = device not in were_busy and device not in self._backlog
            was_reset = is_idle and port.is_up and new.status != "ACTIVE"
            has_old_mtu = old.get("mtu") != mtus.get(old["network_id"], old.get("mtu"))
            same = unchanged[old["network_id"]] if old.get("network_type") == "vxlan" else {}
            if port.is_given_up or was_reset or has_old_mtu or _wiring(old) != _wiring_now(new):
                changed.add(device)
                if not new.admin_state_up and device in self._loop.mgr.get_all_devices():
                    port.details = {**old, "admin_state_up": False}  # even if the rest is held
                    self._loop.mgr.ensure_port_admin_state(device, False)
            elif is_idle and port.is_up and not _is_migrating(new):
                same[device] = port
        self._backlog.add_updates(changed & {*ports, *records}, [Step.FILTER])
        self.held |= changed
        self._release()

    def _release(self) -> None:
        """Update the held devices, but not while that would undo something. [theirs stays]

        Neutron's wiring sets a tap up, and takes an uplink back.
        """
        self.held &= self._loop.mgr.get_all_devices()
        networks, host = self._survey.observe(self.held)
        held = {tap for network in networks for tap in left_alone(network, host)}
        if free := self.held - held:
            LOG.info("Updating [%s], whose changes may have been lost", listing(free))
            self._backlog.add_updates(free, [Step.FETCH])
        self.held &= held
        self._release_at = self._clock() + _RELEASE_EVERY if self.held else math.inf

    def _ask_for_table(self, network: str, ports: Mapping[str, Port]) -> Job:
        loop, steps = self._loop, self._steps
        steps.l2population.joined.discard(network)  # so any port's next report asks for it too
        same = (
            d for d, port in ports.items() if steps.ports.get(d) is port and not port.is_given_up
        )
        if device := next((d for d in same if d not in self._backlog), None):
            ask = steps.l2population.report_up_and_ask_for_table
            call = partial(ask, loop.context, device, loop.agent_id, this_host())
            try:
                yield Call(f"asking for the forwarding table of network {network}", call)
            finally:
                if device not in loop.mgr.get_all_devices():  # our report may have been the last
                    self._backlog.add_removal(device)


def _wiring(details: Details) -> tuple[object, ...]:
    pairs = details.get("allowed_address_pairs") or ()
    return (
        *map(details.get, ("admin_state_up", "device_owner")),
        plain_mac(details["mac_address"]),
        *(details.get("qos_policy_id"), network_policy_id_of(details)),
        details.get("port_security_enabled", True),
        {fixed["ip_address"] for fixed in details.get("fixed_ips", ())},
        {(plain_mac(pair["mac_address"]), plain_network(pair["ip_address"])) for pair in pairs},
    )


def _wiring_now(port: Any) -> tuple[object, ...]:
    """The same, of Neutron's object."""
    pairs = port.allowed_address_pairs or ()
    return (
        *(port.admin_state_up, port.device_owner, plain_mac(port.mac_address)),
        *(port.qos_policy_id, port.qos_network_policy_id),
        port.security.port_security_enabled if port.security else True,
        {str(fixed.ip_address) for fixed in port.fixed_ips or ()},
        {(plain_mac(pair.mac_address), plain_network(pair.ip_address)) for pair in pairs},
    )


def _is_migrating(port: Any) -> bool:
    """If such a port has moved by then, the server tells Nova of our report, as of a plug."""
    return any((binding.profile or {}).get("migrating_to") for binding in port.bindings or ())

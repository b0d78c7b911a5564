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
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock, RetryPolicy
from scanner.core.text import describe, listing
from scanner.neutron.catchup import trunks
from scanner.neutron.catchup.reader import Reader, is_bound_here
from scanner.neutron.common.addresses import plain_mac, plain_network
from scanner.neutron.common.interfaces import Details, StockLoop
from scanner.neutron.common.jobs import Call, Job, Jobs
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.host.compare.links import left_alone
from scanner.neutron.host.survey import Survey
from scanner.neutron.linuxbridge.qos import network_policy_id_of
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.steps import Port, Steps, this_host
from scanner.neutron.pipeline.table import Step

LOG = logging.getLogger(__name__)

_WAIT = 1.0, 14.0  # seconds; a thousand hosts reconnect together
_RETRIES = RetryPolicy(retry_delay=5.0)
_RELEASE_EVERY = 2.0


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
        self.error: str | None = None  # until an attempt has worked
        self.held: set[str] = set()  # devices whose updates wait for the operator
        self._loop = loop
        self._steps = steps
        self._filters = filters
        self._backlog = backlog
        self._survey = survey
        self._clock = clock
        self._reader = Reader(loop)
        self._due_at = self._release_at = math.inf
        self._failures = 0

    def due_times(self) -> list[float]:
        return [self._due_at, self._release_at]

    def note_reconnect(self) -> None:
        self._due_at = min(self._due_at, self._clock() + random.uniform(*_WAIT))

    def check(self, jobs: Jobs, ports_jobs: Jobs) -> None:
        """It runs among `jobs`, apart from the ports' own, whose calls may be lost too."""
        if self._clock() >= self._release_at:
            self._release()
        if self._clock() < self._due_at:
            return
        self._due_at = math.inf
        if not self._loop._scanner_repairs:
            LOG.warning("Not repairing after a reconnect: messages may have been lost")
            return
        LOG.warning("Catching up after a reconnect: messages may have been lost")
        ports_jobs.write_off_overdue()
        jobs.start("catching up", self._attempt())

    def _attempt(self) -> Job:
        try:
            yield from self._catch_up()
        except Exception as error:
            self._failures, self.error = self._failures + 1, describe(error)
            LOG.warning("Cannot catch up yet: %s", self.error)
            delay = _RETRIES.delay(self._failures) * random.uniform(1, 1.5)
            self._due_at = min(self._due_at, self._clock() + delay)
        else:
            self._failures, self.error, self.count = 0, None, self.count + 1

    def _catch_up(self) -> Job:
        loop, steps, reader = self._loop, self._steps, self._reader
        sg_agent = loop.sg_agent
        sg_agent.devices_to_refilter |= set(getattr(sg_agent.firewall, "ports", ()))
        port_ids = [port.details["port_id"] for port in steps.ports.values()]
        yield from trunks.catch_up(reader, loop.context, port_ids)  # before any port's update
        unchanged = yield from self._compare_ports()
        known = steps.policies.known()
        for policy in (yield from reader.pull("QosPolicy", "id", known)):
            update = partial(steps.policies.update, known[policy.id], policy)
            yield Call(f"applying QoS policy {policy.id}", update, is_local=True)
        for network, ports in unchanged.items() if steps.l2population.is_on else ():
            yield from self._ask_for_table(network, ports)
        LOG.info("Caught up after a reconnect")

    def _compare_ports(self) -> Generator[Call, Any, dict[str, dict[str, Port]]]:
        """Return the ACTIVE ports of each VXLAN network that have not changed."""
        ports, were_busy = self._steps.ports.copy(), set(self._backlog)
        details = [port.details for port in ports.values()]
        pulled = yield from self._reader.pull("Port", "id", [d["port_id"] for d in details])
        networks = yield from self._reader.pull("Network", "id", {d["network_id"] for d in details})
        fresh, mtus = {port.id: port for port in pulled}, {net.id: net.mtu for net in networks}
        records = getattr(self._loop.sg_agent.firewall, "ports", {})
        # Details change nothing on a port that is not bound here, and it may be by now.
        changed = self._loop.mgr.get_all_devices() - self._steps.ports.keys() - were_busy
        unchanged: dict[str, dict[str, Port]] = collections.defaultdict(dict)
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
        return unchanged

    def _release(self) -> None:
        """Wiring sets a tap up and takes an uplink back, so it must wait for the operator."""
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

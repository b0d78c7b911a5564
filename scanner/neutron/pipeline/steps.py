"""What Neutron's loop does to a device, cut apart at its calls to the server.

`table` lists the steps. Each is a short call on Neutron's manager, RPCs or extensions. A test
holds their order, for one device, to that of Neutron's own loop.
The log lines are the ones that operators know.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from scanner.core.histogram import Histogram
from scanner.core.retry import Clock
from scanner.core.text import describe, listing, printable
from scanner.neutron.common.addresses import plain_network
from scanner.neutron.common.interfaces import Arguments, Details, Loop
from scanner.neutron.common.jobs import Call, Job, ServerError
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.linuxbridge.l2population import L2Population
from scanner.neutron.linuxbridge.qos import Policies, policy_id_of
from scanner.neutron.pipeline.adapters import Adapter
from scanner.neutron.pipeline.device import Batch, Device, Life, NotYetError, SomeFailedError
from scanner.neutron.pipeline.watch import DeviceWatch

LOG = logging.getLogger(__name__)

_NOT_PLUGGED = "plug_interface returned False; the agent's log says why"

SegmentKey = tuple[object, object, object]  # its type, physical network and number


class StepError(Exception):
    """A step failed without an exception of its own."""


class Report(NamedTuple):
    status: str
    at: float  # wall-clock time


@dataclasses.dataclass
class Port:
    details: Details
    is_plugged: bool = False
    is_given_up: bool = False  # the server has deleted it or its network, or bound it elsewhere
    reported: Report | None = None  # last, since its link came

    @property
    def may_use_any_address(self) -> bool:
        """Neutron neither sets nor clears the ARP rules of such a port."""
        pairs = self.details.get("allowed_address_pairs") or ()
        return any(plain_network(pair["ip_address"]) == "0.0.0.0/0" for pair in pairs)

    @property
    def is_up(self) -> bool:
        return self.is_plugged and self.details["admin_state_up"]


class Steps:
    def __init__(
        self,
        loop: Loop,
        adapter: Adapter,
        filters: Filters,
        links: DeviceWatch,
        refilter: Callable[[set[str]], None],
        clock: Clock,
    ) -> None:
        """`refilter` queues FILTER for some devices."""
        self.ports: dict[str, Port] = {}  # of the devices that are bound to this host
        self.segment_owners: dict[SegmentKey, str] = {}  # the network that was last wired to each
        self.l2population = L2Population(loop)
        self.policies = Policies(loop)
        self.time_to_active = Histogram((0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0))
        self.set_ups = 0  # how many have got as far as their report
        self._loop = loop
        self._adapter = adapter
        self._filters = filters
        self._links = links
        self._refilter = refilter
        self._clock = clock
        self._listed: set[str] = set()  # in the loop's `network_ports`
        self._untold: dict[str, str] = {}  # by device, the port whose removal the extensions lack
        self._pulling_since: dict[str, float] = {}  # by QoS policy

    def has_port(self, each: Device) -> bool:
        return each.name in self.ports

    def has_port_or_old_rules(self, each: Device) -> bool:
        return self.has_port(each) or each.life.is_back

    def has_policy(self, each: Device) -> bool:
        return self.has_port(each) and self.policies.is_wanted_by(self.ports[each.name].details)

    def filter(self, batch: Batch) -> Job:
        """Ask for the devices' security groups, and apply them."""
        new = {each.name for each in batch if each.life.is_new}
        are_back = {each.name for each in batch if each.life.is_back}
        if held := (yield from self._filters.set_up({each.name for each in batch}, new, are_back)):
            raise SomeFailedError(held)

    def refresh_groups(self, _: Batch) -> Job:
        sg_agent = self._loop.sg_agent
        devices, sg_agent.devices_to_refilter = sg_agent.devices_to_refilter, set()
        would_stock = bool(devices)
        devices, self._filters.to_reread = devices | self._filters.to_reread, set()
        try:
            devices = yield from self._filters.refresh_groups(devices, would_stock)
        except Exception as error:
            LOG.warning("Cannot refresh the groups; taking each port's: %s", describe(error))
            sg_agent.devices_to_refilter -= devices
        self._refilter(devices)

    def unfilter(self, batch: Batch) -> None:
        """A device that has come back meanwhile gets its rules anew after the next scan."""
        if devices := {each.name for each in batch} - self._links.came_since_scan():
            self._filters.remove(set(devices))
        if devices := devices - self._links.came_since_scan():
            self._loop.mgr.delete_arp_spoofing_protection(devices)

    def fetch(self, batch: Batch) -> Job:
        by_device = {each.name: each for each in batch}
        for details in (yield from self.ask_for_details(list(by_device))):
            if not by_device[details["device"]].has_link_changed:
                self._links.note_details(details)
                self._remember(details)

    def ask_for_details(self, devices: list[str]) -> Generator[Call, Any, list[Details]]:
        """The server sets their ports to BUILD."""
        loop = self._loop
        fetch = loop.plugin_rpc.get_devices_details_list
        call = partial(fetch, loop.context, devices, loop.agent_id, host=this_host())
        return list((yield Call(f"fetching the details of [{listing(devices)}]", call)))

    def _remember(self, details: Details) -> None:
        device = details["device"]
        old = self.ports.pop(device, None)
        if "port_id" in details:
            if device in self._listed:  # or its search would pass over every other port
                self._forget(device)
            self._listed.add(device)
            LOG.info("Port %s updated. Details: %s", printable(device), details)
            self.ports[device] = Port(details, reported=old.reported if old else None)
            # From now on a change to its network updates it.
            entry = {"port_id": details["port_id"], "device": device}
            self._loop.network_ports[details["network_id"]].append(entry)
        elif "no_active_binding" in details:
            LOG.info("Device %s has no active binding in host", printable(device))
        else:
            LOG.info("Device %s not defined on plugin", printable(device))

    def hear(self, rpc: str, arguments: Arguments) -> None:
        """Note what Neutron is about to take apart, so that it is not repaired. Any thread."""
        # After a live migration Neutron takes the tap off its bridge on purpose.
        is_here = rpc == "binding_deactivate" and arguments.get("host") == this_host()
        if is_here or rpc == "network_delete":
            field = "port_id" if is_here else "network_id"
            for port in self.ports.copy().values():
                port.is_given_up |= port.details[field] == arguments.get(field)

    def protect(self, batch: Batch) -> None:
        """Set the devices' anti-spoofing. Those that are back have their old link's."""
        manager, are_back = (
            self._loop.mgr,
            {each.name for each in batch if each.life.is_back},
        )
        renewed = {d for d in are_back if d in self.ports and not self.ports[d].may_use_any_address}
        if outdated := are_back - renewed:
            manager.delete_arp_spoofing_protection(outdated)
        ports = [self.ports[each.name].details for each in batch if self.has_port(each)]
        self._adapter.protect(ports)

    def wire(self, batch: Batch) -> None:
        from neutron.plugins.ml2.drivers.agent._agent_manager_base import NetworkSegment

        (each,) = batch
        loop, device, port = self._loop, each.name, self.ports[each.name]
        details, network = port.details, port.details["network_id"]
        segment = NetworkSegment(*segment_of(details), details.get("mtu"))
        self.segment_owners[segment_of(details)] = network
        loop.rpc_callbacks.add_network(network, segment)
        if loop.mgr.plug_interface(network, segment, device, details["device_owner"]):
            loop.mgr.ensure_port_admin_state(device, details["admin_state_up"])
            port.is_plugged = True

    def limit(self, batch: Batch) -> Job:
        """Set a port's QoS limits. Only one port asks for a policy, lest lost calls pile up."""
        (each,) = batch
        details, pulled = self.ports[each.name].details, None
        policy = str(policy_id_of(details))
        if policy in self._pulling_since:
            raise NotYetError(min(0.02 + self._clock() - self._pulling_since[policy], 1.0))
        if not self.policies.is_known(policy):
            self._pulling_since[policy] = self._clock()
            try:
                pulled = yield Call(
                    f"asking for QoS policy {policy}", partial(self.policies.pull, policy)
                )
            finally:
                del self._pulling_since[policy]
        apply = partial(self.policies.apply, details, pulled)
        try:
            yield Call(f"setting the QoS limits of {printable(each.name)}", apply, is_local=True)
        except Exception as error:  # the kernel's own words do not say what it has refused
            raise StepError(f"QoS policy {policy} cannot be applied: {describe(error)}") from error

    def report(self, batch: Batch) -> Job:
        """Tell the server how the wiring went, and then the extensions."""
        (each,) = batch
        loop, device, port = self._loop, each.name, self.ports[each.name]
        what = f"reporting the status of device {printable(device)}"
        arguments = loop.context, device, loop.agent_id, this_host()
        if port.is_up and self.l2population.needs_table(port.details):
            yield Call(what, partial(self.l2population.report_up_and_ask_for_table, *arguments))
        elif port.is_up:
            yield Call(what, partial(loop.plugin_rpc.update_device_up, *arguments))
        elif port.details["admin_state_up"]:
            yield Call(what, partial(loop.plugin_rpc.update_device_down, *arguments))
        port.reported = Report("ACTIVE" if port.is_up else "DOWN", time.time())
        self.set_ups += 1
        yield _for_extensions(device, partial(self._tell_of_update, device, port.details))
        if not port.is_plugged:
            raise StepError(_NOT_PLUGGED)
        if port.is_up and not each.has_link_changed:
            self._note_active(each)

    def report_down(self, batch: Batch) -> Job:
        """Tell the server and the extensions that a device's link is gone."""
        (each,) = batch
        device, is_back = each.name, each.life is not Life.GONE
        loop, name = self._loop, printable(device)
        if is_back:
            LOG.info("Device %s was re-created; reporting it down first", name)
        LOG.info("Attachment %s removed", name)
        if port_id := self._forget(device):
            self._untold[device] = port_id
        port = {"device": device, "port_id": self._untold.get(device)}
        arguments = loop.context, device, loop.agent_id, this_host()
        call = partial(loop.plugin_rpc.update_device_down, *arguments)
        answer, failure = None, None
        try:
            answer = yield Call(f"reporting device {name} down", call)
        except ServerError as error:
            failure = error
        if answer and answer["exists"]:
            LOG.info("Port %s updated.", name)
        try:
            yield _for_extensions(device, partial(self._tell_of_removal, port, answer))
        except Exception:
            if not is_back:  # a failure on the old link must not keep the new one unwired
                raise
            LOG.exception("Error occurred while processing extensions for port removal %s", name)
            yield _for_extensions(device, partial(self.policies.forget, port))
        self._untold.pop(device, None)
        if failure:
            raise failure

    def note_foreign_set_up(self, fetched: Iterable[Details], reports: Mapping[str, bool]) -> None:
        """Learn what a loop's own steps have done. `reports` tells which they reported up."""
        self.set_ups += 1
        for details in fetched:
            device = details["device"]
            self.ports.pop(device, None)
            if "port_id" in details:
                is_plugged = reports.get(device, not details["admin_state_up"])
                port = self.ports[device] = Port(details, is_plugged)
                port.reported = Report("ACTIVE" if port.is_up else "DOWN", time.time())
                self.segment_owners[segment_of(details)] = details["network_id"]
        if unplugged := {device: _NOT_PLUGGED for device, is_up in reports.items() if not is_up}:
            raise SomeFailedError(unplugged)

    def _note_active(self, each: Device) -> None:
        if each.life is Life.APPEARED or each.life.is_back:
            seconds = self._clock() - each.since
            self.time_to_active.add(seconds)
            name = printable(each.name)
            LOG.info("Device %s was reported up, %.1f s after it appeared", name, seconds)

    def _tell_of_update(self, device: str, details: Details) -> None:
        self._loop.ext_manager.handle_port(self._loop.context, details)
        self._publish("after_update", device, details)

    def _tell_of_removal(self, port: Details, answer: object) -> None:
        try:
            self._loop.ext_manager.delete_port(self._loop.context, port)
        finally:
            self._publish("after_delete", port["device"], answer)

    def _forget(self, device: str) -> str | None:
        """Return the id of its port."""
        self.ports.pop(device, None)
        self._listed.discard(device)
        return self._loop._clean_network_ports(device)

    def _publish(self, event: str, device: str, state: object) -> None:
        from neutron_lib.callbacks import events, registry, resources

        payload = events.DBEventPayload(self._loop.context, states=(state,), resource_id=device)
        registry.publish(resources.PORT_DEVICE, event, self._loop, payload=payload)


def _for_extensions(device: str, tell: Callable[[], None]) -> Call:
    """The trunk driver asks the server about each new port."""
    return Call(f"telling the extensions of device {printable(device)}", tell, is_local=True)


def segment_of(details: Details) -> tuple[Any, Any, Any]:
    return details.get("network_type"), details["physical_network"], details.get("segmentation_id")


def this_host() -> str:
    from oslo_config import cfg

    return str(cfg.CONF.host)

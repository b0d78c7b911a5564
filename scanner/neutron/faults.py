"""Decides whose fault a failure was: one device's, or an outage's."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from scanner.core.retry import Clock
from scanner.core.text import describe, listing, printable
from scanner.neutron.activity import Activity
from scanner.neutron.backlog import Backlog, Todo

LOG = logging.getLogger(__name__)

_NO_SUCH_DEVICE = "00:00:00:00:00:00"


class NotPluggedError(Exception):
    """The manager's `plug_interface` returned False, which is how it usually fails."""

    def __init__(self) -> None:
        super().__init__("plug_interface returned False; the agent's log says why")


class Failed(NamedTuple):
    """One step of a batch that did not work."""

    devices: set[Any]
    error: Exception | None  # None if Neutron has logged it and kept it to itself
    by_server: bool

    @property
    def cause(self) -> str:
        return describe(self.error) if self.error else "see the error in the agent's log"


class Faults:
    """A failed step counts against its device, unless it would have failed for any device.

    If the step was for several devices, they are taken in halves until the failing
    one is alone.
    """

    def __init__(self, loop: Any, backlog: Backlog, activity: Activity, clock: Clock) -> None:
        self._loop = loop
        self._backlog = backlog
        self._activity = activity
        self._clock = clock

    def settle(self, failures: list[Failed], lost_refilters: set[Any], any_worked: bool) -> bool:
        """Take the failures of one batch. Return False if they were an outage's."""
        if not failures:
            return True
        suspects = lost_refilters.union(*(failed.devices for failed in failures))
        all_are_parked = suspects <= self._backlog.ledger.parked().keys()
        if not suspects or (not any_worked and not all_are_parked and self._is_outage()):
            LOG.warning("Cannot process [%s]", listing(suspects), exc_info=failures[0].error)
            self._loop.sg_agent.devices_to_refilter |= lost_refilters
            return False
        for device in lost_refilters:
            self._backlog.add_update(device, Todo.FILTER)
        self._backlog.split(lost_refilters)
        for failed in failures:
            if len(failed.devices) == 1 and not lost_refilters:
                self._count(next(iter(failed.devices)), failed)
            else:
                several = listing(failed.devices | lost_refilters)
                LOG.warning("One of [%s] fails; taking them in halves: %s", several, failed.cause)
                self._backlog.split(failed.devices)
        return True

    def _count(self, device: Any, failed: Failed) -> None:
        was_parked = device in self._backlog.ledger.parked()
        attempt = self._backlog.fail(device, failed.cause, failed.by_server)
        LOG.log(
            logging.ERROR if attempt.parked and not was_parked else logging.WARNING,
            "Device %s: %s",
            printable(device),
            attempt.explain(self._clock()),
            exc_info=failed.error if attempt.attempts == 1 else None,
        )

    def _is_outage(self) -> bool:
        """Tell whether the server or the firewall fails even for a device that does not exist."""
        loop, devices = self._loop, [_NO_SUCH_DEVICE]
        try:
            with self._activity.doing("checking the server and the firewall"):
                # Not setup_port_filters, which would add rules for an unknown device.
                loop.sg_agent.remove_devices_filter(set(devices))
                loop.mgr.delete_arp_spoofing_protection(set(devices))
                loop.sg_plugin_rpc.security_group_info_for_devices(loop.context, devices)
                loop.plugin_rpc.get_devices_details_list(
                    loop.context, devices, loop.agent_id, host=this_host()
                )
        except Exception as error:
            LOG.warning("The server or the firewall fails for any device: %s", describe(error))
            return True
        return False


def is_from_server(error: Exception | None) -> bool:
    """Tell whether `error` is a failed RPC, whoever made the call."""
    # oslo.messaging rebuilds the server's own exceptions under names that end in "_Remote".
    return any(
        kind.__name__ == "MessagingException" or kind.__name__.endswith("_Remote")
        for kind in type(error).__mro__
    )


def having_old_rules(loop: Any, devices: Iterable[Any]) -> set[Any]:
    """Return those of `devices` that iptables has rules for, as from before a restart."""
    iptables = getattr(getattr(loop.sg_agent, "firewall", None), "iptables", None)
    if iptables is None:
        return set()
    return set(" ".join(iptables.get_rules_for_table("filter")).split()).intersection(devices)


def this_host() -> Any:
    from oslo_config import cfg

    return cfg.CONF.host

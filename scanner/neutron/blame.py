"""Tells one device's failure from an outage, which must park nobody."""

from __future__ import annotations

import logging
from typing import Any

from scanner.core.text import describe, printable
from scanner.neutron.backlog import Backlog

LOG = logging.getLogger(__name__)

_NO_SUCH_DEVICE = "00:00:00:00:00:00"
_MOST_IN_A_ROW = 3  # devices that the server may fail on before it is the server's fault


class OutageError(Exception):
    """The server fails for any device."""


class Blame:
    """Settles the outcome of each attempt with the backlog."""

    def __init__(self, agent: Any, backlog: Backlog) -> None:
        self._agent = agent
        self._backlog = backlog
        self._in_a_row = 0

    def acquit(self, device: Any) -> None:
        self._backlog.done(device)
        self._in_a_row = 0

    def charge(self, device: Any, error: Exception | None) -> None:
        ledger = self._backlog.ledger
        parked = self._backlog.fail(device, describe(error) if error else "see the error above")
        LOG.log(
            logging.ERROR if parked else logging.WARNING,
            "Device %s: %s",
            printable(device),
            ledger.explain(device),
            exc_info=error if ledger.failures[device].attempts == 1 else None,
        )

    def is_own_fault(self, devices: set[Any]) -> bool:
        """Tell whether the server and the firewall would work for other devices."""
        agent = self._agent
        try:
            # Not setup_port_filters, which would add rules for an unknown device.
            agent.sg_agent.remove_devices_filter({_NO_SUCH_DEVICE})
            agent.sg_plugin_rpc.security_group_info_for_devices(agent.context, [_NO_SUCH_DEVICE])
            agent.plugin_rpc.get_devices_details_list(
                agent.context, [_NO_SUCH_DEVICE], agent.agent_id, host=this_host()
            )
        except Exception as error:
            LOG.warning("The server or the firewall fails for any device: %s", describe(error))
            return False
        # Those calls only read, and a database may have stopped taking writes.
        if len(devices) == 1 and devices.isdisjoint(self._backlog.ledger.failures):
            self._in_a_row += 1
            return self._in_a_row <= _MOST_IN_A_ROW
        return True


def this_host() -> Any:
    from oslo_config import cfg

    return cfg.CONF.host


def is_messaging_error(error: Exception) -> bool:
    import oslo_messaging

    rebuilt_from_the_servers = type(error).__name__.endswith("_Remote")
    return rebuilt_from_the_servers or isinstance(error, oslo_messaging.MessagingException)

"""Tells where a failure came from: the server, the whole host, or one device."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from scanner.core.text import describe

LOG = logging.getLogger(__name__)

_NO_SUCH_DEVICE = "00:00:00:00:00:00"


class NotPluggedError(Exception):
    """The manager's `plug_interface` returned False, which is how it usually fails."""

    def __init__(self) -> None:
        super().__init__("plug_interface returned False; the agent's log says why")


def is_from_server(error: Exception | None) -> bool:
    """Tell whether `error` is a failed RPC, whoever made the call."""
    # oslo.messaging rebuilds the server's own exceptions under names that end in "_Remote".
    return any(
        kind.__name__ == "MessagingException" or kind.__name__.endswith("_Remote")
        for kind in type(error).__mro__
    )


def is_outage(loop: Any) -> bool:
    """Tell whether the server or the firewall fails even for a device that does not exist."""
    devices = [_NO_SUCH_DEVICE]
    try:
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


def having_old_rules(loop: Any, devices: Iterable[Any]) -> set[Any]:
    """Return those of `devices` that iptables has rules for, as from before a restart."""
    iptables = getattr(getattr(loop.sg_agent, "firewall", None), "iptables", None)
    if iptables is None:
        return set()
    return set(" ".join(iptables.get_rules_for_table("filter")).split()).intersection(devices)


def this_host() -> Any:
    from oslo_config import cfg

    return cfg.CONF.host

"""For an agent whose steps are not the ones that we know.

A subclass may override one, or a release or a distribution may have changed one. Then we call
those steps, with each batch whole, in place of our own.
"""

from __future__ import annotations

from typing import Any

from scanner.core.diff import DeviceInfo
from scanner.neutron.common.fingerprint import fingerprint
from scanner.neutron.common.interfaces import Details, Loop, Scan, Server
from scanner.neutron.common.jobs import ServerError
from scanner.neutron.firewall.groupagent import keeping_refilters

_LOOP_STEPS = (
    "process_network_devices",
    "treat_devices_added_updated",
    "_process_device_if_exists",
    "treat_devices_removed",
    "_ignore_missing_device_exceptions",
    "_update_network_ports",
)
_KNOWN_LOOPS = {2009370549}  # Neutron 20 to 29


class Witness:
    """Stands in for the loop's client of the server, and notes what the loop's own steps do."""

    def __init__(self, client: Server) -> None:
        self.fetched: list[Details] = []
        self.reports: dict[str, bool] = {}  # by device: whether it was reported up
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get_devices_details_list(self, *args: Any, **kwargs: Any) -> Any:
        self.fetched += (answer := self._client.get_devices_details_list(*args, **kwargs))
        return answer

    def update_device_up(self, context: object, device: str, *args: Any, **kwargs: Any) -> Any:
        self.reports[device] = True
        return self._client.update_device_up(context, device, *args, **kwargs)

    def update_device_down(self, context: object, device: str, *args: Any, **kwargs: Any) -> Any:
        self.reports[device] = False
        return self._client.update_device_down(context, device, *args, **kwargs)


def is_known_loop(loop: Loop) -> bool:
    return fingerprint(loop, _LOOP_STEPS) in _KNOWN_LOOPS


def process(loop: Loop, scan: Scan, **devices: set[str]) -> Witness:
    """Give the loop's own steps some of the `added`, `updated` and `removed` of `scan`."""
    info = DeviceInfo(scan, **{"added": set(), "updated": set(), "removed": set(), **devices})
    client = loop.plugin_rpc
    witness = loop.plugin_rpc = Witness(client)
    try:
        with keeping_refilters(loop.sg_agent):
            wants_sync = loop.process_network_devices(info)
    finally:
        loop.plugin_rpc = client
    if wants_sync:
        raise ServerError("see the error in the agent's log")
    return witness

"""Remembers which working ports have only had updates that take nothing away. No I/O.

Such a port loses nothing by waiting for a slow server.
"""

from __future__ import annotations

from scanner.core.ports import device_of
from scanner.neutron.common.interfaces import Arguments, Details
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.steps import Port, Report
from scanner.neutron.status import grants


class Updates:
    """Any thread."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        # By device: its last report when the update came, and whether all since were harmless.
        self._heard: dict[str, tuple[Report | None, bool]] = {}

    def hear(self, rpc: str, arguments: Arguments) -> None:
        ports = self._batches.steps.ports
        if rpc == "port_update":
            new = arguments.get("port") or {}
            for device in (device_of(new.get("id", "")), new.get("mac_address")):
                if device and (port := ports.get(device)):
                    self._note(device, port, self._takes_nothing(device, port, new))
        elif rpc == "network_update":  # its name, its MTU or its QoS policy
            network = (arguments.get("network") or {}).get("id")
            for device, port in ports.copy().items():
                if port.details["network_id"] == network:
                    self._note(device, port, True)
        if len(self._heard) > 2 * len(ports):
            self._heard = {d: heard for d, heard in self._heard.copy().items() if d in ports}

    def are_harmless(self, device: str, port: Port | None) -> bool:
        """Tell whether it works, and all that has come since its last report takes nothing away."""
        report, is_harmless = self._heard.get(device, (None, False))
        is_working = port and report and port.reported is report and report.status == "ACTIVE"
        return bool(is_working and is_harmless)

    def _note(self, device: str, port: Port, is_harmless: bool) -> None:
        report, were_harmless = self._heard.get(device, (None, True))
        self._heard[device] = (
            port.reported,
            is_harmless and (were_harmless or report is not port.reported),
        )

    def _takes_nothing(self, device: str, port: Port, new: Details) -> bool:
        firewall = self._batches.filters.firewall
        record = firewall.filtered_ports.get(device, {}) if firewall else {}
        try:
            return grants.of(port.details, record).is_within(grants.of(new, new))
        except (KeyError, TypeError):  # the message does not hold the whole port
            return False

"""Lets the stock linuxbridge manager reach the same rules and links with less work."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

from scanner.core.text import describe
from scanner.neutron.common.addresses import with_plain_pairs
from scanner.neutron.common.interfaces import Details
from scanner.neutron.firewall.ebtables import Change, Ebtables, empty_mac_chains_by_flushing

if TYPE_CHECKING:
    from neutron.plugins.ml2.drivers.linuxbridge.agent.linuxbridge_neutron_agent import (
        LinuxBridgeManager as _Base,
    )
else:
    _Base = object

LOG = logging.getLogger(__name__)


class LinuxBridgeMixin(_Base):  # type: ignore[misc]
    """Goes before `ScannerManagerMixin` and the stock manager."""

    __found_running: frozenset[str] = frozenset()  # at the start, so they may have rules

    @functools.cached_property
    def protected(self) -> dict[str, Details]:
        """By device, the details from which its anti-spoofing was last set."""
        return {}

    @functools.cached_property
    def ebtables(self) -> Ebtables:
        empty_mac_chains_by_flushing()
        return Ebtables()

    def run_ebtables(self, commands: list[list[str]]) -> None:
        self.ebtables.run(commands)

    def has_transactions(self) -> bool:
        return self.ebtables.can_transact()

    def try_to_protect_all(self, ports: Collection[Details]) -> bool:
        """Set several devices' anti-spoofing in one go, or change nothing and return False."""
        changes = {port["device"]: self.__protection(port["device"], port) for port in ports}
        seem_new = not any(d in self.protected or d in self.__found_running for d in changes)
        is_set = self.ebtables.try_at_once(changes, seem_new)
        self.protected.update({port["device"]: port for port in ports if is_set})
        return is_set

    def setup_arp_spoofing_protection(self, device: str, details: Details) -> None:
        self.ebtables.apply(self.__protection(device, details))
        self.protected[device] = details

    def __protection(self, device: str, details: Details) -> Change:
        """Return Neutron's call. ebtables refuses some spellings, and Neutron retries for ever."""
        stock = super().setup_arp_spoofing_protection
        return lambda: stock(device, with_plain_pairs(details))

    def delete_arp_spoofing_protection(self, devices: Collection[str]) -> None:
        stock = super().delete_arp_spoofing_protection
        for device in devices:
            self.protected.pop(device, None)
        self.ebtables.apply(lambda: stock(devices))

    def delete_unreferenced_arp_protection(self, current_devices: Collection[str]) -> None:
        stock = super().delete_unreferenced_arp_protection
        self.__found_running = frozenset(current_devices)
        self.ebtables.apply(lambda: stock(current_devices))

    def add_fdb_ip_entry(self, mac: str, ip: str, interface: str) -> None:
        """A refused IPv6 neighbour must not end the message, as it does under the stock agent."""
        try:
            super().add_fdb_ip_entry(mac, ip, interface)
        except Exception as error:
            if ":" not in ip:
                raise
            LOG.debug("%s takes no IPv6 neighbour: %s", interface, describe(error))

    def ensure_port_admin_state(self, tap_name: str, admin_state_up: bool) -> None:
        link = self.device_scanner.links_now([tap_name]).get(tap_name)
        if link is None or link.up != admin_state_up:
            super().ensure_port_admin_state(tap_name, admin_state_up)

"""Lets the stock linuxbridge manager reach the same rules and links with less work."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from scanner.neutron.ebtables import Ebtables

if TYPE_CHECKING:
    from neutron.plugins.ml2.drivers.linuxbridge.agent.linuxbridge_neutron_agent import (
        LinuxBridgeManager as _Base,
    )
else:
    _Base = object

Details = Mapping[str, Any]

# All that Neutron makes a device's anti-spoofing rules from.
_FIELDS = (
    "mac_address",
    "fixed_ips",
    "allowed_address_pairs",
    "port_security_enabled",
    "device_owner",
)


class _MadeFor(NamedTuple):
    """What a device's anti-spoofing rules were made for."""

    fields: list[Any]
    stamp: Any


class _State:
    def __init__(self) -> None:
        self.ebtables = Ebtables()
        self.made_for: dict[str, _MadeFor] = {}
        self.prepared: dict[str, Details] = {}  # whose rules were made ahead of their wiring


class LinuxBridgeMixin(_Base):  # type: ignore[misc]
    """Goes before `ScannerManagerMixin` and the stock manager."""

    @functools.cached_property
    def __state(self) -> _State:
        return _State()

    def prepare_anti_spoofing(self, all_details: Iterable[Details]) -> None:
        """Make several devices' rules in one go. If that fails, each makes its own later."""
        state = self.__state
        bound = {details["device"]: details for details in all_details if "port_id" in details}

        def set_up_all() -> None:
            for device, details in bound.items():
                self.__set_up(device, details, state.made_for.get(device))

        state.prepared = bound if len(bound) > 1 and state.ebtables.try_at_once(set_up_all) else {}
        for device in state.prepared:
            state.made_for.pop(device, None)

    def setup_arp_spoofing_protection(self, device: str, details: Details) -> None:
        state = self.__state
        old = state.made_for.pop(device, None)
        if state.prepared.pop(device, None) is not details:
            state.ebtables.apply(lambda: self.__set_up(device, details, old))
        state.made_for[device] = self.__made_for(device, details)

    def delete_arp_spoofing_protection(self, devices: Collection[str]) -> None:
        for device in devices:
            self.__state.made_for.pop(device, None)
        stock = super().delete_arp_spoofing_protection
        self.__state.ebtables.apply(lambda: stock(devices))

    def delete_unreferenced_arp_protection(self, current_devices: Collection[str]) -> None:
        stock = super().delete_unreferenced_arp_protection
        self.__state.ebtables.apply(lambda: stock(current_devices))

    def ensure_port_admin_state(self, tap_name: str, admin_state_up: bool) -> None:
        link = self.device_scanner.links_now([tap_name]).get(tap_name)
        if link is None or link.up != admin_state_up:
            super().ensure_port_admin_state(tap_name, admin_state_up)

    def _set_tap_mtu(self, tap_device_name: str, mtu: int) -> None:
        link = self.device_scanner.links_now([tap_device_name]).get(tap_device_name)
        if link is None or link.mtu != mtu:
            super()._set_tap_mtu(tap_device_name, mtu)

    def __set_up(self, device: str, details: Details, old: _MadeFor | None) -> None:
        """Leave the rules of a re-created tap as they are, where they are still right.

        Making them again would hang Neutron 21.0 with ebtables-nft. A port update or
        a sync of the same link still makes them anew, which repairs any damage.
        """
        new = self.__made_for(device, details)
        is_only_a_new_tap = old is not None and old.fields == new.fields and old.stamp != new.stamp
        if not (is_only_a_new_tap and _has_rules(device)):
            super().setup_arp_spoofing_protection(device, details)

    def __made_for(self, device: str, details: Details) -> _MadeFor:
        stamp = self.get_devices_modified_timestamps([device])[device]
        return _MadeFor([details.get(field) for field in _FIELDS], stamp)


def _has_rules(device: str) -> bool:
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    rules = arp_protect.ebtables(["-L", "PREROUTING"]).splitlines()
    has_mac_rule = f"-i {device} -j {arp_protect.MAC_CHAIN_PREFIX}{device}" in map(str.strip, rules)
    return has_mac_rule and bool(arp_protect.vif_jump_present(device, rules))

"""Leaves the anti-spoofing rules of a re-created tap as they are, where they are still right."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

# All that Neutron makes a device's rules from.
_FIELDS = (
    "mac_address",
    "fixed_ips",
    "allowed_address_pairs",
    "port_security_enabled",
    "device_owner",
)


class KeptAntiSpoofingMixin:
    """Goes before the linuxbridge manager.

    The rules outlast a tap that is away for a moment. Making them again would delay
    the new tap, and on Neutron 21.0 with ebtables-nft it would hang the agent.
    """

    get_devices_modified_timestamps: Any

    def setup_arp_spoofing_protection(self, device: str, details: Mapping[str, Any]) -> None:
        made_for = self.__dict__.setdefault("_scanner_anti_spoofing", {})
        fields = [details.get(field) for field in _FIELDS]
        stamp = self.get_devices_modified_timestamps([device])[device]
        old_fields, old_stamp = made_for.pop(device, (None, None))
        # A port update or a sync still makes them anew, which repairs any damage.
        is_only_a_new_tap = fields == old_fields and stamp != old_stamp
        if not (is_only_a_new_tap and _has_rules(device)):
            super().setup_arp_spoofing_protection(device, details)  # type: ignore[misc]
        made_for[device] = fields, stamp

    def delete_arp_spoofing_protection(self, devices: Collection[str]) -> None:
        for device in devices:
            self.__dict__.get("_scanner_anti_spoofing", {}).pop(device, None)
        super().delete_arp_spoofing_protection(devices)  # type: ignore[misc]


def _has_rules(device: str) -> bool:
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    rules = arp_protect.ebtables(["-L", "PREROUTING"]).splitlines()
    has_mac_rule = f"-i {device} -j {arp_protect.MAC_CHAIN_PREFIX}{device}" in map(str.strip, rules)
    return has_mac_rule and bool(arp_protect.vif_jump_present(device, rules))

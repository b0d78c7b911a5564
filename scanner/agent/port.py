"""A port: what the cloud bound to this host."""

from __future__ import annotations

import dataclasses
import re

from scanner.core.errors import ConfigError
from scanner.core.ports import bridge_of, device_of, normalize_id
from scanner.core.text import printable

_LINK_NAME = re.compile(r"[!-.0-9;-~]*")  # no space, "/" or ":"
_NOVAS_LONGEST_NAME = 14
# No driver has bound the first three, and the last two are plugged as a tap.
_OUR_VIF_TYPES = ("", "unbound", "binding_failed", "bridge", "tap")
BINDING_FIELDS = ("vif_type", "bridge_name", "driver")
_ID = re.compile(r"[A-Za-z0-9_.-]{1,255}")


@dataclasses.dataclass(frozen=True)
class Port:
    """The fields of a Neutron port that the agent acts on."""

    id: str
    network_id: str
    device_id: str = ""
    device_owner: str = ""
    admin_state_up: bool = True
    mtu: int | None = None  # None leaves the device's own
    # What the binding says, if anything.
    vif_type: str = ""
    bridge_name: str = ""  # an operator's bridge, in place of the network's own
    driver: str = ""  # the mechanism driver

    def __post_init__(self) -> None:
        for field in ("id", "network_id", "device_id", "device_owner", *BINDING_FIELDS):
            value = getattr(self, field)
            if not isinstance(value, str) or len(value) > 255:
                raise _wrong(field, value, "text of at most 255 characters")
            if field in ("id", "network_id") and not _ID.fullmatch(value):
                raise _wrong(field, value, 'letters, digits, "-", "_" and "."')
            object.__setattr__(self, field, normalize_id(value))
        if not self.other_back_end and not _LINK_NAME.fullmatch(self.bridge_name):
            raise _wrong("bridge_name", self.bridge_name, "a link's name")
        if not isinstance(self.admin_state_up, bool):
            raise _wrong("admin_state_up", self.admin_state_up, "true or false")
        if self.mtu is not None and not (isinstance(self.mtu, int) and 68 <= self.mtu < 2**31):
            raise _wrong("mtu", self.mtu, "a whole number, 68 or more")

    @property
    def device(self) -> str:
        return device_of(self.id)

    @property
    def bridge(self) -> str:
        # Nova cuts a name to one character less than the kernel allows.
        return self.bridge_name[:_NOVAS_LONGEST_NAME] or bridge_of(self.network_id)

    @property
    def is_on_operators_bridge(self) -> bool:
        return self.bridge != bridge_of(self.network_id)

    @property
    def other_back_end(self) -> str | None:
        """Name what has bound this port, unless the port is the agent's to wire."""
        if self.vif_type not in _OUR_VIF_TYPES:
            return f'vif_type "{self.vif_type}"'
        return f'driver "{self.driver}"' if self.driver not in ("", "linuxbridge") else None

    @property
    def hypervisor_attaches(self) -> bool:
        """Whether libvirt puts the device on its bridge. With "tap", Nova only makes it."""
        return self.is_compute and self.vif_type != "tap"

    @property
    def is_compute(self) -> bool:
        """Whether a hypervisor makes the device."""
        return self.device_owner.lower().startswith("compute:")

    @property
    def server_id(self) -> str | None:
        return self.device_id if self.is_compute and self.device_id else None


def check_no_clash(port: Port, other: Port | None) -> None:
    """Refuse `port` if `other`, which has its device's name, is another port."""
    if other is not None and other.id != port.id:
        raise ConfigError(f"ports {other.id} and {port.id} both map to the device {port.device}")


def _wrong(field: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(f'"{field}" must be {wanted}, not {printable(repr(value)[:60])}')

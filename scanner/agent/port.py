"""A port: what the cloud bound to this host."""

from __future__ import annotations

import dataclasses
import re

from scanner.core.errors import ConfigError
from scanner.core.ports import bridge_of, device_of, normalize_id
from scanner.core.text import printable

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

    def __post_init__(self) -> None:
        for field in ("id", "network_id", "device_id", "device_owner"):
            value = getattr(self, field)
            if not isinstance(value, str) or len(value) > 255:
                raise _wrong(field, value, "text of at most 255 characters")
            if field in ("id", "network_id") and not _ID.fullmatch(value):
                raise _wrong(field, value, 'letters, digits, "-", "_" and "."')
            object.__setattr__(self, field, normalize_id(value))
        if not isinstance(self.admin_state_up, bool):
            raise _wrong("admin_state_up", self.admin_state_up, "true or false")
        if self.mtu is not None and not (isinstance(self.mtu, int) and 68 <= self.mtu < 2**31):
            raise _wrong("mtu", self.mtu, "a whole number, 68 or more")

    @property
    def device(self) -> str:
        return device_of(self.id)

    @property
    def bridge(self) -> str:
        return bridge_of(self.network_id)

    @property
    def is_compute(self) -> bool:
        """Whether a hypervisor makes the device and attaches it."""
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

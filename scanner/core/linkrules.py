"""What the kernel lets a link be, for links that are not the kernel's. No I/O."""

from __future__ import annotations

import errno
import re

from scanner.core.errors import ConfigError, KernelError
from scanner.core.link import MAX_BRIDGE_PORTS, MAX_NAME_BYTES, Link, name_to_bytes

NO_MAC = "00:00:00:00:00:00"

_ETHERNET = ("tun", "veth", "bridge", "macvtap", "macvlan", "vxlan")
_MASTERS = ("bridge", "bond", "team", "vrf", "openvswitch")
_MOST = 2**31 - 1  # of a C int
_TAP_MTU, _ETHERNET_MTU = range(68, 65522), range(68, 65536)


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise ConfigError(f"a name is a string, not {name!r}")
    # To the kernel the byte A0 is a space, and "%" starts a pattern.
    is_legal = re.fullmatch(rb"[^/:%\s\xa0\0]+", spelled := name_to_bytes(name))
    if not is_legal or len(spelled) > MAX_NAME_BYTES or name in (".", "..", "all", "default"):
        raise KernelError(errno.EINVAL, f"no link can be called {name!r}")


def check_kind(kind: object) -> None:
    """A module may add any kind, and a physical NIC has None."""
    if kind == "tap":
        raise ConfigError('the kernel calls the kind of a tap "tun"')
    if kind is not None and not (isinstance(kind, str) and re.fullmatch("[a-z][a-z0-9_]*", kind)):
        raise ConfigError(f'a kind is a word such as "tun" or "veth", not {kind!r}')


def check_ifindex(ifindex: object) -> None:
    _check_number("ifindex", ifindex, range(1, _MOST + 1))


def check_mtu(mtu: object, kind: str | None) -> None:
    allowed = _TAP_MTU if kind == "tun" else _ETHERNET_MTU if kind in _ETHERNET else range(_MOST)
    _check_number("mtu", mtu, allowed)


def check_mac(mac: object, kind: str | None) -> None:
    if mac is None and (kind == "tun" or kind not in _ETHERNET):  # an IP tunnel has none
        return
    # Six bytes with the multicast bit clear. Other kinds have addresses of other lengths.
    form = ".[02468ace](:..){5}" if kind in _ETHERNET else "..(:..)+"
    if not isinstance(mac, str) or not re.fullmatch(form.replace(".", "[0-9a-f]"), mac.lower()):
        raise ConfigError(f'mac must be a unicast address such as "02:00:00:00:00:01", not {mac!r}')
    if mac == NO_MAC and kind in _ETHERNET:
        raise ConfigError("mac cannot be all zeros")


def check_master(link: Link, master: Link, ports: int) -> None:
    """Refuse to make `link` a port of `master`, which has `ports` already."""
    if master.kind not in _MASTERS:
        raise KernelError(errno.EOPNOTSUPP, f"{master.name!r} is no bridge, so it takes no ports")
    if link.ifindex in (master.ifindex, master.master) or link.kind == master.kind == "bridge":
        raise KernelError(errno.ELOOP, f"{link.name!r} cannot be a port of {master.name!r}")
    if master.kind == "bridge" and ports >= MAX_BRIDGE_PORTS:
        raise KernelError(errno.EXFULL, f"a bridge holds at most {MAX_BRIDGE_PORTS:,} ports")


def _check_number(field: str, value: object, allowed: range) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value not in allowed:
        raise ConfigError(f"{field} must be from {allowed[0]} to {allowed[-1]}, not {value!r}")

"""Keeps guests from reaching the host through the links that carry their traffic."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path

from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.netlink.namespace import Netns, inside

LOG = logging.getLogger(__name__)

_RANDOM_ADDRESS_MODES = ("2", "3")  # of addr_gen_mode


def close(name: str, netns: Netns, is_bridge: bool = False) -> None:
    """Turn IPv6 off on a link. A bridge also stops answering ARP for the host's other links."""
    for step in (_turn_ipv6_off, _limit_arp) if is_bridge else (_turn_ipv6_off,):
        try:
            with contextlib.suppress(FileNotFoundError):  # it is gone, or has no IPv6 at all
                inside(netns, functools.partial(step, name))
        except (OSError, ScannerError) as error:
            LOG.warning("Guests can reach this host on %s: %s", printable(name), describe(error))


def _turn_ipv6_off(name: str) -> None:
    if _read("ipv6", name, "disable_ipv6") != "0":
        return
    if _has_configured_address(name):  # which turning IPv6 off would remove
        LOG.warning("IPv6 stays on for %s, as it has an address", printable(name))
    else:
        _write("ipv6", name, "disable_ipv6", "1")


def _limit_arp(name: str) -> None:
    if _read("ipv4", name, "arp_ignore") == "0":
        _write("ipv4", name, "arp_ignore", "1")
        _write("ipv4", name, "arp_announce", "2")


def _has_configured_address(name: str) -> bool:
    """Tell whether the link has any IPv6 address but the link-local one that the kernel made."""
    table = Path("/proc/thread-self/net/if_inet6").read_text(errors="replace")
    addresses = [line[:32] for line in table.splitlines() if line.endswith(f" {name}")]
    if len(addresses) != 1 or not addresses[0].startswith("fe80"):
        return bool(addresses)
    is_made_from_a_mac = addresses[0][22:26] == "fffe"
    return not (is_made_from_a_mac or _read("ipv6", name, "addr_gen_mode") in _RANDOM_ADDRESS_MODES)


def _read(family: str, name: str, setting: str) -> str:
    with open(f"/proc/sys/net/{family}/conf/{name}/{setting}", "rb", buffering=0) as file:
        return file.read(16).decode().strip()


def _write(family: str, name: str, setting: str, value: str) -> None:
    with open(f"/proc/sys/net/{family}/conf/{name}/{setting}", "wb", buffering=0) as file:
        file.write(value.encode())

"""Finds ports by what a ticket has: an id, a tap, an address, a MAC or a server's id. No I/O."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import re
from collections.abc import Collection

from scanner.core.ports import device_of
from scanner.neutron.common.interfaces import Details, Record

_MAC = re.compile(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}")


def exact_names(details: Details, record: Record) -> set[str]:
    """Return a port's addresses and MACs, those of its address pairs, and its server's id."""
    pairs = details.get("allowed_address_pairs") or ()
    names = [details.get("mac_address"), record.get("device_id")]
    names += [each["ip_address"] for each in (*details.get("fixed_ips", ()), *pairs)]
    names += [pair["mac_address"] for pair in pairs]
    return {_plain(name) for name in names if name}


def words_for(
    words: Collection[str], port_id: str | None, device: str, tap: str, names: Collection[str]
) -> list[str]:
    """Return those of `words` that name the port. `names` are its `exact_names`."""

    def fits(word: str) -> bool:
        start = word.lower()
        # Until it has been fetched, only its name holds a part of its id.
        is_its_id = port_id.startswith(start) if port_id else device.startswith(device_of(start))
        return is_its_id or word == tap or _plain(word) == device or _plain(word) in names

    return [word for word in words if word and fits(word)]


@functools.lru_cache(maxsize=8192)
def _plain(name: str) -> str:
    """Return one spelling for each address and each MAC."""
    name = name.strip().lower()
    if _MAC.fullmatch(name):
        return name.replace("-", ":")
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(name)
        return str(network.network_address if network.num_addresses == 1 else network)
    return name

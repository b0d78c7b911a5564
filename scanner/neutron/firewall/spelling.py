"""Reads a rule of iptables or ebtables, so that Neutron's spelling and the kernel's are equal."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

Options = Mapping[str, str]  # by flag; a negated one is "! -i"
Key = frozenset[tuple[str, str]]

_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|\S+')
# Their options imply these, and the kernel adds or drops them as it likes.
_IMPLIED_MODULES = {
    *("tcp", "udp", "udplite", "sctp", "dccp", "icmp", "icmp6", "multiport"),
    *("comment", "state", "conntrack", "physdev", "set", "mac"),
}
_SAME_FLAGS = {
    "--dports": "--dport",
    "--sports": "--sport",
    "--ctstate": "--state",
    "--icmpv6-type": "--icmp-type",
}
_ANY = {
    **dict.fromkeys(("-s", "-d"), ("0.0.0.0/0", "::/0")),
    **dict.fromkeys(("--sport", "--dport"), ("0:65535",)),
    "-p": ("0",),
}
# iptables knows these without /etc/protocols.
_PROTOCOLS = {
    "all": 0,
    "icmp": 1,
    "tcp": 6,
    "udp": 17,
    "esp": 50,
    "ah": 51,
    "ipv6-icmp": 58,
    "icmpv6": 58,
    "sctp": 132,
    "mh": 135,
    "ipv6-mh": 135,
    "udplite": 136,
}


class Masked(NamedTuple):
    """The addresses that a rule matches."""

    size: int  # of an address, in bytes
    start: int
    mask: int

    def holds(self, packed: bytes) -> bool:
        return len(packed) == self.size and int.from_bytes(packed, "big") & self.mask == self.start

    @property
    def single(self) -> bytes | None:
        """The address, if it is only one."""
        is_single = self.mask == (1 << 8 * self.size) - 1
        return self.start.to_bytes(self.size, "big") if is_single else None


def is_same(one: str, other: str) -> bool:
    return one == other or options(one) == options(other)


def target(rule: str) -> str:
    """Return the verdict or the chain that `rule` leads to, or ""."""
    read = options(rule)
    return read.get("-j") or read.get("-g") or ""


@functools.lru_cache(maxsize=4096)
def options(rule: str) -> Options:
    """Return all that decides what `rule` does, which leaves out its comment."""
    found: list[tuple[str, list[str]]] = []
    words, is_negated = iter(_WORD.findall(rule)), False
    for word in words:
        if word == "--comment":
            next(words, None)
        elif word == "!":
            is_negated = True
        elif word.startswith("-"):
            found.append(("! " * is_negated + _SAME_FLAGS.get(word, word), []))
            is_negated = False
        elif found:
            flag, values = found[-1]
            found[-1] = "! " * is_negated + flag, [*values, word]  # ebtables says "-i ! tap0"
            is_negated = False
    read: dict[str, str] = {}
    for flag, values in found:
        value = _plain(flag, " ".join(values))
        if value not in (_IMPLIED_MODULES if flag == "-m" else _ANY.get(flag, ())):
            read[flag] = f"{read[flag]} {value}" if flag in read else value
    return read


def member(address: str) -> str:
    """Return `address` as ipset prints it. Most are single, and a large group is slow to parse."""
    single = address.removesuffix("/128" if ":" in address else "/32")
    if "/" not in single and not (":" in single and "." in single):
        return single
    network = ipaddress.ip_network(address, strict=False)
    return str(network.network_address if network.num_addresses == 1 else network)


def _plain(flag: str, value: str) -> str:
    with contextlib.suppress(ValueError, OSError):  # then the text itself must do
        if flag in ("-s", "-d", "--arp-ip-src"):
            return str(ipaddress.ip_network(value, strict=False))
        if flag in ("--mac-source", "--among-src"):
            macs = (mac.split(":") for mac in value.lower().strip(",").split(","))
            return ",".join(sorted(":".join(part.zfill(2) for part in mac) for mac in macs))
        if flag == "--icmp-type" and value.startswith("255"):
            return "any"
        if flag == "--state":
            return ",".join(sorted(value.split(",")))
        if flag == "-p" and not value.isdigit():
            return str(_PROTOCOLS[value] if value in _PROTOCOLS else socket.getprotobyname(value))
    return value


@functools.lru_cache(maxsize=4096)
def masked(addresses: str) -> Masked:
    """Read the value of -s or -d. Its mask may be any, such as 255.0.255.0."""
    address, _, mask = addresses.partition("/")
    start = ipaddress.ip_address(address)
    if not mask or mask.isdigit():
        bits = int(ipaddress.ip_interface(addresses).netmask)
    else:
        bits = int(ipaddress.ip_address(mask))
    return Masked(len(start.packed), int(start) & bits, bits)


def key_of(rule: str) -> Key:
    """Return a value that is the same for each spelling of `rule`."""
    return frozenset(options(rule).items())

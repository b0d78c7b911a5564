"""Writes the two nft tables of a trace. No I/O.

Every chain accepts, and no rule changes a packet. They only mark some of the port's packets, of
which the kernel then tells each rule that they match, in any nft table. The empty chains are there
to be passed, which shows how far a packet came.

No rule asks about connections: that would switch on their tracking for the bridges.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Collection, Iterable

from scanner.cli.trace.packets import WITH_PORTS
from scanner.cli.trace.port import Port
from scanner.core.errors import ScannerError
from scanner.core.text import printable

PREFIX = "l2-scanner-trace-"
FAMILIES = "bridge", "inet"
PICKED = {"picked_in": "in", "picked_out": "out"}  # the chains that mark a packet, with its way
LEASE = "lease"  # a set: once its element has expired, the tables do nothing
TRACED, SKIPPED, MISSED = "traced", "skipped", "missed"  # counters; a missed packet's flow was new

_FIRST, _LAST = -(2**31) + 1, 2**31 - 2  # br_netfilter takes packets away at the very last
_TAP = re.compile(r"[A-Za-z0-9_.-]{1,15}")
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")

# Each flow has a limit, so that a busy one leaves room for the others. So do the new flows between
# two addresses, which a port scan makes. And each way and kind of packet has two in all: one for
# new flows, and one for the rest.
_FLOW = "2/second burst 20 packets"
_PEERS = "3/second burst 40 packets"
_ALL = "10/second burst 100 packets"
_COPIES_PER_SECOND = 400  # the bridge copies a multicast to each port, and each copy is traced

_IP, _IP6 = "ip saddr . ip daddr . meta l4proto", "ip6 saddr . ip6 daddr . meta l4proto"
_ARP, _ETHER = "arp saddr ip . arp daddr ip", "ether saddr . ether daddr"
# For each kind: what tells its peers apart, and what tells their flows apart. Without ports, the
# place of the source port holds ICMP's type and code.
_KINDS = {
    "ports4": (_IP, "th dport"),
    "rest4": (_IP, "th sport"),
    "ports6": (_IP6, "th dport"),
    "rest6": (_IP6, "th sport"),
    "arp": (_ARP, "arp operation"),
    "other": (_ETHER, "meta protocol"),
}
_TYPES = {
    _IP: "ipv4_addr . ipv4_addr . inet_proto",
    _IP6: "ipv6_addr . ipv6_addr . inet_proto",
    _ARP: "ipv4_addr . ipv4_addr",
    _ETHER: "ether_addr . ether_addr",
    **dict.fromkeys(("th dport", "th sport"), "inet_service"),
    "arp operation": "arp_op",
    "meta protocol": "ether_type",
}


def tables(name: str, port: Port, others: Collection[int], seconds: int, is_owned: bool) -> str:
    """`others` are the ifindexes of the bridge's other ports, and `seconds` is the lease.

    The lease's set has `typeof`: if nft 1.1 wrote a plain `type`, an older nft would crash on it.
    """
    if not _TAP.fullmatch(port.tap):
        raise ScannerError(f'cannot trace a link with the name "{printable(port.tap)}"')
    flags = "flags owner" if is_owned else ""
    multicasts = max(1, _COPIES_PER_SECOND // (len(others) + 1))
    return f"""
    table bridge {name} {{
        {flags}
        set {LEASE} {{ typeof meta mark; flags timeout; elements = {{ 0 timeout {seconds}s }}; }}
        counter {TRACED} {{ }}
        counter {SKIPPED} {{ }}
        counter {MISSED} {{ }}
        chain miss {{ counter name {MISSED}; }}
        chain skip {{ counter name {SKIPPED}; }}
        {_way("in", multicasts, is_owned)}
        {_way("out", multicasts, is_owned)}
        {_entries(port, others)}
        chain input {{ type filter hook input priority {_FIRST}; }}
        chain postrouting {{ type filter hook postrouting priority {_LAST}; }}
    }}
    table inet {name} {{
        {flags}
        chain input {{ type filter hook input priority {_LAST}; }}
        chain postrouting {{ type filter hook postrouting priority {_LAST}; }}
    }}
    """


def _entries(port: Port, others: Collection[int]) -> str:
    """Take what is for the guest as it enters the bridge, or else once it is sent to the tap.

    Another network may have the same MAC or address, so it must come from this bridge.
    """
    macs = _one_of(mac for mac in port.macs if _MAC.fullmatch(mac))
    ipv4 = [each for each in port.networks() if isinstance(each, ipaddress.IPv4Network)]
    addresses, sources = _one_of(ipaddress.collapse_addresses(ipv4)), _one_of(others)
    early, late = [], []
    if macs and sources:
        early.append(f"ether daddr {macs} iif {sources} goto way_in")
        late.append(f"ether daddr {macs} iif {sources} return")
    if addresses and sources:
        early.append(f"meta protocol arp arp daddr ip {addresses} iif {sources} goto way_in")
        late.append(f"meta protocol arp arp daddr ip {addresses} iif {sources} return")
    if sources:  # a search for someone else
        late.append(f"meta protocol arp ether daddr ff:ff:ff:ff:ff:ff iif {sources} return")
    return f"""
        chain late {{ {"; ".join([*late, "goto way_in"])}; }}
        chain prerouting {{
            type filter hook prerouting priority {_FIRST}
            iifname "{port.tap}" goto way_out
            {"; ".join(early)}
        }}
        chain forward {{
            type filter hook forward priority {_FIRST}; oifname "{port.tap}" goto late
        }}
        chain output {{
            type filter hook output priority {_FIRST}; oifname "{port.tap}" goto way_in
        }}
    """


def _way(way: str, multicasts: int, is_owned: bool) -> str:
    """Sort packets by kind. A comparison with 0 fails only for a packet that is cut short.

    A packet's later fragments are left out: they have no ports, and share the first one's fate.
    """
    kinds = "\n".join(_kind(way, kind, multicasts) for kind in _KINDS)
    with_ports, has_expired = _one_of(WITH_PORTS), f"meta mark & 0 != @{LEASE} return"
    return f"""
        chain picked_{way} {{
            {has_expired}
            counter name {TRACED} meta nftrace set 1
        }}
        {kinds}
        chain {way}_4 {{
            ip frag-off & 0x1fff != 0 return
            th dport >= 0 meta l4proto {with_ports} goto {way}_ports4
            th dport >= 0 goto {way}_rest4
            goto {way}_other
        }}
        chain {way}_6 {{
            frag frag-off != 0 return
            th dport >= 0 meta l4proto {with_ports} goto {way}_ports6
            th dport >= 0 goto {way}_rest6
            goto {way}_other
        }}
        chain way_{way} {{
            {"" if is_owned else has_expired}
            meta protocol ip {_skip_if_busy(way, "ports4")}
            meta protocol ip6 {_skip_if_busy(way, "ports6")}
            meta protocol ip goto {way}_4
            meta protocol ip6 goto {way}_6
            meta protocol arp arp daddr ip >= 0.0.0.0 goto {way}_arp
            goto {way}_other
        }}
    """


def _kind(way: str, kind: str, multicasts: int) -> str:
    """A set gains an element only within a limit, so no flood can fill it."""
    name, (peers, more) = f"{way}_{kind}", _KINDS[kind]
    flow, types = f"{peers} . {more}", f"{_TYPES[peers]} . {_TYPES[more]}"
    kept = "flags dynamic, timeout; timeout 5s; size 4096;"
    too_many_copies = (
        f"meta pkttype {{ broadcast, multicast }} "
        f"limit rate over {multicasts}/second burst {max(multicasts, 10)} packets"
    )
    # On its way in, only ARP is taken before the bridge has copied it.
    is_copied = way == "out" or kind == "arp"
    return f"""
        set {name}_flows {{ type {types}; {kept} }}
        set {name}_peers {{ type {_TYPES[peers]}; {kept} }}
        chain {name}_first {{
            {f"{too_many_copies} goto miss" if is_copied else ""}
            limit rate over {_ALL} goto miss
            add @{name}_flows {{ {flow} limit rate over {_FLOW} }}
            goto picked_{way}
        }}
        chain {name}_new {{
            {peers} != @{name}_peers limit rate over {_ALL} goto miss
            update @{name}_peers {{ {peers} limit rate {_PEERS} }} goto {name}_first
            goto miss
        }}
        chain {name} {{
            {"" if kind.startswith("ports") else _skip_if_busy(way, kind)}
            {flow} != @{name}_flows goto {name}_new
            {f"{too_many_copies} goto skip" if is_copied else ""}
            limit rate over {_ALL} goto skip
            goto picked_{way}
        }}
    """


def _skip_if_busy(way: str, kind: str) -> str:
    """A flow's element holds its limit, and matches once that is exceeded.

    So a busy flow's packet costs one look-up, which for TCP and UDP comes before all else. Before
    Linux 5.7 the element always matches, and a flow is sampled each time that it has expired.
    """
    return f"{' . '.join(_KINDS[kind])} @{way}_{kind}_flows counter name {SKIPPED} return"


def _one_of(values: Iterable[object]) -> str:
    listed = ", ".join(map(str, values))
    return listed and f"{{ {listed} }}"

"""Leaves out those of Neutron's `conntrack -D` commands that could match no connection.

For each member that leaves a group, Neutron runs one for each port, address and direction, and
each walks the kernel's whole table. A revoked rule's commands wait behind them. We take all that
is waiting, look through the table once, and pass on to Neutron's own queue what may match.
"""

from __future__ import annotations

import logging
import queue
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from scanner.core.text import describe
from scanner.netlink.connections import ANY, find_pairs
from scanner.neutron.common import root
from scanner.neutron.common.interfaces import Conntrack, Record, Rule

LOG = logging.getLogger(__name__)

_WORTH_A_LOOK = 10  # commands; looking through the table takes as long as a few of them
_FAMILIES = {"ipv4": socket.AF_INET, "ipv6": socket.AF_INET6}


class CleanUp(NamedTuple):
    """The arguments of `IpConntrackManager._process`."""

    ports: list[Record]
    rule: Rule
    remote_ips: list[str]  # one, or none for any

    @property
    def family(self) -> str:
        return str(self.rule["ethertype"]).lower()

    def pairs(self, port: Record) -> Iterator[str]:
        """Yield the source and destination of what its commands for `port` could match."""
        remote = _single(self.remote_ips[0], self.family) if self.remote_ips else ANY
        for address in port.get("fixed_ips", ()):
            if (":" in address) == (self.family == "ipv6"):
                ends = remote, _single(address, self.family)
                yield " ".join(ends if self.rule.get("direction") == "ingress" else ends[::-1])


def sift_clean_ups(manager: Conntrack, note_pairs: Callable[[list[str]], None]) -> None:
    """Come between Neutron's `IpConntrackManager` and its queue, unless something has already.

    Neutron's clean-ups know only fixed addresses, so `note_pairs` gets the devices that have more.
    """
    if "_process" in vars(manager):
        return
    pass_on = manager._process
    waiting: queue.Queue[list[CleanUp]] = queue.Queue()

    def take(
        ports: Collection[Record], rule: Rule, remote_ips: Iterable[str] | None = None
    ) -> None:
        with_pairs = [port["device"] for port in ports if port.get("allowed_address_pairs")]
        note_pairs(with_pairs)
        remotes = [[address] for address in remote_ips or ()] or [[]]
        waiting.put([CleanUp(list(ports), rule, remote) for remote in remotes])

    def work() -> None:
        while True:
            clean_ups = waiting.get()
            while not waiting.empty():
                clean_ups += waiting.get()
            try:
                clean_ups = sift(clean_ups, _find_pairs)
            except Exception as error:
                LOG.warning("Connections are cut in the stock way: %s", describe(error))
            for clean_up in clean_ups:
                pass_on(*clean_up)

    threading.Thread(target=work, name="l2-scanner-conntrack", daemon=True).start()
    manager._process = take


def sift(clean_ups: list[CleanUp], find: Callable[[str, set[str]], list[str]]) -> list[CleanUp]:
    """Return `clean_ups` without the ports that have no connection for them to cut. No I/O.

    `find` gets a family and some pairs of addresses, and returns those that a connection has.
    """
    wanted: dict[str, set[str]] = {family: set() for family in _FAMILIES}
    for each in clean_ups:
        wanted[each.family].update(pair for port in each.ports for pair in each.pairs(port))
    for family, pairs in wanted.items():
        if len(pairs) > _WORTH_A_LOOK:
            pairs.intersection_update([*find(family, pairs), f"{ANY} {ANY}"])
    sifted = (
        each._replace(ports=[p for p in each.ports if wanted[each.family] & {*each.pairs(p)}])
        for each in clean_ups
    )
    return [each for each in sifted if each.ports]


def _find_pairs(family: str, pairs: set[str]) -> list[str]:
    return list(root.call(find_pairs, _FAMILIES[family], list(pairs)))


def _single(address: str, family: str) -> str:
    """Return one spelling of `address`. Anything but a single address may match any."""
    try:
        return socket.inet_ntop(_FAMILIES[family], socket.inet_pton(_FAMILIES[family], address))
    except OSError:
        return ANY


def note_failed_cuts(manager: Conntrack, review: Callable[[list[str]], None]) -> None:
    """Give `review` the devices of each `conntrack -D` that fails, which Neutron only logs."""
    stock = manager.execute

    def execute(command: list[object], **how: object) -> object:
        try:
            return stock(command, **how)
        except RuntimeError:
            ports = manager.filtered_ports.copy()
            review([d for d in ports if not set(command).isdisjoint(ports[d].get("fixed_ips", ()))])
            raise

    manager.execute = execute

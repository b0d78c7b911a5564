"""Runs one trace in the kernel: adds its tables, reads its events, and takes the tables away."""

from __future__ import annotations

import contextlib
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator

from scanner.cli.trace import flows, probe, programs
from scanner.cli.trace.fates import Fate, Judge
from scanner.cli.trace.journeys import SETTLE, Journey, Journeys
from scanner.cli.trace.port import Port
from scanner.cli.trace.rulebook import Rulebook
from scanner.core.errors import ScannerError
from scanner.core.text import describe
from scanner.netlink import traces

_SPARE_LEASE = 5  # seconds


class CannotTraceError(Exception):
    """This host's kernel or programs do not allow it."""


class Tracer(contextlib.ExitStack):
    """`ask_again` gets the port from the agent, whose rules may change during the trace."""

    def __init__(self, port: Port, seconds: float, ask_again: Callable[[], Port]) -> None:
        super().__init__()
        self.port = port
        self.name = probe.PREFIX + secrets.token_hex(4)
        self._ask_again = ask_again
        self._holes: set[str] = set()  # about which the agent has been asked
        self._journeys = Journeys(self.name)
        self._links = traces.links()
        _require_nft_tables()
        try:
            self._traces = self.enter_context(contextlib.closing(traces.Traces()))
            self._nft = self.enter_context(contextlib.closing(_open_nft()))
            self._add_tables(math.ceil(seconds) + _SPARE_LEASE)
        except BaseException as error:
            self.close()
            if isinstance(error, PermissionError):
                raise ScannerError("trace needs root, with CAP_NET_ADMIN") from None
            if isinstance(error, (RuntimeError, OSError)):
                raise CannotTraceError(f"nft cannot trace here ({describe(error)})") from None
            raise
        self._rulebook = Rulebook(self._traces, self._nft)

    @property
    def has_lost_events(self) -> bool:
        return self._journeys.has_lost_some

    def read(self, is_last: bool = False) -> Iterator[tuple[Journey, Fate]]:
        """Yield the packets whose fate is known by now."""
        now, batch = time.monotonic(), self._traces.read()
        for event in batch.events:
            self._journeys.take(event, time.monotonic())
        if batch.has_lost_some or (is_last and not batch.is_all):
            self._journeys.lose()
        elif not batch.is_all:
            return
        if ended := self._journeys.ended(math.inf if is_last else now):
            self._rulebook.refresh()
            used = {leg.goes_to for journey in ended for leg in journey.legs if leg.goes_to}
            if not used.issubset(self._links):
                self._links = {**self._links, **traces.links()}
        for journey in ended:
            if not flows.is_for_others(journey, self.port):
                yield journey, self._judge(journey)

    def stop(self) -> None:
        """Mark no more packets, and let those that are marked come to their end."""
        with contextlib.suppress(RuntimeError):  # someone has deleted a table without an owner
            self._nft.run(f"flush set bridge {self.name} {probe.LEASE}")
        time.sleep(SETTLE)

    def counts(self) -> dict[str, int]:
        """Return the probe's counters, or nothing if its table is gone."""
        with contextlib.suppress(RuntimeError):
            listing = self._nft.run(f"list counters table bridge {self.name}")
            found = re.findall(r"counter (\w+) \{\s*packets (\d+)", listing)
            return {name: int(packets) for name, packets in found}
        return {}

    def _judge(self, journey: Journey) -> Fate:
        fate = Judge(self.port, self._rulebook.text, self._links).fate(journey)
        if fate.cause == "hole" and fate.why not in self._holes:
            self._holes.add(fate.why)  # its rule may be one that Neutron has just added
            with contextlib.suppress(ScannerError):  # then what it said before must do
                self.port = self._ask_again()
            fate = Judge(self.port, self._rulebook.text, self._links).fate(journey)
        return fate

    def _add_tables(self, lease: int) -> None:
        links = self._links.values()
        bridge = next((link.master for link in links if link.name == self.port.tap), None)
        others = [
            link.ifindex
            for link in links
            if bridge and link.master == bridge and link.name != self.port.tap
        ]
        try:
            self._nft.run(probe.tables(self.name, self.port, others, lease, is_owned=True))
        except RuntimeError:  # an owner needs Linux 5.13 and nft 0.9.9
            self._delete_expired_tables()
            self._nft.run(probe.tables(self.name, self.port, others, lease, is_owned=False))
            self.callback(self._delete, self.name)

    def _delete_expired_tables(self) -> None:
        tables = self._nft.run("list tables bridge")
        for name in re.findall(rf"^table bridge ({probe.PREFIX}[0-9a-f]+)$", tables, re.M):
            with contextlib.suppress(RuntimeError):
                if "elements" not in self._nft.run(f"list set bridge {name} {probe.LEASE}"):
                    self._delete(name)

    def _delete(self, name: str) -> None:
        for family in probe.FAMILIES:
            with contextlib.suppress(RuntimeError):
                self._nft.run(f"delete table {family} {name}")


def _require_nft_tables() -> None:
    for program in ("iptables", "ebtables"):
        with contextlib.suppress(RuntimeError, OSError):  # then Neutron has no rules there
            if "nf_tables" not in programs.run([program, "-V"]):
                raise CannotTraceError(f"{program} uses the legacy tables, which cannot be traced")


def _open_nft() -> programs.Nft:
    try:
        return programs.Nft()
    except OSError:
        raise CannotTraceError("a trace needs libnftables, from the package nftables") from None

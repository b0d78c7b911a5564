"""The command: finds the port, watches it in the best way that the host allows, and prints."""

from __future__ import annotations

import argparse
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from scanner.cli import neutronstatus
from scanner.cli.terminal import table
from scanner.cli.trace import advice, flows, probe, programs
from scanner.cli.trace.fates import DROPPED
from scanner.cli.trace.flows import Flows, Row
from scanner.cli.trace.port import Port
from scanner.cli.trace.tracer import CannotTraceError, Tracer
from scanner.config.loading import Config
from scanner.core.errors import ScannerError
from scanner.core.text import listing, printable
from scanner.netlink import traces
from scanner.neutron.firewall import counters

Report = dict[str, Any]
Say = Callable[[str], None]

_READ_EVERY = 0.1  # seconds
_LONGEST = 86400  # seconds, since what a trace adds to the kernel must expire
_COUNTED_WAYS = {"ingress": "in", "invalid": None}  # all else is on its way out


def trace(config: Config, args: argparse.Namespace) -> int:
    if os.geteuid():
        raise ScannerError("trace needs root")
    port = _find(config, args.port)
    say: Say = (lambda line: None) if args.json else (lambda line: print(line, flush=True))
    seconds = min(args.seconds or _LONGEST, _LONGEST)
    report = watch(port, seconds, lambda: _find(config, port.tap), say)
    print(json.dumps(report, indent=2) if args.json else "\n".join(for_people(report)))
    return 0


def watch(port: Port, seconds: float, ask_again: Callable[[], Port], say: Say) -> Report:
    """`say` is given each line that should be shown at once."""
    link = next((link for link in traces.links().values() if link.name == port.tap), None)
    if link is None:
        raise ScannerError(f"there is no link {printable(port.tap)} in this network namespace")
    report: Report = {"port_id": port.id, "tap": port.tap, "method": None, "seconds": 0}
    report.update(packets=None, sampled=False, flows=[], notes=[], advice=[])
    if link.kind == "macvtap":
        report["notes"] = [
            "This is a macvtap port. Its packets pass no bridge and no firewall on this host, so "
            f"there are no filters to trace. To see them: tcpdump -eni {port.tap}"
        ]
    else:
        timer = _Timer(seconds)
        try:
            with Tracer(port, seconds, ask_again) as tracer:
                say(f"Tracing {_title(port, seconds)}")
                report.update(_by_tracing(tracer, timer, say))
        except CannotTraceError as error:
            report.update(_by_counting(port, timer, str(error), say))
        report["seconds"] = round(timer.watched, 1)
    if port.trouble:
        report["notes"].append(f"The agent says of this port: {port.trouble}")
    return report


def for_people(report: Report) -> Iterator[str]:
    if rows := report["flows"]:
        names = "way", "flow", "packets", "verdict", "why"
        yield ""
        yield table([name.upper() for name in names], ([row[n] for n in names] for row in rows))
    if report["method"]:
        yield ""
    yield from map(printable, report["notes"])
    yield from (f"Next: {printable(line)}" for line in report["advice"])


class _Timer:
    """Ticks until the time is up, or Ctrl-C or SIGTERM comes."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.watched = 0.0
        self._is_stopped = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)

    def __iter__(self) -> Iterator[None]:
        began = time.monotonic()
        while self.watched < self.seconds and not self._is_stopped:
            time.sleep(_READ_EVERY)
            yield
            self.watched = time.monotonic() - began

    def _stop(self, number: int, _: object) -> None:
        self._is_stopped = True
        signal.signal(number, signal.SIG_DFL)  # so that a second one ends even a stuck write


def _by_tracing(tracer: Tracer, timer: _Timer, say: Say) -> Report:
    found = Flows()

    def read(is_last: bool) -> None:
        for journey, fate in tracer.read(is_last):
            if flow := found.add(journey, fate):
                row = flows.as_row(flow)
                say(printable(f"{row['way']:3}  {row['verdict']:7}  {row['flow']}: {row['why']}"))

    for _ in timer:
        read(is_last=False)
    tracer.stop()
    read(is_last=True)
    counts = tracer.counts()
    has_missed_flows = bool(counts.get(probe.MISSED) or tracer.has_lost_events)
    is_sampled = bool(has_missed_flows or counts.get(probe.SKIPPED) or found.left_out)
    rows, seen = found.rows(time.monotonic(), is_sampled), sum(counts.values())
    traced, dropped = sum(r["packets"] for r in rows), sum(r["verdict"] == DROPPED for r in rows)
    unanswered = sum(row["cause"] == "unanswered" for row in rows)
    fates = f"{dropped} of them dropped" + f" and {unanswered} unanswered" * bool(unanswered)
    notes = [f"In {timer.watched:.0f} s: {_count(len(rows), 'flow')}, {fates}."]
    if is_sampled:
        rest = "Some flows are missing." if has_missed_flows or found.left_out else ""
        notes.append(
            f"This is a sample: the counts are of {traced:,} out of {seen or traced:,} packets. "
            f"{rest or 'Each flow is in it.'}"
        )
    if not counts:
        notes.append("Another program has deleted the trace's table, so it ended early.")
    lines = advice.after_trace(rows, tracer.port, is_complete=bool(counts) and not has_missed_flows)
    report = {"method": "trace", "packets": seen, "sampled": is_sampled, "flows": rows}
    return {**report, "notes": notes, "advice": lines}


def _by_counting(port: Port, timer: _Timer, reason: str, say: Say) -> Report:
    before = counters.dropped(port.chains, programs.run)
    if not before:
        raise ScannerError(f"{reason}, and the port has no drop counters that can be read")
    say(f"Counting the drops of {_title(port, timer.seconds)}")
    for _ in timer:
        pass
    rows: list[Row] = []
    for cause, count in counters.dropped(port.chains, programs.run).items():
        was = before.get(cause, 0)
        if grown := count - was if count >= was else count:  # a rule that is new starts at 0
            row = {"way": _COUNTED_WAYS.get(cause, "out"), "flow": None, "packets": grown}
            rows.append({**row, "verdict": DROPPED, "cause": cause, "why": counters.CAUSES[cause]})
    notes = [
        f"The port's drop counters are all that can be seen here: {reason}. They show no flows, "
        "no packets that pass, and no other program's rules."
    ]
    lines = advice.for_causes(rows, port)
    if not rows:
        notes.append(f"None of them grew in {timer.watched:.0f} s.")
        lines.append(f"See whether packets come at all: tcpdump -eni {port.tap}")
    return {"method": "counters", "flows": rows, "notes": notes, "advice": lines}


def _find(config: Config, word: str) -> Port:
    rows = neutronstatus.find_ports(config, [word])
    if len(rows) > 1:
        ports = listing(row["port_id"] or row["tap"] for row in rows)
        raise ScannerError(f"{printable(word)} names several ports, so give one of these: {ports}")
    if "guards" not in rows[0]:
        raise ScannerError("the running agent is older than this command; restart it")
    return Port.from_row(rows[0])


def _title(port: Port, seconds: float) -> str:
    addresses = listing(port.addresses, 4) or "no address"
    how_long = f"for {seconds:g} s" if seconds < _LONGEST else "until Ctrl-C, or for a day"
    return printable(f"the port {port.id} ({port.tap}, {addresses}) {how_long}.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"

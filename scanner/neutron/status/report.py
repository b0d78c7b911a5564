"""Puts together what `status` shows, from the agent's memory.

It runs on the socket's own thread, beside a loop that may be busy or hung. So it takes no lock,
logs nothing, and copies whatever it goes through.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from scanner import __version__
from scanner.core.retry import Clock
from scanner.neutron.common.interfaces import Record, StockLoop
from scanner.neutron.pipeline.backlog import FEW, Backlog, Waiting
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.steps import Port, this_host
from scanner.neutron.pipeline.table import Step
from scanner.neutron.status import details, lookup, rules, serverport
from scanner.neutron.status.checks.checker import Checker
from scanner.neutron.status.checks.finding import Fails, Finding
from scanner.neutron.status.explain import PATIENCE, explain
from scanner.neutron.status.health import Health
from scanner.neutron.status.inquiry import Inquiry
from scanner.neutron.status.updates import Updates
from scanner.neutron.upkeep import Upkeep

Row = dict[str, Any]

_NETWORK_FIELDS = "network_id", "network_type", "physical_network", "segmentation_id", "mtu"


class Reporter:
    def __init__(
        self,
        loop: StockLoop,
        backlog: Backlog,
        batches: Batches,
        upkeep: Upkeep,
        checker: Checker,
        health: Health,
        clock: Clock,
    ) -> None:
        self.looked_at = clock()
        self.updates = Updates(batches)
        self._loop = loop
        self._backlog = backlog
        self._batches = batches
        self._upkeep = upkeep
        self._checker = checker
        self._health = health
        self._clock = clock
        self._host = this_host()
        self._deleted: set[str] = set()  # port ids, as a port's view has learnt from the server

    def is_in_a_burst(self) -> bool:
        is_before_the_first_scan = not (self._batches.devices or self._loop.iter_num)
        return is_before_the_first_scan or len(list(self._backlog)) > FEW

    def findings(self) -> list[Finding]:
        """Return the comparison's and the checks', but for those whose taps have all gone."""
        compared = [
            Finding(d.subject, str(d), d.taps, Fails.NOTHING if d.is_notice else Fails.HOST)
            for d in self._upkeep.standing()
        ]
        devices = set(self._batches.devices)
        checked = self._checker.findings()
        return compared + [f for f in checked if not f.taps or not devices.isdisjoint(f.taps)]

    def why_unsound(self, waiting: Mapping[str, Waiting], findings: list[Finding]) -> str | None:
        costly, server = self._costly(waiting), self._health.server()
        late = sorted(d for d, each in costly.items() if each.failure or each.seconds >= PATIENCE)
        # A slow server does harm only if something waits for it that may have to be closed.
        does_harm = bool(costly or self._batches.running[Step.REFRESH] or self._is_refresh_due())
        stuck = self._health.stuck(counting_calls=does_harm)
        troubled = self._rows(late[:1], waiting, [], None)
        reasons = [
            (does_harm or not server["is_only_slow"]) and server["why"],
            stuck and f"the agent has been stuck {stuck}",
            *(finding.what for finding in findings if finding.fails is Fails.HOST),
            *(f"{row['tap']}: {row['why']}" for row in troubled),
            not self._loop.iter_num and "the agent has not been through all its ports yet",
            not self._checker.has_run and "the agent has not been through all its checks yet",
        ]
        return next((str(reason) for reason in reasons if reason), None)

    def pulse(self) -> Row:
        """Return only whether the loop runs."""
        return {"agent": self._loop.agent_binary, "hung": self._health.hung()}

    def inquiry(self, asked: Collection[str]) -> Inquiry:
        """Return what is to be read anew about the ports that the words in `asked` name."""
        rows = self._rows(self._devices({}), {}, [], None)
        named = self._named(rows, asked, None)
        chains = {row["device"]: self._guards(row["device"])["chains"] for row, _ in named}
        unknown = set(asked).difference(*(words for row, words in named if row["port_id"]))
        return Inquiry(chains, unknown, {row["device"]: row["port_id"] for row in rows})

    def report(self, asked: Collection[str] = (), inquiry: Inquiry | None = None) -> Row:
        """With `asked`, `ports` has only the ports that those words name, in detail."""
        upkeep, waiting, findings = self._upkeep, self._backlog.waiting(), self.findings()
        if inquiry:
            findings += self._take(inquiry)
        rows = self._rows(self._devices(waiting), waiting, findings, inquiry)
        report = {
            **self.pulse(),
            "host": self._host,
            "version": __version__,
            "pid": os.getpid(),
            "age": round(self._clock() - self.looked_at, 1),
            "stuck": self._health.stuck(),
            "server": self._health.server(),
            "waiting": dict(collections.Counter(each.what for each in waiting.values())),
            "longest_wait": round(max((each.seconds for each in waiting.values()), default=0), 1),
            "repair": upkeep.repairs.is_on,
            "differences": _listed(findings, Fails.HOST),
            "notices": _listed(findings, Fails.NOTHING),
            "unread": self._checker.unread,
            "repairs": upkeep.repairs.counts.copy(),
            "last_repairs": [repair._asdict() for repair in upkeep.repairs.latest.copy()],
            "catch_ups": upkeep.catch_up.count,
            "time_to_active": self._batches.time_to_active.report(),
            "states": dict(collections.Counter(row["state"] for row in rows)),
            "why": self.why_unsound(waiting, findings),
        }
        if inquiry:
            report["elsewhere"] = {
                word: ports[0].why_not_here() or f"its port is {ports[0].status} on this host"
                for word, ports in inquiry.by_word.items()
                if ports
            }
            rows = [
                self._in_detail(row, words, waiting.get(row["device"]), findings, inquiry)
                for row, words in self._named(rows, asked, inquiry)
            ]
        return {**report, "ports": rows}

    def _is_refresh_due(self) -> bool:
        return bool(self._loop.sg_agent.devices_to_refilter or self._batches.filters.to_reread)

    def _costly(self, waiting: Mapping[str, Waiting]) -> dict[str, Waiting]:
        """Leave out the working ports whose updates take nothing away."""
        ports = self._batches.steps.ports
        return {
            device: each
            for device, each in waiting.items()
            if each.failure or not self.updates.are_harmless(device, ports.get(device))
        }

    def _take(self, inquiry: Inquiry) -> list[Finding]:
        """A deleted port stays so, and the host's view may as well know it."""
        ports = self._batches.steps.ports.copy()
        ids = {port.details["port_id"] for port in ports.values()}
        self._deleted = (self._deleted | inquiry.deleted) & ids
        # The answer may be older than a report that was made meanwhile.
        reports = {d: ports[d].reported for d in inquiry.ports if d in ports}
        quiet = [d for d, report in reports.items() if report and report.at <= inquiry.began]
        return self._checker.against({d: port for d in quiet if (port := inquiry.ports[d])})

    def _devices(self, waiting: Collection[str]) -> list[str]:
        return sorted({*self._batches.devices, *waiting})

    def _record(self, device: str) -> Record:
        firewall = self._batches.filters.firewall
        if not firewall:
            return {}
        return firewall.filtered_ports.get(device) or firewall.unfiltered_ports.get(device) or {}

    def _rows(
        self,
        devices: Sequence[str],
        waiting: Mapping[str, Waiting],
        findings: list[Finding],
        inquiry: Inquiry | None,
    ) -> list[Row]:
        host, costly = self._upkeep.survey.host, self._costly(waiting) if devices else {}
        affecting = collections.defaultdict(list)
        for finding in findings:
            for tap in finding.taps:
                affecting[tap].append(finding)
        rows = []
        for device in devices:
            port, link = self._batches.steps.ports.get(device), host and host.links.get(device)
            is_held, theirs = device in self._upkeep.catch_up.held, None
            unbound = self._why_unbound(device, port, inquiry)
            verdict = explain(port, costly.get(device), affecting[device], is_held, unbound)
            if not port and inquiry:
                theirs = inquiry.ports.get(device)
            known_id = theirs.id if theirs else self._record(device).get("id")
            port_id = port.details["port_id"] if port else known_id
            name = link.name if link else device
            rows.append({"port_id": port_id, "device": device, "tap": name, **verdict._asdict()})
        return rows

    def _why_unbound(self, device: str, port: Port | None, inquiry: Inquiry | None) -> str | None:
        here = f"this agent's host is {self._host}"
        if port and port.details["port_id"] in self._deleted:
            return "the server has deleted its port"
        if inquiry and (theirs := inquiry.ports.get(device)):
            # The server gives a router's port to any host that asks.
            if port and not theirs.is_guests and not port.is_given_up:
                return None
            if why := theirs.why_not_here():
                return why
            if not port or port.is_given_up:
                return "its port has been bound here since this agent was last told; update it"
        if port:
            given_up = f"the server has deleted its port, or bound it to another host; {here}"
            return given_up if port.is_given_up else None
        if inquiry and device in inquiry.ports:
            return "the server has no VM's port for it"
        last = serverport.from_record(self._record(device), self._host)
        unknown = f"the server has bound no port for it to this host; {here}; name it to see why"
        return (last and last.why_not_here()) or unknown

    def _named(
        self, rows: list[Row], asked: Collection[str], inquiry: Inquiry | None
    ) -> list[tuple[Row, list[str]]]:
        found = []
        for row in rows:
            device, port = row["device"], self._batches.steps.ports.get(row["device"])
            names = lookup.exact_names(port.details if port else {}, self._record(device))
            if inquiry:
                names |= inquiry.words_of(row["port_id"])
            if words := lookup.words_for(asked, row["port_id"], device, row["tap"], names):
                found.append((row, words))
        return found

    def _guards(self, device: str) -> Row:
        port, protected = self._batches.steps.ports.get(device), self._protected(device)
        firewall = self._batches.filters.firewall
        return rules.of_port(device, firewall, port.details if port else None, bool(protected))

    def _protected(self, device: str) -> Any:
        return vars(self._loop.mgr).get("protected", {}).get(device)

    def _in_detail(
        self,
        row: Row,
        words: list[str],
        waiting: Waiting | None,
        findings: list[Finding],
        inquiry: Inquiry,
    ) -> Row:
        device, host, steps = row["device"], self._upkeep.survey.host, self._batches.steps
        port, theirs = steps.ports.get(device), inquiry.ports.get(device)
        known, own = port.details if port else {}, [f for f in findings if device in f.taps]
        networks = [*self._checker.segments, *self._upkeep.survey.networks]
        network = next((network for network in networks if device in network.taps), None)
        notices = [finding.what for finding in own if finding.fails is Fails.NOTHING]
        if waiting and waiting.seconds >= PATIENCE and row["state"] == "active":
            notices.append(f"an update that takes nothing away has waited {waiting.seconds:.0f} s")
        return {
            **row,
            "named_by": words,
            "network": port and {name: known.get(name) for name in _NETWORK_FIELDS},
            "path": details.path(device, network, host) if host else [],
            "filters": details.filters(device, self._batches.filters.firewall),
            "guards": self._guards(device),
            "dropped": inquiry.dropped.get(device),
            "anti_spoofing": details.anti_spoofing(self._protected(device)),
            "limits": details.limits(steps.policies.of(known) if port else None),
            "reported": port and port.reported and port.reported._asdict(),
            "server": {"status": theirs and theirs.status, "why": inquiry.why_unread(device)},
            "differences": [finding.what for finding in own if finding.fails is not Fails.NOTHING],
            "notices": notices,
        }


def _listed(findings: list[Finding], fails: Fails) -> list[Row]:
    return [
        {"check": f.check or None, "subject": f.subject, "what": f.what, "ports": len(f.taps)}
        for f in findings
        if f.fails is fails
    ]

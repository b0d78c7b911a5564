"""`status` on a Neutron host."""

from __future__ import annotations

import argparse
import collections
import json
import os
import re
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from scanner import control
from scanner.cli import textfile
from scanner.cli.terminal import table
from scanner.config.loading import Config
from scanner.config.statepath import state_path
from scanner.control import NEUTRON_SOCKETS, Message, NoAgentError
from scanner.core.errors import ScannerError
from scanner.core.text import describe, listing, printable

_PATIENCE = 3.0  # seconds
_MOST_ROWS = 20
_MOST_DIFFERENCES = 10


def sockets(folder: Path) -> list[Path]:
    """Return one for each agent that has run there."""
    try:
        return sorted(
            folder / name for name in os.listdir(folder) if fnmatch(name, NEUTRON_SOCKETS)
        )
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        cause = f"cannot look for Neutron's agent in {printable(folder)}: {describe(error)}"
        raise ScannerError(f"{cause}; run this as root, or as the agent's user") from None


def status(folder: Path, args: argparse.Namespace) -> int:
    agents, errors = _ask_all(folder, args.ports)
    ports = [row for agent in agents for row in agent.pop("ports")]
    ports.sort(key=lambda row: (not row["is_hosts_fault"], not row["why"]))
    if agents:
        errors += _unclear_words(args.ports, ports)
    reasons = [*errors, *(agent["why"] for agent in agents)]
    if args.ports:  # a port works on while the server is away, but a hung agent knows nothing
        stuck = [agent["why"] for agent in agents if agent["stuck"]]
        reasons = [*errors, *stuck, *(r["why"] and f"{r['tap']}: {r['why']}" for r in ports)]
    why = next(filter(None, reasons), None)
    if args.prometheus:
        print(textfile.render(agents, stopped=len(errors)), end="")
        return int(bool(args.check and why))
    if args.json:
        print(
            json.dumps({"why": why, "errors": errors, "agents": agents, "ports": ports}, indent=2)
        )
    elif args.check:
        print(verdict(why))
    else:
        print("\n".join(_for_people(agents, ports, errors, bool(args.ports))))
    return int(bool(why if args.check else errors))


def find_ports(config: Config, words: list[str]) -> list[Message]:
    """Return the detailed row of each port that `words` name, or raise a `ScannerError`.

    One word can name several: a server's id, or an address that two networks have.
    """
    agents, errors = _ask_all(state_path(config.defaults), words)
    ports = [row for agent in agents for row in agent["ports"]]
    if unclear := list(_unclear_words(words, ports)):
        raise ScannerError([*errors, *unclear][0])
    return ports


def verdict(why: str | None) -> str:
    return f"not sound: {printable(why)}" if why else "sound"


def _ask_all(folder: Path, ports: list[str]) -> tuple[list[Message], list[str]]:
    agents, errors = [], []
    for path in (paths := sockets(folder)):
        try:
            question = {"ask": "status", "ports": ports}
            agents.append(control.ask(path, question, _PATIENCE, printable(path)))
        except NoAgentError as error:
            errors.append(f"{error}: it is stopped or still starting, or runs the stock loop")
        except ScannerError as error:
            errors.append(str(error))
    if not paths:
        where = f"with the state_path {printable(folder)}"
        errors.append(f"no agent has run on l2-scanner {where}, or it is still starting")
    return agents, errors


def _unclear_words(words: list[str], ports: list[Message]) -> Iterator[str]:
    for word in words:
        found = [row["port_id"] or row["tap"] for row in ports if word in row["named_by"]]
        if not found:
            yield f"no tap on this host is for {printable(word)}; is its VM running, and here?"
        elif len(found) > 1 and any(name.startswith(word.lower()) for name in found):
            yield f"{printable(word)} starts the id of several ports: {listing(found, 3)}"


def _for_people(
    agents: list[Message], ports: list[Message], errors: list[str], is_detailed: bool
) -> Iterator[str]:
    yield from (f"error: {printable(error)}" for error in errors)
    if is_detailed:
        for agent in agents:
            if agent["stuck"] or agent["server"]["why"]:
                yield f"warning: {printable(agent['why'])}"
        yield from ["\n\n".join(map(_port, ports[:_MOST_ROWS]))] if ports else []
        return
    # Ports with one cause stand once, so that a second cause is not pushed off the screen.
    by_cause: dict[str, list[Message]] = collections.defaultdict(list)
    for row in (row for row in ports if row["why"]):
        by_cause[re.sub(r"\d+ s\b", "", row["why"])].append(row)
    rows = [
        (
            first["port_id"],
            first["tap"] + f" and {len(more)} more" * bool(more),
            first["state"],
            first["why"],
        )
        for first, *more in by_cause.values()
    ]
    in_table = {row[-1] for row in rows[:_MOST_ROWS]}
    yield from ["\n\n".join(_host(agent, in_table) for agent in agents)] if agents else []
    if rows:
        yield ""
        yield table(("PORT", "TAP", "STATE", "WHY"), rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS or any(len(same) > 1 for same in by_cause.values()):
        yield "Name a port to see it alone; --json lists them all."


def _host(agent: Message, in_table: set[str]) -> str:
    server, states = agent["server"], sorted(agent["states"].items())
    answered = server["answered_ago"]
    waits = ", ".join(f"{count} for {what}" for what, count in agent["waiting"].items())
    program = f"{agent['agent']} on {agent['host']}, pid {agent['pid']}"
    fields = [
        ("agent", f"{program}, l2-scanner {agent['version']}"),
        ("health", f"NOT SOUND: {agent['why']}" if agent["why"] else "sound"),
        (
            "server",
            server["why"]
            or ("not asked yet" if answered is None else f"answered {answered:.0f} s ago"),
        ),
        ("ports", ", ".join(f"{count} {state}" for state, count in states) or "none"),
        (
            "waiting",
            f"{waits}; the longest for {agent['longest_wait']:.0f} s" if waits else "nothing",
        ),
        (
            "repair",
            f"{'on' if agent['repair'] else 'OFF'}; {sum(agent['repairs'].values())} so far",
        ),
    ]
    if agent["age"] > 2:
        fields.append(("note", "the agent is busy, so this is as of its last look at the host"))
    differences = [each for each in agent["differences"] if each["what"] not in in_table]
    fields += [
        ("wrong", f"{d['what']} ({_ports(d['ports'])})") for d in differences[:_MOST_DIFFERENCES]
    ]
    if len(differences) > _MOST_DIFFERENCES:
        fields.append(("wrong", f"and {len(differences) - _MOST_DIFFERENCES} more"))
    fields += [
        ("repaired", f"{_time(r['at'])}, on finding: {r['what']}")
        for r in reversed(agent["last_repairs"])
    ]
    return _fields(fields)


def _port(row: Message) -> str:
    fields = [("port", row["port_id"] or "not known yet")]
    fields.append(("state", f"{row['state']}: {row['why']}" if row["why"] else row["state"]))
    fields += [("also", what) for what in row["differences"] if what not in row["why"]]
    if network := row["network"]:
        segment = (
            network[name] for name in ("network_type", "physical_network", "segmentation_id")
        )
        kind = " ".join(str(part) for part in segment if part)
        fields.append(("network", f"{network['network_id']}, {kind}, MTU {network['mtu']}"))
    fields += [
        (name.replace("_", "-"), row[name]) for name in ("filters", "anti_spoofing", "limits")
    ]
    reported = row["reported"]
    fields.append(
        (
            "reported",
            f"{reported['status']} at {_time(reported['at'])}" if reported else "nothing yet",
        )
    )
    hops = [(h["role"], _hop_name(h), h["state"], h["mtu"], h["master"]) for h in row["path"]]
    return f"{_fields(fields)}\n\n{table(('PATH', 'LINK', 'STATE', 'MTU', 'ON'), hops)}"


def _hop_name(hop: Message) -> Any:
    tunnel = hop["tunnel"]
    if not tunnel:
        return hop["name"]
    return f"{hop['name']} (from {tunnel['local_ip'] or 'any address'}, UDP {tunnel['udp_port']})"


def _fields(fields: list[tuple[str, str]]) -> str:
    (name, text), *rest = fields
    return table((f"{name}:", printable(text)), ((f"{name}:", text) for name, text in rest))


def _ports(count: int) -> str:
    return f"{count} port{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))

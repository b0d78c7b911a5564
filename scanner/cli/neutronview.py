"""What `status` shows people on a Neutron host."""

from __future__ import annotations

import collections
import re
import time
from collections.abc import Iterator
from typing import Any

from scanner.cli.terminal import table
from scanner.control import Message
from scanner.core.text import printable

_MOST_ROWS = 20
_MOST_DIFFERENCES = 10
_MOST_RULES = 30
_UNCHECKED = "guests, DHCP, routers, switches and other hosts"


def for_people(
    agents: list[Message], ports: list[Message], errors: list[str], is_detailed: bool
) -> Iterator[str]:
    yield from (f"error: {printable(error)}" for error in errors)
    if is_detailed:
        for agent in agents:
            if agent["stuck"] or agent["server"]["why"]:
                yield f"warning: {printable(agent['why'] or agent['server']['why'])}"
        unchecked = _unchecked(agents)
        yield from (
            ["\n\n".join(_port(row, unchecked) for row in ports[:_MOST_ROWS])] if ports else []
        )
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
        ("ports", ", ".join(_count(*each) for each in states) or "none"),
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
    fields += [("notice", each["what"]) for each in agent.get("notices", ())[:_MOST_DIFFERENCES]]
    fields += [
        ("repaired", f"{_time(r['at'])}, on finding: {r['what']}")
        for r in reversed(agent["last_repairs"])
    ]
    unchecked = f"{_unchecked([agent])}; the server's record of a port, unless you name one"
    return _fields([*fields, ("not checked", unchecked)])


def _count(state: str, count: int) -> str:
    return f"{count} {state}" + " (reported up)" * (state == "active")


def _unchecked(agents: list[Message]) -> str:
    return "; ".join([_UNCHECKED, *(what for agent in agents for what in agent.get("unread", ()))])


def _port(row: Message, unchecked: str) -> str:
    fields = [("port", row["port_id"] or "not known yet")]
    fields.append(("state", f"{row['state']}: {row['why']}" if row["why"] else row["state"]))
    fields += [("also", what) for what in row["differences"] if what not in (row["why"] or "")]
    fields += [("notice", what) for what in row.get("notices", ())]
    if network := row["network"]:
        segment = (
            network[name] for name in ("network_type", "physical_network", "segmentation_id")
        )
        kind = " ".join(str(part) for part in segment if part)
        fields.append(("network", f"{network['network_id']}, {kind}, MTU {network['mtu']}"))
    fields += [("filters", row["filters"]), *_rules(row)]
    fields += [("anti-spoofing", row["anti_spoofing"]), *_dropped(row), ("limits", row["limits"])]
    reported, server = row["reported"], row.get("server", {})
    way = "up" if reported and reported["status"] == "ACTIVE" else "down"
    fields.append(("reported", f"{way} at {_time(reported['at'])}" if reported else "nothing yet"))
    if server:
        unread = server["why"] and f"not known: {server['why']}"
        fields.append(("on the server", server["status"] or unread or "it has no such port"))
    fields.append(("not checked", unchecked))
    hops = [(h["role"], _hop_name(h), h["state"], h["mtu"], h["master"]) for h in row["path"]]
    return f"{_fields(fields)}\n\n{table(('PATH', 'LINK', 'STATE', 'MTU', 'ON'), hops)}"


def _rules(row: Message) -> Iterator[tuple[str, str]]:
    rules = [rule for rule in row.get("guards", {}).get("rules", ()) if rule["group"]]
    for rule in rules[:_MOST_RULES]:
        yield "rule", f"{rule['text']} (group {rule['group'][:8]})"
    if len(rules) > _MOST_RULES:
        yield "rule", f"and {len(rules) - _MOST_RULES} more; --json lists them all"


def _dropped(row: Message) -> Iterator[tuple[str, str]]:
    if not row.get("guards", {}).get("chains"):
        return
    counts = row["dropped"]
    if not counts or ("ingress" in row["guards"]["chains"] and "ingress" not in counts):
        yield "dropped", "not known: the kernel's counts could not be read, or not in time"
    elif not any(each["packets"] for each in counts.values()):
        yield "dropped", "nothing since its rules were written"
    else:
        for cause in sorted(counts, key=lambda cause: cause == "ingress"):  # which always grows
            if packets := counts[cause]["packets"]:
                yield "dropped", f"{packets} packet{'s' * (packets != 1)}: {counts[cause]['why']}"
        yield "", "That is since its rules were written. A trace shows what is dropped now."


def _hop_name(hop: Message) -> Any:
    tunnel = hop["tunnel"]
    if not tunnel:
        return hop["name"]
    return f"{hop['name']} (from {tunnel['local_ip'] or 'any address'}, UDP {tunnel['udp_port']})"


def _fields(fields: list[tuple[str, str]]) -> str:
    first, *rest = ((name and f"{name}:", printable(text)) for name, text in fields)
    return table(first, rest)


def _ports(count: int) -> str:
    return f"{count} port{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))

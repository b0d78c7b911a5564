"""`status` on a Neutron host."""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from scanner import control
from scanner.cli import neutronview, statusflags, textfile
from scanner.config.statepath import state_path
from scanner.control import NEUTRON_SOCKETS, Message, NoAgentError
from scanner.core.errors import ScannerError
from scanner.core.text import describe, listing, printable

if TYPE_CHECKING:
    from scanner.config.loading import Config

_ATTEMPTS = 5
# All in seconds.
_PATIENCE = 4.0  # the agent takes two at most
_PULSE_PATIENCE = 10.0  # a health check that fails may have the agent killed
_LOOK_PATIENCE = 20.0  # for a loop that is in a long step
_ASK_EVERY = 0.5
_FRESH = 2.0  # an older look at the host is not one that was made for us


class _Answer(NamedTuple):
    why: str | None  # it fails
    errors: list[str]
    agents: list[Message]
    ports: list[Message]

    @property
    def is_fresh(self) -> bool:
        return all(agent.get("age", 0) <= _FRESH for agent in self.agents)

    @property
    def is_unproven(self) -> bool:
        """Tell whether it passes on an old look, with no burst of ports to explain that."""
        return not self.why and any(agent.get("is_behind") for agent in self.agents)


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
    statusflags.check(args)
    why, errors, agents, ports = answer = _await_answer(folder, args)
    if args.alive:
        print(f"not alive: {printable(why)}" if why else "alive")
        return int(bool(why))
    if args.prometheus:
        print(textfile.render(agents, stopped=len(errors)), end="")
        return int(bool(args.check and why))
    if args.json:
        print(json.dumps(answer._asdict(), indent=2))
    elif args.check:
        print(verdict(why))
    else:
        print("\n".join(neutronview.for_people(agents, ports, errors, bool(args.ports))))
    return int(bool(why if args.check else errors))


def _await_answer(folder: Path, args: argparse.Namespace) -> _Answer:
    began, wait = time.monotonic(), args.wait or 0
    while True:
        answer = _pulse(folder) if args.alive else _look(folder, args.ports)
        waited = time.monotonic() - began
        if args.check and answer.is_unproven:
            if waited >= max(wait, _LOOK_PATIENCE):
                why = f"the agent has been too busy to look at the host for {waited:.0f} s"
                return answer._replace(why=why)
        elif (answer.is_fresh and not answer.why) or waited >= wait:
            return answer
        time.sleep(_ASK_EVERY)


def _pulse(folder: Path) -> _Answer:
    agents, errors = _ask_all(folder, {"pulse": True}, _PULSE_PATIENCE)
    hung = [f"{each['agent']} has been stuck {each['hung']}" for each in agents if each.get("hung")]
    return _Answer(next(iter([*errors, *hung]), None), errors, agents, [])


def _look(folder: Path, words: list[str]) -> _Answer:
    agents, errors = _ask_all(folder, {"ports": words}, _PATIENCE)
    ports = [row for agent in agents for row in agent.pop("ports")]
    ports.sort(key=lambda row: (not row["is_hosts_fault"], not row["why"]))
    if agents:
        errors += _unclear_words(words, ports, agents)
    reasons = [*errors, *(agent["why"] for agent in agents)]
    if words:  # a port works on while the server is away, but a hung agent knows nothing
        stuck = [agent["why"] for agent in agents if agent["stuck"]]
        reasons = [*errors, *stuck, *(r["why"] and f"{r['tap']}: {r['why']}" for r in ports)]
    return _Answer(next(filter(None, reasons), None), errors, agents, ports)


def find_ports(config: Config, words: list[str]) -> list[Message]:
    """Return the detailed row of each port that `words` name, or raise a `ScannerError`.

    One word can name several: a server's id, or an address that two networks have.
    """
    agents, errors = _ask_all(state_path(config.defaults), {"ports": words}, _PATIENCE)
    ports = [row for agent in agents for row in agent["ports"]]
    if unclear := list(_unclear_words(words, ports, agents)):
        raise ScannerError([*errors, *unclear][0])
    return ports


def verdict(why: str | None) -> str:
    return f"not sound: {printable(why)}" if why else "sound"


def _ask_all(folder: Path, question: Message, patience: float) -> tuple[list[Message], list[str]]:
    agents, errors = [], []
    for path in (paths := sockets(folder)):
        try:
            agents.append(_ask(path, {"ask": "status", **question}, patience))
        except NoAgentError as error:
            errors.append(f"{error}: it is stopped or still starting, or runs the stock loop")
        except ScannerError as error:
            errors.append(str(error))
    if not paths:
        where = f"in the state_path {printable(folder)}"
        errors.append(f"no agent answers {where}: it runs the stock loop, or is still starting")
    return agents, errors


def _ask(path: Path, question: Message, patience: float) -> Message:
    """An agent that has too many clients drops one."""
    for _ in range(_ATTEMPTS):
        try:
            return control.ask(path, question, patience, printable(path))
        except NoAgentError:
            if not control.is_listening(path):
                raise
    raise ScannerError(f"the agent on {printable(path)} has too many questions at once")


def _unclear_words(words: list[str], ports: list[Message], agents: list[Message]) -> Iterator[str]:
    elsewhere = {w: why for agent in agents for w, why in agent.get("elsewhere", {}).items()}
    for word in words:
        found = [row["port_id"] or row["tap"] for row in ports if word in row["named_by"]]
        if not found:
            why = elsewhere.get(word, "is its VM running, and here?")
            yield f"no tap on this host is for {printable(word)}; {why}"
        elif len(found) > 1 and any(name.startswith(word.lower()) for name in found):
            yield f"{printable(word)} starts the id of several ports: {listing(found, 3)}"

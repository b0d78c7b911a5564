"""Tells whether a chain surely drops some packets, from the few things known of them. No I/O.

It is no interpreter. A match that it does not know makes a rule a maybe, and once a rule may have
let the packets go, nothing is certain any more.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Mapping
from typing import NamedTuple, Optional

from scanner.neutron.firewall.spelling import Options
from scanner.neutron.status.checks.rulesets import Table

Test = Callable[[str], Optional[bool]]  # of one value in a rule; None is a maybe
Packets = Mapping[str, Test]  # by flag

_DROPS = "DROP", "REJECT"
_GOES_ON = {"", "CONTINUE", "LOG", "NFLOG", "TRACE", "AUDIT", "MARK", "CONNMARK", "DSCP", "TCPMSS"}
_GOES_ON |= {"CHECKSUM", "CT", "NOTRACK"}
_NO_MATCHES = {"-j", "-g", "--reject-with"}
_MOST_RULES = 100_000  # for one round; a tenth of a second or two
_UNSURE = "", ""


class Drop(NamedTuple):
    chain: str
    rule: str  # empty for the chain's policy


class Walker:
    def __init__(self) -> None:
        self._rules_left = _MOST_RULES

    @property
    def has_given_up(self) -> bool:
        return self._rules_left < 0

    def sure_drop(self, table: Table, chain: str, packets: Packets) -> Drop | None:
        end = self._end(table, chain, packets, ())
        return Drop(*end) if end and end != _UNSURE else None

    def _end(
        self, table: Table, name: str, packets: Packets, callers: tuple[str, ...]
    ) -> tuple[str, str] | None:
        """Return where all the packets that got here are dropped, or None if they may return."""
        chain, may_have_returned = table.chains[name], False
        for rule in chain.rules:
            self._rules_left -= 1
            if self.has_given_up:
                return _UNSURE
            target = rule.options.get("-j") or rule.options.get("-g") or ""
            if target in _GOES_ON or (is_sure := _matches(rule.options, packets)) is False:
                continue
            end: tuple[str, str] | None = _UNSURE
            if target in _DROPS:
                end = name, rule.text
            elif target in table.chains and target not in callers:
                end = self._end(table, target, packets, (*callers, name))
            leaves = target == "RETURN" or ("-g" in rule.options and end is None)
            if leaves and is_sure:
                return self._policy(table, name) if chain.hook else None
            if end == _UNSURE and not leaves:
                return _UNSURE
            if leaves and chain.policy != "RETURN":
                return _UNSURE
            may_have_returned |= leaves
            if end and is_sure:
                return None if may_have_returned else end
        return self._policy(table, name)

    @staticmethod
    def _policy(table: Table, name: str) -> tuple[str, str] | None:
        return {"DROP": (name, ""), "RETURN": None}.get(table.chains[name].policy, _UNSURE)


def can_drop(table: Table) -> bool:
    return any(
        chain.policy == "DROP" or any(rule.options.get("-j") in _DROPS for rule in chain.rules)
        for chain in table.chains.values()
    )


def _matches(rule: Options, packets: Packets) -> bool | None:
    result: bool | None = True
    for flag, values in rule.items():
        if flag not in _NO_MATCHES:
            test = packets.get(flag.removeprefix("! "))
            answers = {test(value) for value in values.split(",")} if test else {None}
            if True not in answers and None in answers:
                result = None
            elif (True in answers) == flag.startswith("! "):
                return False
    return result


def is_link(name: str) -> Test:
    return lambda value: name.startswith(value[:-1]) if value[-1:] in "+*" else value == name


def is_address(address: str) -> Test:
    def test(value: str) -> bool | None:
        try:
            return ipaddress.ip_address(address) in ipaddress.ip_network(value, strict=False)
        except ValueError:  # a range, or a mask with gaps
            return None

    return test


def is_mac(mac: str) -> Test:
    def test(value: str) -> bool | None:
        parts = value.lower().split(":")
        return ":".join(p.zfill(2) for p in parts) == mac.lower() if len(parts) == 6 else None

    return test


def is_port(port: int) -> Test:
    def test(value: str) -> bool | None:
        ends = value.replace("-", ":").split(":")
        return int(ends[0]) <= port <= int(ends[-1]) if all(map(str.isdigit, ends)) else None

    return test


def is_new(state: str) -> bool | None:
    return {"NEW": True, "UNTRACKED": None}.get(state.upper(), False)

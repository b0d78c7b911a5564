"""Reads the rules that other programs have in the host's firewall, all in iptables' words."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from scanner.core.text import describe
from scanner.neutron.common import root
from scanner.neutron.firewall.saved import UNPRINTED, as_saved, neutrons_prefixes, split_tables
from scanner.neutron.firewall.spelling import Options, options

_FAMILIES = {"iptables": "ip", "ip6tables": "ip6", "ebtables": "bridge"}
_THEIR_TABLES = "raw", "mangle", "nat", "filter", "security", "broute"  # of those programs
_HOOKS = "PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"
_TRACES = "l2-scanner-trace-"  # how the names of its tables start
_LONGEST_LISTING = 3  # seconds
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)  # nft reads its arguments as commands

_VALUE = r'(\{[^}]*\}|"[^"]*"|[^\s!@]\S*)(?= |$)'
_NFT_MATCHES = [
    (re.compile(rf"(?:^| )(?:{words}) (!= )?{_VALUE}"), flag)
    for words, flag in (
        ("iifname|iif", "-i"),
        ("oifname|oif", "-o"),
        ("(?:ip6?|ether) saddr", "-s"),
        ("(?:ip6?|ether) daddr", "-d"),
        ("meta l4proto|ip protocol|ip6 nexthdr", "-p"),
        ("(?:udp|th) dport", "--dport"),
        ("ct state|ct status(?= dnat)", "--state"),
    )
]
_NFT_NOISE = re.compile(r'comment ".*"$|\bcounter\b|\blog\b(?: (?:prefix "[^"]*"|level \w+))*')
_NFT_VERDICT = re.compile(r"(?:^| )(?:(accept|drop|return)|(reject).*|(jump|goto) (\S+))$")
_NFT_NAMELESS_CHAIN = re.compile(r"(?:jump|goto) \{\n.*?^\t\t\}", re.M | re.S)
_NFT_FAMILY = re.compile(r"(?:^| )(ip6?) (?:[sd]addr|protocol|nexthdr) ")  # which they imply
_NFT_NOT_UDP = re.compile(r"(?:^| )(tcp|icmp|icmpv6|sctp) (?:[sd]port|type|flags) ")


class Rule(NamedTuple):
    text: str
    options: Options


class Chain(NamedTuple):
    rules: list[Rule]
    policy: str = "RETURN"
    hook: str | None = None  # in lower case, if packets start here


class Table(NamedTuple):
    name: str  # for people
    family: str  # as nft has them
    chains: dict[str, Chain]
    above_neutrons: int | None = None  # the rules in FORWARD before its jump, if it has that


@dataclasses.dataclass
class Rulesets:
    tables: list[Table] = dataclasses.field(default_factory=list)
    unread: list[str] = dataclasses.field(default_factory=list)  # what, and why
    has_failed: bool = False  # in a way that may pass


def read_nft(programs: Collection[str]) -> Rulesets:
    """Read all that is in nft. `programs` are those that keep their tables there."""
    found = Rulesets()
    for program in sorted(programs):
        with _noting(found, f"the tables of {program}"):
            command = "ebtables-nft-save" if program == "ebtables" else f"{program}-save"
            saved = root.execute([command], seconds=_LONGEST_LISTING)
            found.tables += parse_saved(saved, program, _FAMILIES[program])
            for name in UNPRINTED.findall(saved):
                found.unread.append(f"the {name} table of {program} (only nft can show it)")
    with _noting(found, "nft's own tables"):
        _read_own_tables(found, {_FAMILIES[program] for program in programs})
    return found


def read_legacy(with_nft: Collection[str], has_bridge_filter: bool) -> Rulesets:
    """Read the legacy tables. The kernel runs both kinds, whichever Neutron uses."""
    found = Rulesets()
    for program in ("iptables", "ip6tables"):
        name, what = program + "-legacy" * (program in with_nft), f"the tables of {program}"
        # A host that uses nft need not have the other programs.
        with _noting(Rulesets() if program in with_nft else found, what):
            found.tables += parse_saved(root.execute([f"{name}-save"]), name, _FAMILIES[program])
    tables = ["nat", "filter"] if has_bridge_filter else ["nat"]  # a listing would load its module
    for table in [] if "ebtables" in with_nft else tables:
        with _noting(found, f"the {table} table of ebtables"):
            listed = root.execute(["ebtables", "-t", table, "--concurrent", "-L"])
            found.tables += parse_saved(as_saved(listed, table), "ebtables", "bridge")
    return found


@contextlib.contextmanager
def _noting(found: Rulesets, what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        found.unread.append(f"{what} (the program is not installed)")
    except (RuntimeError, OSError) as error:
        found.unread.append(f"{what} ({describe(error)})")
        found.has_failed = True


def _read_own_tables(found: Rulesets, saved_families: Collection[str]) -> None:
    """Neutron's tables are large and have been read, so only the others are listed."""
    for family, name, body in _nft_tables(root.execute(["nft", "list", "chains"])):
        is_saved = family in saved_families and name in _THEIR_TABLES
        hooked = {c for c, chain in parse_nft(body).items() if chain.hook}
        if name.startswith(_TRACES) or not hooked - set(_HOOKS if is_saved else ()):
            continue
        title = f"the nft table {family} {name}"
        with _noting(found, title):
            if not _PLAIN_NAME.fullmatch(name):
                raise RuntimeError("its name is not safe to pass to nft")
            listed = root.execute(["nft", "--stateless", "--terse", "list", "table", family, name])
            for *_, whole in _nft_tables(listed):
                chains = parse_nft(whole)
                for hook in _HOOKS if is_saved else ():
                    chains.pop(hook, None)
                if not re.search(r"^\tflags .*dormant", whole, re.M):
                    found.tables.append(Table(title, family, chains))


def _nft_tables(text: str) -> list[tuple[str, str, str]]:
    return re.findall(r"^table (\w+) (.*?) \{[^\n]*\n(.*?)^\}", text, re.M | re.S)


def parse_nft(table: str) -> dict[str, Chain]:
    chains = {}
    for name, body in re.findall(r"^\tchain (\S+) \{[^\n]*\n(.*?)^\t\}", table, re.M | re.S):
        lines = [line.strip() for line in _NFT_NAMELESS_CHAIN.sub("jump ?", body).splitlines()]
        heads = [line for line in lines if re.match(r"type \w+ hook |comment \"", line)]
        rules = [Rule(line, _from_nft(line)) for line in lines if line and line not in heads]
        head = re.search(r"type \w+ hook (\w+) .*policy (\w+);", " ".join(heads))
        chains[name] = Chain(rules, head[2].upper(), head[1]) if head else Chain(rules)
    return chains


def _from_nft(rule: str) -> Options:
    """Whatever it does not know is kept under "?", which makes a rule only a maybe."""
    rest, found = " ".join(_NFT_NOISE.sub("", rule).split()), {}
    if verdict := _NFT_VERDICT.search(rest):
        rest = rest[: verdict.start()]
        flag = "-g" if verdict[3] == "goto" else "-j"
        found[flag] = verdict[4] or (verdict[1] or verdict[2]).upper()
    elif re.search(r"\b(vmap|queue|[sd]nat|redirect|masquerade|fwd|tproxy)\b", rest):
        found["-j"] = "?"
    if family := _NFT_FAMILY.search(rest):
        found["--family"] = family[1]
    if other := _NFT_NOT_UDP.search(rest):
        found["-p"] = other[1]
    elif re.search(r"(?:^| )udp dport", rest):
        found["-p"] = "17"
    for pattern, flag in _NFT_MATCHES:
        if (match := pattern.search(rest)) and match[2] != "vmap":
            values = re.findall(r'[^\s,"{}]+', match[2])
            found["! " * bool(match[1]) + flag] = ",".join(values)
            rest = rest[: match.start()] + rest[match.end() :]
    return {**found, "?": rest} if rest.strip() else found


def parse_saved(text: str, program: str, family: str) -> Iterator[Table]:
    """Leave out Neutron's chains, and the jumps to them."""
    own = "|".join(map(re.escape, neutrons_prefixes()))
    for name, lines in split_tables(text):
        chains, above_neutrons = {}, None
        for chain, policy in re.findall(rf"^:(?!{own})(\S+) (\S+)", lines, re.M):
            hook = chain.lower() if chain in _HOOKS else None
            chains[chain] = Chain([], policy if policy != "-" else "RETURN", hook)
        for chain, rule in re.findall(rf"^-A (?!{own})(\S+) (.*)", lines, re.M):
            if not re.search(f"-j (?:{own})", rule) and chain in chains:
                chains[chain].rules.append(Rule(rule.strip(), options(rule)))
            elif (name, chain) == ("filter", "FORWARD") and chain in chains:
                above_neutrons = len(chains[chain].rules)
        yield Table(f"the {name} table of {program}", family, chains, above_neutrons)

"""Finds the rules that this host's iptables refuses, as when its kernel lacks a match.

One such rule fails a whole update. Rules only ever allow, so leaving it out opens nothing. Each is
tried in a chain that no packet reaches: trying real updates without some rules would drop running
VMs' traffic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from scanner.neutron.common import root
from scanner.neutron.common.interfaces import Firewall, Rule
from scanner.neutron.firewall.names import programs_of

Groups = Mapping[str, list[Rule]]


class Refusals:
    def __init__(self) -> None:
        self._causes: dict[str, dict[str, str]] = {}  # by group, and then by the rule's key

    def cause(self, groups: Iterable[str]) -> str | None:
        """Say why a port with these groups lacks a rule, if it does."""
        return next((c for group in groups for c in self._causes.get(group, {}).values()), None)

    def leave_out(self, groups: Groups) -> dict[str, list[Rule]]:
        """Return copies, since the firewall changes some rules in place."""
        return {
            group: [dict(rule) for rule in rules if _key(rule) not in self._causes.get(group, ())]
            for group, rules in groups.items()
        }

    def try_again(self, firewall: Firewall, groups: Groups) -> None:
        """Forget the groups' refused rules that are deleted, or that iptables now takes."""
        suspects = {
            group: [rule for rule in groups[group] if _key(rule) in self._causes[group]]
            for group in groups.keys() & self._causes.keys()
        }
        still_refused = _causes(firewall, suspects)
        self._causes = {g: c for g, c in self._causes.items() if g not in suspects} | still_refused

    def find(self, firewall: Firewall, groups: Groups) -> bool:
        """Note which of the groups' rules are refused, and tell whether any is."""
        found = _causes(firewall, groups)
        for group, causes in found.items():
            self._causes.setdefault(group, {}).update(causes)
        return bool(found)


def _causes(firewall: Firewall, groups: Groups) -> dict[str, dict[str, str]]:
    """Try the rules. By group and key, say why each refused one is refused."""
    found: dict[str, dict[str, str]] = {}
    for program in programs_of(firewall):
        texts = [
            (group, _key(rule), text)
            for group, rules in groups.items()
            for rule in rules
            if (text := _as_text(firewall, program, rule))
        ]
        errors = dict(_refused(firewall, program, sorted({text for *_, text in texts})))
        for group, key, text in texts:
            if text in errors:
                cause = f'{program} refuses "{text}" of security group {group}: {errors[text]}'
                found.setdefault(group, {})[key] = cause
    return found


def _key(rule: Rule) -> str:
    return repr(sorted(rule.items()))


def _as_text(firewall: Firewall, program: str, rule: Rule) -> str:
    ipv4, ipv6 = firewall._split_sgr_by_ethertype([dict(rule)])
    own = ipv4 if program == "iptables" else ipv6
    return " ".join((own and firewall._convert_sg_rule_to_iptables_args(own[0])) or ())


def _refused(firewall: Firewall, program: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each refused rule with its error. It raises if iptables fails without any rule too."""
    if not (texts and _error_of(firewall, program, texts)):
        return
    if len(texts) > 1:
        yield from _refused(firewall, program, texts[: len(texts) // 2])
        yield from _refused(firewall, program, texts[len(texts) // 2 :])
    elif outage := _error_of(firewall, program, []):
        raise RuntimeError(outage)
    elif error := _error_of(firewall, program, texts):  # the first failure may have been chance
        if "doesn't exist" in error:  # its ipset was destroyed, which is no fault of the rule's
            raise RuntimeError(error)
        yield texts[0], error


def _error_of(firewall: Firewall, program: str, texts: list[str]) -> str | None:
    from oslo_concurrency import lockutils

    chain = f"{firewall.iptables.wrap_name}-try"  # should it be left, the next update removes it
    add = ["*filter", f":{chain} - [0:0]", *(f"-A {chain} {text}" for text in texts), "COMMIT"]
    script = "\n".join([*add, "*filter", f"-F {chain}", f"-X {chain}", "COMMIT", ""])
    try:
        with lockutils.lock("iptables", "neutron-", external=True):
            root.execute([f"{program}-restore", "--noflush", "--wait", "5"], script)
    except RuntimeError as error:
        return str(error)
    return None

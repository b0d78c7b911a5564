"""Short ways to write down tables, ports and connections."""

import ipaddress
from types import SimpleNamespace

from scanner.netlink.connections import Flow
from scanner.neutron.firewall.judge import Port
from scanner.neutron.firewall.saved import SavedTable

FALLBACK = "-j n-sg-fallback"  # "n-" stands for the prefix of Neutron's chains


def packed(address):
    return ipaddress.ip_address(address).packed


def tcp(source, destination, port=22):
    return Flow(6, packed(source), packed(destination), 40000, port)


def guest(name, address, ingress=(), egress=("-j RETURN",), pairs=(), **fields):
    """Return a port under review, with the chains that Neutron would give it."""
    last = ["-m state --state INVALID -j DROP", FALLBACK]
    known = "-m state --state RELATED,ESTABLISHED -j RETURN"
    sources = [f"-s {each} --mac-source fa:16:3e:00:00:01 -j RETURN" for each in (address, *pairs)]
    chains = {
        "i": [known, *ingress, *last],
        "o": [f"-j n-s{name}", known, *egress, *last],
        "s": [*sources, "-j DROP"],
    }
    rules = {"ip6tables" if ":" in address else "iptables": chains}
    return Port(name, [address], rules, is_reviewed=True)._replace(**fields)


def table(chains, policies=()):
    saved = SavedTable()
    saved.update({chain: list(rules) for chain, rules in chains.items()})
    saved.policies.update(dict.fromkeys(chains, "-"), **dict(policies))
    return saved


def firewall(ipv4, ipv6=None, sets=(), **fields):
    """Return as much of Neutron's firewall as holds these filter chains and ipsets."""

    def tables(chains):
        rules = [SimpleNamespace(chain=c, rule=rule) for c in chains for rule in chains[c]]
        return {"filter": SimpleNamespace(rules=rules)}

    manager = SimpleNamespace(
        wrap_name="n", use_ipv6=ipv6 is not None, ipv4=tables(ipv4), ipv6=tables(ipv6 or {})
    )
    return SimpleNamespace(iptables=manager, ipset=SimpleNamespace(ipset_sets=dict(sets)), **fields)

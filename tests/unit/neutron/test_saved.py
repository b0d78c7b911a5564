"""Reading what the kernel has, and what follows from it at the start."""

import pytest

from scanner.neutron.firewall import ebtables, saved, spoofing
from scanner.neutron.firewall.start import Start
from tests.unit.neutron.rules import FALLBACK, firewall

SAVED = """\
# Table `nat' is incompatible, use 'nft' tool.
# Table `filter' contains incompatible base-chains, use 'nft' tool to list them.
*filter
:FORWARD DROP [0:0]
:neutronARP-a DROP [0:0]
:mine - [0:0]
-A FORWARD -s 10.0.0.1/32 -j mine
-A FORWARD -j ACCEPT
COMMIT
*raw
COMMIT
"""


def listing(chains, policy="RETURN"):
    """Return what `ebtables -L` prints."""
    lines = ["Bridge table: nat"]
    for chain, rules in chains.items():
        lines += ["", f"Bridge chain: {chain}, entries: {len(rules)}, policy: {policy}"]
        lines += [f"{rule} " for rule in rules]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("version", "is_nft"), [("v1.8.9 (nf_tables)", True), ("v1.8.9 (legacy)", False), (None, False)]
)
def test_uses_nft(outputs, version, is_nft):
    outputs.update({"iptables -V": version} if version else {})

    assert saved.uses_nft("iptables") is is_nft


def test_the_tables_of_iptables_with_the_one_that_it_cannot_print(outputs):
    outputs["iptables-save"] = SAVED

    tables, unreadable = saved.read_tables("iptables", is_nft=True)

    chains = {"FORWARD": ["-s 10.0.0.1/32 -j mine", "-j ACCEPT"], "neutronARP-a": [], "mine": []}
    assert tables == {"filter": chains, "raw": {}}
    assert tables["filter"].policies == {"FORWARD": "DROP", "neutronARP-a": "DROP", "mine": "-"}
    assert list(unreadable) == ["nat"] and "nft" in unreadable["nat"]


@pytest.mark.parametrize("is_nft", [True, False])
@pytest.mark.parametrize(
    ("chain", "policy", "printed", "read"),
    [
        ("neutronMAC-a", "DROP", ["-j RETURN"], ["-j RETURN", "-j DROP"]),
        ("neutronMAC-a", "DROP", ["-j DROP"], ["-j DROP"]),
        (
            "neutronARP-a",
            "DROP",
            ["-j LOG", "-j RETURN", "-j DROP"],
            ["-j LOG", "-j RETURN", "-j DROP"],
        ),
        ("neutronMAC-a", "RETURN", ["-j RETURN"], ["-j RETURN"]),
        ("mine", "DROP", ["-j RETURN"], ["-j RETURN"]),
    ],
)
def test_neutrons_chain_of_ebtables_ends_in_one_drop(outputs, is_nft, chain, policy, printed, read):
    if is_nft:
        rules = "".join(f"-A {chain} {rule}\n" for rule in printed)
        outputs["ebtables-nft-save"] = f"*nat\n:{chain} {policy}\n{rules}"
    else:
        outputs["ebtables -t nat --concurrent -L"] = listing({chain: printed}, policy)

    assert saved.read_tables("ebtables", is_nft) == ({"nat": {chain: read}}, {})


@pytest.mark.parametrize(
    ("chain", "printed", "read"),
    [
        ("a", "-N a\n-A a -j DROP\n", {"a": ["-j DROP"]}),
        ("FORWARD", "# Warning\n-P FORWARD DROP\n", {"FORWARD": []}),
        ("a", "", None),
        ("a", "-N a\n# Table `filter' is incompatible, use 'nft' tool.\n", None),
        ("a", None, None),
    ],
)
def test_single_chains_are_read_whole_or_not_at_all(outputs, chain, printed, read):
    if printed is not None:
        outputs["iptables-restore --noflush", f"*filter\n-S {chain}\nCOMMIT\n"] = printed

    assert saved.read_chains("iptables", "filter", {chain}) == read


def test_a_single_chain_that_is_not_built_in_has_no_policy(outputs):
    outputs["iptables-restore --noflush", "*nat\n-S a\nCOMMIT\n"] = "-N a\n"

    assert not saved.read_chains("iptables", "nat", {"a"}).policies["a"]


@pytest.mark.parametrize(("names", "printed"), [(["a", "b"], "two"), (["a", "gone"], "all")])
def test_all_sets_are_read_only_if_one_is_gone(outputs, names, printed):
    outputs.update({("ipset restore", "save a\nsave b\n"): "two", "ipset save": "all"})

    assert saved.save_sets(names) == printed


def test_only_the_members_of_neutrons_sets_are_read():
    lines = [
        "create NIPv4a hash:net family inet",
        "add NIPv4a 10.0.0.1",
        "add NIPv4a 10.1.0.0/16 nomatch",
        "create theirs hash:ip,port",
        "add theirs 10.0.0.0/24,tcp:80",
    ]

    sets = saved.parse_sets("\n".join(lines))

    assert sets == {"NIPv4a": {"10.0.0.1": True, "10.1.0.0/16": False}, "theirs": {}}


JUMP, OWN_MAC = "-i tapa -j neutronMAC-tapa", "--among-src fa:16:3e:00:00:01 -j RETURN"
PROTECTED = {"PREROUTING": [JUMP], "neutronMAC-tapa": [OWN_MAC, "-j DROP"]}


@pytest.mark.parametrize(
    ("wanted", "found", "is_in_place"),
    [
        (PROTECTED, PROTECTED, True),
        (PROTECTED, {**PROTECTED, "PREROUTING": ["-i tapb -j neutronMAC-tapb", JUMP]}, True),
        (PROTECTED, {**PROTECTED, "PREROUTING": []}, False),
        (PROTECTED, {**PROTECTED, "PREROUTING": [JUMP, JUMP]}, False),
        (PROTECTED, {**PROTECTED, "neutronMAC-tapa": [OWN_MAC]}, False),
        (PROTECTED, {**PROTECTED, "neutronMAC-tapa": ["-j RETURN", "-j DROP"]}, False),
        (PROTECTED, {"PREROUTING": [JUMP]}, False),
        (PROTECTED, {}, False),
        ({}, PROTECTED, False),  # it is to lose them
    ],
)
def test_anti_spoofing_is_in_place_only_if_whole(outputs, monkeypatch, wanted, found, is_in_place):
    port = {"device": "tapa", "rules": wanted}
    monkeypatch.setattr(ebtables, "rules", lambda port: port["rules"])
    outputs["ebtables -t nat --concurrent -L"] = listing(found)

    assert spoofing.in_place([port]) == ({"tapa": port} if is_in_place else {})


SSH, WEB = "-p tcp --dport 22 -j RETURN", "-p tcp --dport 80 -j RETURN"
FRIENDS = "-m set --match-set NIPv4a src -j RETURN"


def left_by_the_last_agent(chains):
    rules = "".join(f"-A n-{chain} {rule}\n" for chain in chains for rule in chains[chain])
    return f"*filter\n-A n-sg-chain --physdev-out tapa -j n-ia\n{rules}COMMIT\n"


@pytest.mark.parametrize("chain", ["ia", "oa"])
@pytest.mark.parametrize(
    ("old", "new", "is_reviewed"),
    [
        ([SSH, FALLBACK], [SSH, FALLBACK], False),
        (["-p 6 -m tcp --dport 22 -j RETURN", FALLBACK], [SSH, FALLBACK], False),
        ([FALLBACK], [SSH, WEB, FALLBACK], False),
        ([SSH, FALLBACK], [], False),
        ([SSH, FALLBACK], [WEB, FALLBACK], True),
        ([SSH], [SSH, FALLBACK], True),
        ([], [FALLBACK], True),
    ],
)
def test_a_restart_reviews_a_port_only_if_it_allows_less(outputs, chain, old, new, is_reviewed):
    outputs["iptables-save"] = "*raw\n"
    outputs["ip6tables-save"] = left_by_the_last_agent({chain: old})

    start = Start(firewall({}, {chain: new}), ["tapa"])

    assert start.end_for({"tapa"}) == ({"tapa"} if is_reviewed else set())


@pytest.mark.parametrize(
    ("old", "new", "is_reviewed"),
    [
        ("add NIPv4a 10.0.0.1", ["10.0.0.1/32"], False),
        ("add NIPv4a 10.0.0.1", ["10.0.0.1/32", "10.0.0.2/32"], False),
        ("add NIPv4a 10.0.0.1", ["10.0.0.2/32"], True),
        (None, ["10.0.0.1/32"], True),
    ],
)
def test_a_restart_reviews_a_port_whose_set_may_have_shrunk(outputs, old, new, is_reviewed):
    chains = {"ia": [FRIENDS, FALLBACK]}
    outputs["iptables-save"] = left_by_the_last_agent({**chains, "x": ["--match-set theirs src"]})
    if old:
        outputs["ipset restore", "save NIPv4a\n"] = f"create NIPv4a\n{old}"

    start = Start(firewall(chains, sets={"NIPv4a": new}), ["tapa"])

    assert start.end_for({"tapa"}) == ({"tapa"} if is_reviewed else set())


@pytest.fixture
def start(outputs):
    """Three taps run and must be reviewed, and the kernel has rules for tapa."""
    outputs["iptables-save"] = left_by_the_last_agent({"x": ["-j DROP"]})
    chains = {chain: [FALLBACK] for chain in ("ia", "ib", "ic", "id")}
    return Start(firewall(chains), ["tapa", "tapb", "tapc"])


def test_taps_with_rules_are_inherited_until_an_update_has_worked(start):
    assert start.inherited == {"tapa"}
    start.end_for({"tapb"})
    assert start.inherited == set()


def test_each_running_tap_is_reviewed_after_its_own_first_update(start):
    assert start.end_for({"tapa", "tapd"}) == {"tapa"}
    assert start.end_for({"tapa", "tapb", "tapc"}) == {"tapb", "tapc"}
    assert start.end_for({"tapa"}) == set()


def test_a_tap_that_has_gone_does_not_hold_up_the_start(start):
    start.forget(["tapa"])

    assert start.inherited == start.end_for({"tapa"}) == set()


@pytest.mark.parametrize("arguments", [(None, ["tapa"]), (firewall({}), [])])
def test_without_a_firewall_or_a_tap_nothing_is_read(outputs, arguments):
    start = Start(*arguments)

    assert start.inherited == start.end_for({"tapa"}) == set()


def test_a_table_whose_listing_is_cut_short_is_not_taken_for_empty(outputs):
    outputs["iptables-save"] = SAVED.replace("COMMIT\n*raw", "*raw")

    tables, unreadable = saved.read_tables("iptables", is_nft=True)

    assert list(tables) == ["raw"] and "cut short" in unreadable["filter"]


def test_a_newline_in_a_comment_starts_no_rule(outputs):
    outputs["iptables-save"] = '*filter\n:a - [0:0]\n-A a --comment "x\n-A a y" -j DROP\nCOMMIT\n'

    tables, _ = saved.read_tables("iptables", is_nft=True)

    assert tables == {"filter": {"a": ['--comment "x -A a y" -j DROP']}}

"""What differs in the firewall's tables, and what a repair may do about it."""

import pytest

from scanner.neutron.host.compare import blocks, chains, others
from scanner.neutron.host.compare.jumps import in_jumps
from scanner.neutron.host.compare.others import Fate, OtherRules
from scanner.neutron.host.compare.tables import in_tables
from scanner.neutron.host.state import Action, Found, Guests, Jumps, Table, Verb
from tests.unit.neutron.rules import FALLBACK, table

GUESTS = Guests(
    taps={"tapa": "brq1", "tapb": "brq2"},
    other_taps=["tapc"],
    uplinks=["vxlan-1"],
    addresses={"tapa": ["10.0.0.1"]},
    bridges=["brq1", "brq2", "brq3"],
)
FILTERED, ALL = ["tapa", "tapb"], ["tapa", "tapb", "tapc"]
SSH, WEB = "-p tcp --dport 22 -j RETURN", "-p tcp --dport 80 -j RETURN"
INVALID = "-m state --state INVALID -j DROP"
TO_A, FROM_B = "--physdev-out tapa -j n-ia", "--physdev-in tapb -j n-sg-chain"
TOP, JUMP = "-j neutron-filter-top", "-j n-FORWARD"
ACCEPT, BLOCK = "-s 192.0.2.1 -j ACCEPT", "-s 192.0.2.2 -j DROP"
OWN = {
    "n-FORWARD": [FROM_B],
    "n-sg-chain": [TO_A, FROM_B, "-j ACCEPT"],
    "n-ia": [SSH, WEB, INVALID, FALLBACK],
    "n-local": [],
}
WANTED = Table(OWN, [Jumps("FORWARD", [TOP, JUMP])], ("n-",), {"n-inew"}, {"n-ia": "tapa"})
THEIRS = {
    "drops": [BLOCK, "-j LOG", "-j RETURN"],
    "accepts": ["-j ACCEPT"],
    "mixed": [BLOCK, ACCEPT],
    "harmless": [f"-j {name}" for name in sorted({*others.LOGS, *others.DROPS, "RETURN"})],
    "empty": [],
    "nested": ["-j drops"],
    "loop": ["-j loop"],
    "back": ["-j n-local"],
    "rejects": ["-j LOG", "-j REJECT --reject-with icmp-port-unreachable"],
}
SOUND = {**OWN, **THEIRS, "FORWARD": [TOP, JUMP], "neutron-filter-top": ["-j n-local"]}


def damaged(changes, policies=()):
    """Return the sound table with these chains in place of its own. None deletes one."""
    return table({c: r for c, r in {**SOUND, **changes}.items() if r is not None}, policies)


def after(faults, found):
    """Run the commands of `faults` as iptables would, and return the table that they leave."""
    found = table(found)
    for command in [command for fault in faults for command in fault.commands]:
        verb, chain, *words = command.split(" ")
        assert (verb == "-N") == (chain not in found)
        if verb in ("-N", "-F"):
            found[chain] = []
        elif verb == "-D":
            found[chain].remove(" ".join(words))
        elif verb == "-I":
            assert 1 <= int(words[0]) <= len(found[chain]) + 1
            found[chain].insert(int(words[0]) - 1, " ".join(words[1:]))
        else:
            assert verb == "-A"
            found[chain].append(" ".join(words))
    return found


@pytest.mark.parametrize(
    ("rules", "fates"),
    [
        ([], "GOES_ON"),
        (["-j ACCEPT", "-j DROP"], "ACCEPTED"),
        (["-j REJECT --reject-with tcp-reset"], "DROPPED"),
        ([BLOCK], "DROPPED GOES_ON"),
        ([BLOCK, "-j ACCEPT"], "DROPPED ACCEPTED"),
        (["-j LOG", "-j MARK", "-s 10.0.0.1"], "GOES_ON"),
        (["-j RETURN"], "RETURNED"),
        (["-j NFQUEUE"], "ACCEPTED DROPPED"),
        (["-j DNAT"], "ACCEPTED"),
        (["-j dnat"], "ACCEPTED"),
        (["-j mark --mark-target CONTINUE"], "GOES_ON"),
        (["-j accepts"], "ACCEPTED"),
        (["-j drops"], "DROPPED GOES_ON"),
        (["-g drops"], "DROPPED RETURNED"),
        (["-j nested", "-j drops"], "DROPPED GOES_ON"),
        (["-j empty"], "GOES_ON"),
        (["-g empty"], "RETURNED"),
        (["-j loop"], "GOES_ON"),
        (["-j with-policy"], "DROPPED"),
        (["-j n-sg-chain", TOP], "GOES_ON"),
        (["-i eth0 -j ACCEPT"], "GOES_ON"),
    ],
)
def test_what_other_programs_rules_may_do(rules, fates):
    found = damaged({"with-policy": [], "neutron-filter-top": [ACCEPT]}, {"with-policy": "DROP"})
    del found.policies["empty"]

    fate = OtherRules(found, ("n-",), others.of_filtered_taps(GUESTS)).fate(*rules)

    assert {each.name for each in Fate if each in fate} == set(fates.split())


@pytest.mark.parametrize(("policy", "fate"), [("DROP", Fate.DROPPED), ("ACCEPT", Fate.ACCEPTED)])
def test_the_policy_decides_about_a_packet_that_returns(policy, fate):
    theirs = OtherRules(damaged({}, {"FORWARD": policy}), ("n-",), lambda _: True)

    assert theirs.fate_in("FORWARD", "-j RETURN") == fate


@pytest.mark.parametrize(
    ("condition", "of_filtered", "of_any"),
    [
        ("-s 192.0.2.1 -p tcp", True, True),
        ("-i brq1 -o brq1", True, True),
        ("-i brq+", True, True),
        ("-i brr+", False, False),
        ("-i brq", False, False),
        ("! -i docker0", True, True),
        ("! -i brq+", False, False),
        ("-i brq3", False, True),
        ("-o docker0", False, False),
        ("-i brq1 -o brq2", False, False),
        ("--physdev-in tap+", True, True),
        ("--physdev-in vxlan-1 --physdev-out tapa", True, True),
        ("--physdev-in vnet0", False, False),
        ("--physdev-out vnet0", False, False),
        ("! --physdev-is-bridged", False, False),
    ],
)
def test_only_a_links_name_rules_guests_out(condition, of_filtered, of_any):
    rule = others.options(condition)

    assert others.of_filtered_taps(GUESTS)(rule) is of_filtered
    assert others.of_all_taps(GUESTS)(rule) is of_any


@pytest.mark.parametrize(
    ("tap", "condition", "may_match"),
    [
        ("tapa", "-i tap+ --logical-in brq1", True),
        ("tapa", "-i tapb", False),
        ("tapa", "-i ! tapa", False),
        ("tapa", "--logical-in brq2", False),
        ("on an unknown bridge", "--logical-in brq2", True),
    ],
)
def test_which_rules_of_ebtables_may_match_a_tap(tap, condition, may_match):
    assert others.of_one_tap(tap, GUESTS)(others.options(condition)) is may_match


@pytest.mark.parametrize(
    ("rule", "is_catch_all"),
    [
        ("-j DROP", True),
        ("-j rejects", True),
        ("-m conntrack --ctstate NEW,INVALID -j DROP", True),
        ("-j logs-and-drops", True),
        (INVALID, False),
        (BLOCK, False),
        ("-j drops", False),
        ("-j ACCEPT", False),
    ],
)
def test_a_catch_all_drop(rule, is_catch_all):
    found = damaged({"logs-and-drops": ["-p tcp -j LOG", "-j DROP"]})

    assert OtherRules(found, ("n-",), lambda _: True).is_catch_all_drop(rule) is is_catch_all


WHOLE = OWN["n-ia"]


@pytest.mark.parametrize(
    ("found", "whats", "repaired"),
    [
        (WHOLE, [], WHOLE),
        (["-p 6 -m tcp --dport 22 -j RETURN", *WHOLE[1:]], [], None),
        (None, ["is gone"], WHOLE),
        ([], ["lacks 4 of its rules"], WHOLE),
        (WHOLE[1:], ["lacks 1 of its rules"], WHOLE),
        (WHOLE[::-1], ["has its rules in another order"], WHOLE),
        ([SSH, *WHOLE], ["has its rules in another order"], WHOLE),
        ([ACCEPT, *WHOLE], [f'has "{ACCEPT}"'], WHOLE),
        (["-j RETURN", *WHOLE], ['has "-j RETURN"'], WHOLE),
        (["-j accepts", *WHOLE], ['has "-j accepts"'], WHOLE),
        (["-g empty", *WHOLE], ['has "-g empty"'], WHOLE),
        (["-j back", *WHOLE], ['has "-j back"'], WHOLE),
        (["-j accepts-at-its-end", *WHOLE], ['has "-j accepts-at-its-end"'], WHOLE),
        # What only drops or logs stays, and keeps its place in a repair.
        ([BLOCK, "-j LOG", "-j nested", "-j empty", *WHOLE], [], None),
        ([INVALID, *WHOLE], [], None),
        (["-j harmless", *WHOLE], [], None),
        ([BLOCK], ["lacks 4 of its rules"], [BLOCK, *WHOLE]),
        ([SSH, BLOCK, FALLBACK], ["lacks 2 of its rules"], [SSH, BLOCK, *WHOLE[1:]]),
        (["-j ACCEPT", BLOCK, *WHOLE], ['has "-j ACCEPT"'], [BLOCK, *WHOLE]),
        ([BLOCK, ACCEPT, *WHOLE], [f'has "{ACCEPT}"'], [BLOCK, *WHOLE]),
        # An exception to a block is only named.
        ([ACCEPT, BLOCK, *WHOLE], [f'has "{ACCEPT}"'], None),
        # What may both drop and accept is only named.
        (["-j mixed", *WHOLE], ['has "-j mixed"'], None),
        (["-g drops", *WHOLE], ['has "-g drops"'], None),
        (
            [SSH, "-j NFQUEUE"],
            ['has "-j NFQUEUE"', "lacks 3 of its rules"],
            [SSH, "-j NFQUEUE", *WHOLE[1:]],
        ),
    ],
)
def test_a_taps_own_chain(found, whats, repaired):
    kernel = damaged({"n-ia": found, "accepts-at-its-end": []}, {"accepts-at-its-end": "ACCEPT"})

    faults = list(chains.in_chains(WANTED, kernel, GUESTS))

    assert [fault[:3] for fault in faults] == [("n-ia", what, ["tapa"]) for what in whats]
    assert after(faults, kernel)["n-ia"] == (repaired or found)


@pytest.mark.parametrize(
    ("chain", "found", "taps"),
    [
        ("n-sg-chain", [FROM_B, "-j ACCEPT"], ["tapa"]),
        ("n-sg-chain", [TO_A, "-j ACCEPT"], ["tapb"]),
        ("n-sg-chain", [TO_A, FROM_B], ALL),
        ("n-sg-chain", ["-j ACCEPT", TO_A, FROM_B], ALL),
        ("n-FORWARD", None, ["tapb"]),
        ("n-local", None, ALL),
        ("n-FORWARD", ["--physdev-in tap+ -j ACCEPT", FROM_B], ALL),
        ("n-FORWARD", ["-j mixed", FROM_B], ALL),
        ("n-FORWARD", ["-i docker0 -j ACCEPT", FROM_B], []),
        ("n-FORWARD", ["-i docker0 -j mixed", FROM_B], []),
    ],
)
def test_whom_a_fault_in_a_chain_for_all_affects(chain, found, taps):
    (fault,) = chains.in_chains(WANTED, damaged({chain: found}), GUESTS)

    assert (fault.chain, fault.taps) == (chain, taps)


@pytest.mark.parametrize(
    ("changes", "commands"),
    [
        ({}, []),
        ({"n-inew": []}, []),
        ({"n-old": [SSH]}, ["-F n-old", "-X n-old"]),
        (
            {"n-old": [], "INPUT": [ACCEPT, "-i x -j n-old"]},
            ["-D INPUT -i x -j n-old", "-F n-old", "-X n-old"],
        ),
        ({"n-old": [], "n-local": ["-j n-old"]}, ["-F n-old", "-X n-old"]),
        ({"n-a": ["-j n-b"], "n-b": ["-j n-c"], "n-c": [], "mine": ["-j n-a"]}, []),
    ],
)
def test_a_chain_that_is_left_over_goes_unless_another_program_uses_it(changes, commands):
    faults = chains.left_over(WANTED, damaged(changes))

    assert [command for fault in faults for command in fault.commands] == commands


def test_a_chain_that_is_left_over_affects_its_own_tap_only():
    wanted = WANTED._replace(owners={"n-sa": "tapa"})

    faults = chains.left_over(wanted, damaged({"n-sa": [], "n-old": []}))

    assert [fault[:3] for fault in faults] == [
        ("n-old", "is left over", []),
        ("n-sa", "is left over", ["tapa"]),
    ]


@pytest.mark.parametrize(
    ("found", "may_be_deleted"),
    [
        (SOUND, False),
        ({}, False),
        ({chain: [] for chain in SOUND}, True),
        ({"n-ia": ["-j DROP"]}, True),
        ({**SOUND, "n-ia": []}, False),
        ({"n-local": []}, True),
        ({"n-local": [], "n-ia": WHOLE}, False),
        ({"n-FORWARD": [], "n-ia": WHOLE}, True),
    ],
    ids=[
        "sound",
        "deleted",
        "flushed",
        "only its policy",
        "in use",
        "all empty",
        "by nature",
        "one",
    ],
)
def test_whether_a_script_may_be_about_to_delete_the_chains(found, may_be_deleted):
    assert chains.await_deletion(WANTED, table(found)) is may_be_deleted


LOST = "has lost its jump to Neutron's rules", ALL
SKIPPED = f'has "{ACCEPT}" above Neutron\'s rules', FILTERED
OTHER_ACCEPT = "-s 192.0.2.3 -j ACCEPT"
FORWARD = {
    "sound": ([TOP, JUMP, ACCEPT], None, None),
    "a block above": ([BLOCK, TOP, "-j LOG", JUMP], None, None),
    "an accept of other traffic above": (["-i docker0 -j ACCEPT", TOP, JUMP], None, None),
    "an accept of unfiltered taps above": (["-i brq3 -j ACCEPT", TOP, JUMP], None, None),
    "an accept between two copies": ([TOP, JUMP, ACCEPT, TOP, JUMP], None, None),
    "flushed": ([], LOST, [TOP, JUMP]),
    "the first is lost": ([BLOCK, JUMP, ACCEPT], LOST, [BLOCK, TOP, JUMP, ACCEPT]),
    "the last is lost": ([TOP, BLOCK], LOST, [TOP, BLOCK, JUMP]),
    "swapped": ([JUMP, TOP], LOST, [TOP, JUMP]),
    "narrowed": ([TOP, f"-i x {JUMP}"], LOST, [TOP, f"-i x {JUMP}", JUMP]),
    "lost, below a block": ([BLOCK], LOST, [BLOCK, TOP, JUMP]),
    "lost, above an accept": ([BLOCK, ACCEPT], LOST, [BLOCK, TOP, JUMP, ACCEPT]),
    "lost, above a catch-all": ([BLOCK, "-j rejects"], LOST, [BLOCK, TOP, JUMP, "-j rejects"]),
    "lost, with an accept and a catch-all": (
        [ACCEPT, "-j DROP"],
        LOST,
        [TOP, JUMP, ACCEPT, "-j DROP"],
    ),
    "lost, with a copy below a catch-all": (
        [TOP, "-j DROP", TOP],
        LOST,
        [TOP, JUMP, "-j DROP", TOP],
    ),
    "lost, with only a catch-all": (["-j DROP"], LOST, [TOP, JUMP, "-j DROP"]),
    "lost, below a drop that was above": (["-j DROP", TOP], LOST, ["-j DROP", TOP, JUMP]),
    "lost, with a block below an accept": ([ACCEPT, BLOCK], LOST, [ACCEPT, BLOCK, TOP, JUMP]),
    "an accept above": ([ACCEPT, TOP, JUMP], SKIPPED, [TOP, JUMP, ACCEPT]),
    "an accept between": ([TOP, ACCEPT, JUMP], SKIPPED, [TOP, JUMP, ACCEPT]),
    "a block, then an accept": ([BLOCK, ACCEPT, TOP, JUMP], SKIPPED, [BLOCK, TOP, JUMP, ACCEPT]),
    "a block below": ([ACCEPT, TOP, JUMP, BLOCK], SKIPPED, [TOP, JUMP, ACCEPT, BLOCK]),
    "an accept, then a block": ([ACCEPT, BLOCK, TOP, JUMP], SKIPPED, None),
    "a block of unfiltered taps": ([ACCEPT, "-i brq3 -j DROP", TOP, JUMP], SKIPPED, None),
    "a block of other traffic": (
        [ACCEPT, "-i docker0 -j DROP", TOP, JUMP],
        SKIPPED,
        [TOP, JUMP, ACCEPT, "-i docker0 -j DROP"],
    ),
    "as high as the block allows": (
        [ACCEPT, BLOCK, OTHER_ACCEPT, TOP, JUMP],
        SKIPPED,
        [ACCEPT, BLOCK, TOP, JUMP, OTHER_ACCEPT],
    ),
    "a chain that does both": (
        ["-j mixed", TOP, JUMP],
        ('has "-j mixed" above Neutron\'s rules', FILTERED),
        None,
    ),
    "a return, for the policy to accept": (
        ["-j RETURN", TOP, JUMP],
        ('has "-j RETURN" above Neutron\'s rules', FILTERED),
        [TOP, JUMP, "-j RETURN"],
    ),
}


@pytest.mark.parametrize("case", FORWARD)
def test_the_jumps_in_a_guarded_chain(case):
    found, fault, repaired = FORWARD[case]
    kernel = damaged({"FORWARD": found})

    faults = list(in_jumps(WANTED, kernel, ["FORWARD"], True, GUESTS))

    assert [each[:3] for each in faults] == ([("FORWARD", *fault)] if fault else [])
    assert after(faults, kernel)["FORWARD"] == (repaired or found)
    assert any(each.commands for each in faults) == bool(repaired)


@pytest.mark.parametrize("found", [["-p udp -j RETURN"], [ACCEPT, "-p udp -j RETURN"]])
def test_a_return_to_a_policy_that_drops_is_a_block(found):
    kernel = damaged({"FORWARD": [*found, TOP, JUMP]}, {"FORWARD": "DROP"})

    faults = list(in_jumps(WANTED, kernel, ["FORWARD"], True, GUESTS))

    assert [fault.commands for fault in faults] == [[]] * (ACCEPT in found)


@pytest.mark.parametrize(
    ("chain", "found", "repaired"),
    [
        ("OUTPUT", [ACCEPT, TOP, JUMP], [ACCEPT, TOP, JUMP]),
        ("OUTPUT", [ACCEPT], [TOP, JUMP, ACCEPT]),
        ("OUTPUT", [ACCEPT, JUMP], [ACCEPT, TOP, JUMP]),
        ("OUTPUT", [TOP, ACCEPT], [TOP, JUMP, ACCEPT]),
        ("shared", [], [TOP, JUMP]),
        ("shared", None, [TOP, JUMP]),
    ],
)
def test_the_jumps_in_any_other_chain(chain, found, repaired):
    wanted, kernel = WANTED._replace(jumps=[Jumps(chain, [TOP, JUMP])]), damaged({chain: found})

    assert after(in_jumps(wanted, kernel, [], True, GUESTS), kernel)[chain] == repaired


def test_a_built_in_chain_is_never_made_and_a_jump_in_its_place_is_not_touched():
    (in_no_table,) = in_jumps(WANTED, table({}), ["FORWARD"], True, GUESTS)
    (half,) = in_jumps(WANTED, table({"FORWARD": [TOP, ACCEPT, JUMP]}), ["FORWARD"], True, GUESTS)

    assert in_no_table.commands == [f"-I FORWARD 1 {TOP}", f"-I FORWARD 2 {JUMP}"]
    assert half.commands == [f"-D FORWARD {JUMP}", f"-I FORWARD 2 {JUMP}"]


def test_jumps_that_are_left_follow_a_lost_first_one():
    jumps = [TOP, "-j n-local", JUMP]
    wanted = WANTED._replace(jumps=[Jumps("FORWARD", jumps)])
    kernel = table({"FORWARD": [*jumps[1:], ACCEPT]})

    faults = in_jumps(wanted, kernel, ["FORWARD"], True, GUESTS)

    assert after(faults, kernel)["FORWARD"] == [*jumps, ACCEPT]


A, B = "-i tapa -j n-a", "-i tapb -j n-b"


@pytest.mark.parametrize(
    ("found", "taps", "repaired"),
    [
        ([B, "-i tapb -j ACCEPT", A], [], None),
        ([B], ["tapa"], [B, A]),
        (["-i tapb -j ACCEPT", A, B], ["tapb"], [B, "-i tapb -j ACCEPT", A]),
        (["-j ACCEPT", B, A], FILTERED, [A, B, "-j ACCEPT"]),
        ([ACCEPT, "-i tapa -j DROP", A, B], FILTERED, [B, ACCEPT, "-i tapa -j DROP", A]),
    ],
)
def test_each_taps_jumps_to_its_anti_spoofing(found, taps, repaired):
    jumps = [Jumps("PREROUTING", [A], "tapa"), Jumps("PREROUTING", [B], "tapb")]
    kernel = table({"PREROUTING": found})

    faults = list(in_jumps(Table({}, jumps, ("n-",)), kernel, ["PREROUTING"], True, GUESTS))

    assert [fault.taps for fault in faults] == [[tap] for tap in taps]
    assert after(faults, kernel)["PREROUTING"] == (repaired or found)


@pytest.mark.parametrize(
    ("chain", "rule", "taps"),
    [
        ("FORWARD", "-j DROP", FILTERED),
        ("FORWARD", "-j rejects", FILTERED),
        ("FORWARD", "-i brq2 -j DROP", ["tapb"]),
        ("FORWARD", "-o brq1 -j DROP", ["tapa"]),
        ("FORWARD", "-s 10.0.0.0/255.0.255.0 -j DROP", ["tapa"]),
        ("neutron-filter-top", "-d 10.0.0.1 -j REJECT", ["tapa"]),
        ("n-FORWARD", "--physdev-in tapb --physdev-is-bridged -j DROP", ["tapb"]),
        ("n-sg-chain", "--physdev-out tap+ -j DROP", FILTERED),
        ("n-ia", "-j DROP", ["tapa"]),
        ("FORWARD", BLOCK, []),
        ("FORWARD", "-p tcp -j DROP", []),
        ("FORWARD", "-s 10.0.0.1 -d 10.0.0.0/8 -j DROP", []),
        ("FORWARD", "--physdev-in tapa --physdev-out tap+ -j DROP", []),
        ("FORWARD", "-j drops", []),
        ("FORWARD", "-j ACCEPT", []),
        ("back", "-j DROP", []),
    ],
)
def test_a_rule_that_cuts_whole_ports_off_is_named(chain, rule, taps):
    found = blocks.find(WANTED, damaged({chain: [rule, *SOUND[chain]]}), GUESTS)

    assert list(found) == ([(chain, rule, taps)] if taps else [])


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"FORWARD": [TOP, JUMP, "-j DROP"]}, 0),
        ({"FORWARD": ["-j DROP", "-j LOG"]}, 0),
        ({"FORWARD": [TOP, "-j DROP", JUMP]}, 1),
        ({"n-sg-chain": [TO_A, FROM_B, "-j DROP", "-j ACCEPT"]}, 1),
    ],
)
def test_only_a_drop_above_a_rule_of_neutrons_cuts_ports_off(changes, count):
    assert len(list(blocks.find(WANTED, damaged(changes), GUESTS))) == count


def test_neutrons_own_drop_is_no_block():
    wanted = WANTED._replace(chains={**OWN, "n-ia": ["-j DROP", FALLBACK]})

    assert not list(blocks.find(wanted, damaged({"n-ia": ["-j LOG", "-j DROP", FALLBACK]}), GUESTS))


def differences(program="iptables", unreadable=(), writers=(), spared=(), **changes):
    """Each further argument is a table that is wanted, with the damage to it."""
    tables = {name: damaged(each) for name, each in changes.items() if each is not None}
    found = Found(tables, dict(unreadable), dict(writers), dict(spared))
    jumps = [*WANTED.jumps, Jumps("PREROUTING", [JUMP])]
    wanted = {
        name: WANTED if name == "filter" else WANTED._replace(jumps=jumps) for name in changes
    }
    return list(in_tables(program, wanted, found, GUESTS))


def test_sound_tables_do_not_differ():
    assert differences(filter={}, raw={"PREROUTING": [JUMP]}) == []


def test_all_that_can_be_repaired_is_one_hole_with_one_remedy():
    (found,) = differences(raw={"PREROUTING": []}, filter={"n-FORWARD": [], "n-old": []})

    in_filter = "-F n-FORWARD", f"-A n-FORWARD {FROM_B}", "-F n-old", "-X n-old"
    commands = ("raw", (f"-I PREROUTING 1 {JUMP}",)), ("filter", in_filter)
    assert found.remedy == [Action(Verb.WRITE_RULES, "iptables", commands)]
    assert (found.subject, found.taps, found.is_hole, found.not_before) == (
        "iptables",
        {*ALL},
        True,
        0,
    )
    assert found.what == (
        "PREROUTING in the raw table of iptables has lost its jump to Neutron's rules, "
        "and 2 more chains differ"
    )


def test_a_table_that_is_gone_is_made_anew():
    (found,) = differences(filter=None)

    assert {f"-N {chain}" for chain in OWN} <= set(dict(found.remedy[0].value)["filter"])


@pytest.mark.parametrize(
    ("changes", "writers", "ending"),
    [
        ({}, {("filter", "other"): "x"}, ""),
        ({}, {("filter", "n-ia"): "x", ("filter", None): "y"}, "; last written by x"),
        ({"n-old": []}, {("filter", None): "y"}, ", and 1 more chains differ; last written by y"),
    ],
)
def test_the_last_writer_is_named(changes, writers, ending):
    (found,) = differences(filter={"n-ia": None, **changes}, writers=writers)

    assert found.what == f"n-ia in the filter table of iptables is gone{ending}"


@pytest.mark.parametrize(
    ("spared", "written", "not_before"),
    [({"raw": 5}, ["filter"], 0), ({"raw": 5, "filter": 3}, ["raw", "filter"], 3)],
)
def test_a_repair_waits_for_a_script_table_by_table(spared, written, not_before):
    (found,) = differences(raw={"PREROUTING": []}, filter={"n-ia": []}, spared=spared)

    assert (list(dict(found.remedy[0].value)), found.not_before) == (written, not_before)


def test_an_unreadable_table_is_a_hole_for_all_and_only_the_others_are_written():
    unread, other = differences(filter=None, raw={"PREROUTING": []}, unreadable={"filter": "why"})

    assert (unread.subject, unread.taps, unread.remedy) == ("iptables filter", ALL, ())
    assert unread.is_hole and "cannot be read: why" in unread.what and unread.advice
    assert list(dict(other.remedy[0].value)) == ["raw"]


@pytest.mark.parametrize(
    ("program", "name", "outcome"),
    [
        ("iptables", "raw", ["moved"]),  # Neutron's rules there accept nothing, so the block holds
        ("ebtables", "nat", ["named"]),
        ("iptables", "nat", []),
    ],
)
def test_where_an_accept_above_the_jumps_is_a_hole(program, name, outcome):
    found = differences(program, **{name: {"PREROUTING": [ACCEPT, BLOCK, JUMP]}})

    assert ["moved" if each.remedy else "named" for each in found] == outcome


@pytest.mark.parametrize(
    ("changes", "subject", "words", "taps", "is_hole"),
    [
        ({"FORWARD": [ACCEPT, BLOCK, TOP, JUMP]}, "filter FORWARD", ACCEPT, FILTERED, True),
        ({"n-ia": ["-j mixed", "-j NFQUEUE", *WHOLE]}, "filter n-ia", "-j mixed", ["tapa"], True),
        (
            {"neutron-filter-top": ["-i x -j ACCEPT", "-j n-sg-chain", "-j accepts", ACCEPT]},
            "neutron-filter-top",
            "-j accepts",
            FILTERED,
            True,
        ),
        ({"n-ia": ["-j DROP", *WHOLE]}, "n-ia -j DROP", "-j DROP", ["tapa"], False),
    ],
)
def test_what_is_only_named(changes, subject, words, taps, is_hole):
    (found,) = differences(filter=changes)

    assert (found.subject, sorted(found.taps)) == (f"iptables {subject}", taps)
    assert (found.remedy, found.is_hole) == ((), is_hole)
    assert f'"{words}"' in found.what and "iptables" in found.what and found.advice


def test_a_block_is_named_beside_a_hole():
    found = differences(filter={"neutron-filter-top": [ACCEPT], "n-ia": ["-j DROP", *WHOLE]})

    assert [each.is_hole for each in found] == [True, False]


def test_each_branch_of_other_programs_chains_is_followed_but_not_neutrons():
    found = others.reachable(SOUND, ["accepts", "nested", "back"], ("n-",))

    assert found == {
        "accepts",
        "nested",
        "drops",
        "back",
        "n-local",
        "ACCEPT",
        "DROP",
        "LOG",
        "RETURN",
    }


@pytest.mark.parametrize(
    ("rule", "is_a_part"),
    [
        ("-s 192.0.2.1 -j MARK", True),
        ("-m recent --set", True),
        ("-j empty", True),
        ("-j loop", False),
        ("-j LOG", False),
        ("-i eth0 -j MARK", False),
        (TOP, False),
    ],
)
def test_what_may_be_a_part_of_a_block(rule, is_a_part):
    found = damaged({})
    found.have_dropped = {"empty", "neutron-filter-top"}

    fate = others.PossibleBlocks(found, ("n-",), others.of_filtered_taps(GUESTS)).fate(rule)

    assert fate == (Fate.GOES_ON | Fate.DROPPED if is_a_part else Fate.GOES_ON)


@pytest.mark.parametrize(
    "rules", [["-s 192.0.2.1 -j RETURN", "-j DROP"], [BLOCK, "-j DROP"], ["-j drops", "-j DROP"]]
)
def test_a_chain_that_tells_packets_apart_is_no_catch_all_drop(rules):
    theirs = OtherRules(damaged({"list": rules}), ("n-",), lambda _: True)

    assert not theirs.is_catch_all_drop("-j list")

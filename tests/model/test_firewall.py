"""The firewall is what Neutron decided, and others' rules are theirs. The clock is a fake one."""

import pytest

from scanner.netlink.netfilter import OTHER_WRITE, Notice
from tests.model.kernel import NEVER_ENDS
from tests.model.netfilter import PROGRAMS
from tests.model.server import Port
from tests.model.test_repairs import BRIDGE, repairs

ACCEPT_ALL = "-m physdev --physdev-is-bridged -j ACCEPT"
BLOCK = "-s 203.0.113.66/32 -j DROP"


@pytest.fixture
def netfilter(cloud, ports):
    return cloud.kernel.netfilter


def forward(netfilter):
    return netfilter.tables["iptables"]["filter"]["FORWARD"]


def chain_of(netfilter, port):
    return next(
        c for c in netfilter.tables["iptables"]["filter"] if c.endswith(f"-i{port.id[:10]}")
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_flush_is_mended_within_a_second_and_its_maker_is_named(
    cloud, netfilter, caplog, program
):
    netfilter.flush(program)
    cloud.run(0.5)

    cloud.assert_all_is_right()
    (line,) = repairs(caplog)
    assert line.startswith(f"Repairing {program}: ") and "iptables-restor (pid 8)" in line
    assert not cloud.server.calls


@pytest.mark.parametrize("why", ["legacy", "cannot listen"])
@pytest.mark.parametrize(("what", "phase"), [*zip([*PROGRAMS, "ipsets"], [0.1, 5, 9, 12])])
def test_what_sends_no_notice_is_mended_within_fifteen_seconds(
    cloud, netfilter, caplog, why, what, phase
):
    caplog.set_level("INFO")
    netfilter.is_nft, cloud.kernel.fails["listen"] = why != "legacy", 1
    cloud.restart()
    cloud.run(20 + phase)
    netfilter.flush(what)
    cloud.run(13.5)

    cloud.assert_all_is_right()
    assert "within 15 s: ebtables, ip6tables, ipsets, iptables" in caplog.text


def test_a_reload_that_ends_after_the_repair_is_mended_at_once_each_time(cloud, netfilter):
    before = set(cloud.kernel.rules())
    for pause in [0, 8] * 5:
        netfilter.flush("iptables")
        cloud.run(0.5)
        assert set(cloud.kernel.rules()) == before
        cloud.run(pause)


def test_the_tenth_flush_of_rules_and_sets_is_mended_as_soon_as_the_first(cloud, netfilter):
    before = set(cloud.kernel.rules())
    for _ in range(10):
        for what in ("iptables", "ipsets"):
            netfilter.flush(what)
        cloud.run(0.5)
        assert set(cloud.kernel.rules()) == before
        cloud.run(8)


def test_rules_and_the_sets_that_they_need_are_back_together(cloud, netfilter, caplog):
    for what in ("iptables", "ipsets"):
        netfilter.flush(what)
    cloud.run(0.5)

    assert "Cannot repair" not in caplog.text and netfilter.sets and cloud.kernel.rules()


def test_a_reload_of_rules_from_before_a_vm_was_made(cloud, ports, netfilter):
    saved = netfilter.snapshot()
    cloud.kernel.delete(ports[0].device)
    (new,) = cloud.boot()
    cloud.run(20)
    cloud.kernel.checked_flows.clear()
    netfilter.reload(saved)
    cloud.run(0.5)

    cloud.assert_all_is_right()
    assert set(cloud.kernel.checked_flows) == {new.address}
    assert ports[0].id[:10] not in str(netfilter.tables)


@pytest.mark.parametrize("harm", ["none", "reload", "accept"])
def test_flows_are_checked_though_neutrons_own_update_closed_the_hole(cloud, ports, harm, caplog):
    netfilter = cloud.kernel.netfilter
    saved = netfilter.snapshot()
    (new,) = cloud.boot()
    cloud.run(5)
    if harm == "reload":
        netfilter.reload(saved, ["iptables"])
    elif harm == "accept":
        netfilter.change("iptables", "filter", f"-I FORWARD {ACCEPT_ALL}")
    cloud.boot()
    cloud.run(5)

    assert (new.address in cloud.kernel.checked_flows) == (harm != "none") and not repairs(caplog)


@pytest.mark.parametrize("harm", ["-R {} 2 -j ACCEPT", "-I {} -j RETURN", "swap"])
def test_content_and_order_count(cloud, ports, netfilter, harm):
    chain = chain_of(netfilter, ports[0])
    before = netfilter.snapshot()
    first = before["iptables"]["filter"][chain][0]
    commands = [f"-D {chain} {first}", f"-A {chain} {first}"] if harm == "swap" else [harm]
    netfilter.change("iptables", "filter", *(command.format(chain) for command in commands))
    cloud.run(0.5)

    assert netfilter.snapshot() == before and cloud.kernel.checked_flows == [ports[0].address]


@pytest.mark.parametrize(
    "commands",
    [
        [f"-I FORWARD {ACCEPT_ALL}"],
        ["-I FORWARD -i brq+ -j ACCEPT"],
        ["-I FORWARD ! -i docker0 -j RETURN"],
        ["-I FORWARD -m physdev --physdev-in vxlan-1 -j ACCEPT"],
        ["-N a", "-N b", "-A b -s 10.9.0.0/16 -j ACCEPT", "-A a -j b", "-I FORWARD -j a"],
        ["-N a", "-I FORWARD -g a"],
    ],
)
def test_the_jumps_go_back_above_a_rule_that_skips_them_and_below_a_block(
    cloud, ports, netfilter, commands
):
    jumps = list(forward(netfilter))
    netfilter.change("iptables", "filter", *commands, f"-I FORWARD {BLOCK}")
    theirs = forward(netfilter)[1]
    cloud.run(0.5)

    assert forward(netfilter) == [BLOCK, *jumps, theirs]
    assert len(cloud.kernel.checked_flows) == len(ports)


def test_an_accept_that_comes_later_in_a_chain_above_the_jumps_is_found(cloud, netfilter):
    netfilter.change("iptables", "filter", "-N a", "-N b", "-A a -j b", "-I FORWARD -j a")
    cloud.run(5)
    assert forward(netfilter)[0] == "-j a"
    netfilter.change("iptables", "filter", "-A b -j ACCEPT")
    cloud.run(0.5)

    assert forward(netfilter)[-1] == "-j a"


@pytest.mark.parametrize(
    "commands",
    [
        [f"-I FORWARD {BLOCK}"],
        ["-I FORWARD -m state --state INVALID -j DROP"],
        ["-I FORWARD -d 10.0.0.1/32 -p tcp -j DROP"],
        ["-I FORWARD -o docker0 -j DROP"],
        ["-A FORWARD -j DROP"],
        ['-I FORWARD -m comment --comment "-j ACCEPT" -j LOG'],
        ["-I INPUT -j ACCEPT"],
        ["-I FORWARD -i brqnet1 -o eth0 -j ACCEPT"],
        ["-I FORWARD -m physdev --physdev-in veth+ -j ACCEPT"],
        ["-I FORWARD -m physdev ! --physdev-is-bridged -j ACCEPT"],
        ["-N DOCKER", "-A DOCKER -p tcp -j ACCEPT", "-I FORWARD -o docker0 -j DOCKER"],
        ["-N f2b", f"-A f2b {BLOCK}", "-A f2b -j RETURN", "-I FORWARD -j f2b"],
        [f"-A FORWARD {ACCEPT_ALL}"],
        ["-I {} 3 -j LOG"],
    ],
)
def test_a_rule_that_lets_no_guest_skip_causes_no_write(cloud, ports, netfilter, commands):
    chain, writes = chain_of(netfilter, ports[0]), netfilter.writes
    netfilter.change("iptables", "filter", *(command.format(chain) for command in commands))
    cloud.lose_messages(lambda: None)
    before = netfilter.snapshot()
    cloud.run(100)

    assert (netfilter.snapshot(), netfilter.writes) == (before, writes) and not cloud.damage()


LOGDROP = "-N logdrop", "-A logdrop -j LOG", "-A logdrop -j DROP"


@pytest.mark.parametrize(
    ("commands", "count"),
    [
        (["-I FORWARD -j DROP"], 12),
        (["-I FORWARD -i brq+ -j REJECT"], 12),
        (["-I FORWARD -d 10.0.0.1/32 -j DROP"], 1),
        (["-I neutron-filter-top -m physdev --physdev-in {tap} -j DROP"], 1),
        (["-I {chain} -j DROP"], 1),
        ([*LOGDROP, "-I {chain} -j logdrop"], 1),
        (["-I FORWARD -d 10.0.0.1/32 -j DROP", "-I FORWARD -s 10.9.0.1/32 -j ACCEPT"], 12),
    ],
)
def test_a_block_holds_and_its_ports_are_named(cloud, ports, netfilter, commands, count):
    names, writes = (
        {"chain": chain_of(netfilter, ports[0]), "tap": ports[0].device},
        netfilter.writes,
    )
    netfilter.change("iptables", "filter", *(command.format(**names) for command in commands))
    cloud.run(30)

    assert netfilter.writes == writes and cloud.damage()
    assert ports[0].device in cloud.named() and len(cloud.named()) == count


def test_a_chain_that_a_block_leads_to_is_watched(cloud, ports, netfilter):
    chain = chain_of(netfilter, ports[0])
    before = list(netfilter.tables["iptables"]["filter"][chain])
    netfilter.change("iptables", "filter", *LOGDROP, f"-I {chain} -j logdrop")
    cloud.run(15)
    netfilter.change("iptables", "filter", "-I logdrop -j ACCEPT")
    cloud.run(0.5)

    assert netfilter.tables["iptables"]["filter"][chain] == before


def test_the_jumps_go_above_a_block_that_a_rule_for_all_has_made_void(cloud, netfilter):
    jumps = list(forward(netfilter))
    netfilter.change("iptables", "filter", f"-I FORWARD {BLOCK}", f"-I FORWARD {ACCEPT_ALL}")
    cloud.run(0.5)

    assert forward(netfilter) == [*jumps, ACCEPT_ALL, BLOCK]


def test_a_block_in_neutrons_chain_outlives_that_chains_repair(cloud, ports, netfilter):
    chain = chain_of(netfilter, ports[0])
    netfilter.change("iptables", "filter", f"-I {chain} 2 {BLOCK}")
    before = netfilter.snapshot()
    netfilter.change("iptables", "filter", f"-I {chain} -j ACCEPT")
    cloud.run(1)

    assert netfilter.snapshot() == before


def test_lost_jumps_go_below_a_block_and_above_a_firewalls_last_word(cloud, netfilter):
    jumps, last_word = list(forward(netfilter)), "-j REJECT --reject-with icmp-host-prohibited"
    netfilter.flush("iptables")
    netfilter.change("iptables", "filter", f"-A FORWARD {BLOCK}", f"-A FORWARD {last_word}")
    cloud.run(1)

    assert forward(netfilter) == [BLOCK, *jumps, last_word]


def test_only_the_tap_that_an_ebtables_rule_lets_past_has_its_jumps_moved(cloud, ports, netfilter):
    rules, tap = netfilter.tables["ebtables"]["nat"]["PREROUTING"], ports[3].device
    own, theirs = [rule for rule in rules if tap in rule], f"-i {tap} -j ACCEPT"
    rest = [rule for rule in rules if tap not in rule]
    netfilter.change("ebtables", "nat", f"-I PREROUTING {theirs}", "-I PREROUTING -i x -j ACCEPT")
    cloud.run(1)

    found = netfilter.tables["ebtables"]["nat"]["PREROUTING"]
    assert found == ["-i x -j ACCEPT", *own, theirs, *rest]


def test_an_accept_that_no_move_can_mend_is_named(cloud, netfilter):
    netfilter.change("iptables", "filter", "-I neutron-filter-top -j ACCEPT")
    before = netfilter.snapshot()
    cloud.run(30)

    assert netfilter.snapshot() == before and "lets guests past" in str(cloud.damage())


def test_a_script_with_several_steps_is_not_interrupted(cloud, netfilter):
    writes = netfilter.writes
    for chain in list(netfilter.tables["iptables"]["filter"])[:5]:
        netfilter.change("iptables", "filter", f"-F {chain}")
        cloud.run(0.1)

    assert netfilter.writes == writes


def test_a_table_that_cannot_be_read_is_not_written_and_is_a_hole(cloud, ports, netfilter):
    netfilter.unprintable.add("filter")
    netfilter.change("iptables", "filter", "-N theirs", by="nft (pid 5)")
    cloud.run(14)
    assert "only nft can show" in cloud.damage()["iptables filter"]
    before = netfilter.snapshot()
    netfilter.load("iptables", "raw", {"PREROUTING": [], "OUTPUT": []})
    netfilter.flush("ip6tables")
    cloud.kernel.delete(BRIDGE)
    cloud.run(60)

    assert netfilter.snapshot() == before and not cloud.kernel.master_of(ports[0].device)
    netfilter.unprintable.clear()
    cloud.run(14)
    cloud.assert_all_is_right()


def test_a_sets_repair_that_keeps_failing_fails_alone(cloud, ports, netfilter):
    before = cloud.heartbeat()["scanner_repairs"]
    netfilter.sets["NIPv4web"].pop()
    cloud.kernel.fails["ipset"] = 10**6
    cloud.run(120)
    cloud.server.update(ports[0], is_enabled=False)
    cloud.kernel.delete(BRIDGE)
    cloud.run(2)

    assert not cloud.kernel.links[ports[0].device].up and cloud.kernel.master_of(ports[1].device)
    assert list(cloud.damage()) == ["ipset NIPv4web"] and not cloud.heartbeat()["parked_devices"]
    assert cloud.heartbeat()["scanner_repairs"] == before + 1  # the bridge's


def test_a_member_that_is_swapped_for_another_is_found(cloud, ports, netfilter):
    netfilter.sets["NIPv4web"] ^= {ports[0].address, "203.0.113.0/24"}
    cloud.run(14)

    cloud.assert_all_is_right()
    assert len(cloud.kernel.checked_flows) == len(ports)


@pytest.mark.parametrize("lost", ["asking", "fetching", "reporting the", "reporting device"])
def test_no_lost_call_holds_up_a_repair(cloud, ports, netfilter, lost):
    cloud.calls.delay = lambda call: 100 if call.what.startswith(lost) else 0.02
    cloud.kernel.delete(ports[0].device)
    cloud.kernel.plug(ports[0])
    cloud.server.set_rules("web", [(22, "web")])
    cloud.run(3)
    before = cloud.kernel.state()
    for program in PROGRAMS:
        netfilter.flush(program)
    cloud.run(0.5)

    assert cloud.kernel.state() == before and cloud.calls.in_flight


def test_a_switch_that_is_turned_off_is_set_on_neutrons_bridges_alone(cloud, ports):
    cloud.kernel.switches["iptables"] = 0
    cloud.run(14)

    assert cloud.kernel.settings_of(BRIDGE)["nf_call_iptables"] and not cloud.damage()
    assert cloud.kernel.switches["iptables"] == 0
    assert len(cloud.kernel.checked_flows) == len(ports)

    cloud.kernel.delete(BRIDGE)
    attach, seen = cloud.kernel.attach, set()
    cloud.kernel.attach = lambda *how: (
        seen.add(cloud.kernel.settings_of(BRIDGE)["nf_call_iptables"]) or attach(*how)
    )
    cloud.run(1)
    assert seen == {1}


def test_a_switch_that_was_off_before_the_agent_started_is_only_named(cloud):
    cloud.kernel.switches["iptables"] = 0
    (port,) = cloud.boot()
    cloud.run(60)

    assert not cloud.kernel.settings_of(BRIDGE)["nf_call_iptables"]
    assert "bridge-nf-call-iptables is off" in str(cloud.damage()) and cloud.named() == {
        port.device
    }


@pytest.mark.parametrize("was_on", [True, False])
def test_an_operators_bridge_meets_iptables_only_if_it_has_before(cloud, was_on):
    cloud.kernel.switches["iptables"] = int(was_on)
    cloud.boot(network="mapped")
    cloud.run(20)
    cloud.kernel.switches["iptables"] = 0
    cloud.run(14)

    assert cloud.kernel.settings_of("brqmapped")["nf_call_iptables"] == was_on
    assert ("bridge-nf-call-iptables is off" in str(cloud.damage())) != was_on


@pytest.mark.parametrize("chain", ["FORWARD", "theirs"])
def test_a_busy_writer_of_its_own_rules_costs_few_small_listings(cloud, netfilter, chain):
    netfilter.change("iptables", "filter", "-N theirs")
    netfilter.commands.clear()
    for number in range(600):
        netfilter.change("iptables", "filter", f"{'-D' if number % 2 else '-I'} {chain} {BLOCK}")
        cloud.run(0.1)
    programs = [command[0] for command in netfilter.commands]

    assert "iptables-save" not in programs
    assert programs.count("iptables-restore") <= (101 if chain == "FORWARD" else 0)

    cloud.run(15)
    assert cloud.loop._scanner_daemon._upkeep.survey.tables["iptables"].is_whole()


def test_a_routine_listing_that_never_ends_is_stopped_and_makes_no_hole(cloud, netfilter):
    netfilter.change("iptables", "filter", "-N theirs")
    cloud.kernel.outputs["iptables-save"] = NEVER_ENDS
    cloud.run(40)
    assert not cloud.damage()

    netfilter.change("iptables", "filter", f"-I FORWARD {ACCEPT_ALL}")
    cloud.set_repair(False)
    cloud.run(2)
    assert ACCEPT_ALL in str(cloud.damage())
    del cloud.kernel.outputs["iptables-save"]
    cloud.set_repair(True)


def test_a_needed_listing_that_a_writer_keeps_from_ending_is_given_up_and_named(cloud, netfilter):
    cloud.kernel.outputs["iptables-save"] = NEVER_ENDS
    netfilter.change("iptables", "filter", f"-I FORWARD {ACCEPT_ALL}")
    for number in range(300):
        netfilter.change("iptables", "filter", f"{'-D' if number % 2 else '-I'} INPUT {BLOCK}")
        cloud.run(0.1)
    assert "TERM, while another program was writing" in cloud.damage()["iptables filter"]

    del cloud.kernel.outputs["iptables-save"]
    cloud.run(14)
    assert not cloud.damage() and forward(netfilter)[0] != ACCEPT_ALL


@pytest.mark.parametrize("is_heard", [True, False])
def test_so_is_one_beside_a_writer_of_sets_or_one_that_begins_later(cloud, netfilter, is_heard):
    cloud.kernel.outputs["iptables-save"] = NEVER_ENDS
    netfilter.notices[Notice("iptables", "filter", None)] = "iptables (pid 8)"
    changes = cloud.loop._scanner_daemon._upkeep.survey.others_changes
    for _ in range(300):
        netfilter.notices.update({OTHER_WRITE: "nft (pid 9)"} if is_heard else {})
        cloud.run(0.1)

    what = cloud.damage()["iptables filter"]
    assert "TERM" in what and ("another program was writing" in what) == is_heard
    # The other programs' rules need not be read again for it.
    assert cloud.loop._scanner_daemon._upkeep.survey.others_changes == changes + 1
    del cloud.kernel.outputs["iptables-save"]


def test_a_program_that_keeps_undoing_ours_is_named_and_not_fought_at_full_speed(
    cloud, netfilter, caplog
):
    for _ in range(600):
        if forward(netfilter)[0] != ACCEPT_ALL:
            netfilter.change("iptables", "filter", f"-I FORWARD {ACCEPT_ALL}", by="felix (pid 3)")
        cloud.run(0.1)

    assert 20 < len(repairs(caplog)) < 28  # twice in 5 s
    assert "felix (pid 3); something keeps undoing" in cloud.damage()["iptables"]


def test_an_address_that_two_members_shared_is_not_brought_back(cloud, ports, netfilter, caplog):
    for addresses in (["10.0.9.9"], []):
        for port in ports[:2]:
            port.shared_addresses = addresses
        cloud.restart() if addresses else cloud.server.set_rules("web", [(22, "web")])
        cloud.run(30)

    assert "10.0.9.9" not in netfilter.sets["NIPv4web"] and not repairs(caplog)


def test_with_repair_off_a_new_member_closes_the_ports_as_under_stock(cloud, netfilter):
    cloud.set_repair(False)
    netfilter.change("iptables", "filter", f"-I FORWARD {ACCEPT_ALL}")
    cloud.server.add(Port(99, "net1", ["web"]))
    cloud.run(3)

    assert forward(netfilter)[-1] == ACCEPT_ALL


def test_slow_looks_take_turns_with_the_ports_and_with_each_other(cloud, netfilter, monkeypatch):
    daemon, looks, most = cloud.loop._scanner_daemon, [], 0
    look = daemon._upkeep.survey.look

    def look_slowly(area):
        looks.append(area)
        cloud.clock.now += 1
        return look(area)

    monkeypatch.setattr(daemon._upkeep.survey, "look", look_slowly)
    for _ in range(40):
        for program in PROGRAMS:
            netfilter.change(program, "nat", "-I PREROUTING -i theirs -j LOG")
        cloud.clock.now += 1
        before = len(looks)
        daemon.make_pass()
        most = max(most, len(looks) - before)

    assert most == 1 and {*PROGRAMS, "ipsets", "links", "entries"} <= set(looks)


@pytest.mark.parametrize("taps", ["--physdev-is-bridged", "--physdev-out tap+", "--physdev-in {}"])
def test_an_accept_in_neutrons_chain_for_all_taps_affects_them_all(cloud, ports, netfilter, taps):
    chain = next(c for c in netfilter.tables["iptables"]["filter"] if c.endswith("-sg-chain"))
    cloud.set_repair(False)
    rule = f"-m physdev {taps.format(ports[0].device)} -j ACCEPT"
    netfilter.change("iptables", "filter", f"-I {chain} {rule}")
    cloud.run(5)
    assert len(cloud.named()) == len(ports)

    cloud.set_repair(True)
    cloud.run(5)
    assert len(cloud.kernel.checked_flows) == len(ports)


@pytest.mark.parametrize("area", ["iptables", "ipsets"])
def test_no_tap_goes_back_while_its_filters_cannot_be_checked(
    cloud, ports, netfilter, monkeypatch, area
):
    with monkeypatch.context() as patches:
        if area == "ipsets":
            patches.setattr(netfilter, "_ipset", None)
        else:
            patches.setattr(cloud.loop.sg_agent.firewall.iptables, "iptables_apply_deferred", True)
        cloud.kernel.delete(BRIDGE)
        cloud.run(30)
        assert not cloud.kernel.master_of(ports[0].device)
        assert "cannot be checked" in cloud.damage()[area]
    cloud.run(15)

    cloud.assert_all_is_right()


def flush_only(netfilter, program, table):
    chains = netfilter.tables[program][table]
    netfilter.change(program, table, *(f"-F {chain}" for chain in chains))
    return [f"-X {chain}" for chain in chains if not chain.isupper()]


@pytest.mark.parametrize("is_nft", [True, False])
@pytest.mark.parametrize(
    ("program", "table"), [("iptables", "filter"), ("iptables", "raw"), ("ebtables", "nat")]
)
def test_a_script_may_pause_for_two_seconds_before_it_deletes_the_chains(
    cloud, ports, netfilter, program, table, is_nft
):
    netfilter.is_nft = is_nft
    for port in ports if table == "raw" else ():  # then all of its chains are empty by nature
        port.owner = "network:dhcp"
    cloud.restart()
    cloud.run(20)
    deletes, writes = flush_only(netfilter, program, table), netfilter.writes
    for _ in range(20):
        cloud.status()
        cloud.run(0.1)
    assert netfilter.writes == writes
    netfilter.change(program, table, *deletes)
    cloud.run(0.5)

    cloud.assert_all_is_right()


def test_empty_chains_are_filled_within_three_seconds_beside_a_busy_writer(cloud, netfilter):
    before = set(cloud.kernel.rules())
    flush_only(netfilter, "iptables", "filter")
    for number in range(28):
        netfilter.change("iptables", "filter", f"{'-D' if number % 2 else '-I'} FORWARD {BLOCK}")
        cloud.run(0.1)

    assert set(cloud.kernel.rules()) == before


def test_only_the_table_whose_chains_stand_empty_waits(cloud, ports, netfilter):
    flush_only(netfilter, "iptables", "nat")
    netfilter.change("iptables", "filter", *flush_only(netfilter, "iptables", "filter"))
    cloud.run(1)
    assert cloud.allows(ports[0], 22) and not netfilter.rules("iptables", ["nat"])

    cloud.run(2)
    cloud.assert_all_is_right()


EXCEPTION = "-s 10.9.0.1/32 -j ACCEPT"


def test_the_jumps_stay_below_a_chain_of_bans_while_it_is_reloaded(cloud, netfilter):
    netfilter.change("iptables", "filter", "-N bans", f"-A bans {BLOCK}", "-I FORWARD -j bans")
    cloud.run(1)
    netfilter.change("iptables", "filter", "-F bans", f"-A bans {EXCEPTION}")
    cloud.run(30)
    assert forward(netfilter)[0] == "-j bans" and "undo a block" in str(cloud.damage())

    netfilter.change("iptables", "filter", "-D FORWARD -j bans", "-F bans", "-X bans")
    cloud.run(15)
    netfilter.change("iptables", "filter", "-N bans", f"-A bans {EXCEPTION}", "-I FORWARD -j bans")
    cloud.run(1)
    assert forward(netfilter)[-1] == "-j bans"


@pytest.mark.parametrize("mark", ["-j MARK --set-xmark 0x7/0xffffffff", "-m recent --set"])
def test_the_jumps_stay_below_a_mark_for_which_another_rule_may_drop(cloud, netfilter, mark):
    netfilter.change("iptables", "filter", f"-I FORWARD {mark}", f"-I FORWARD {EXCEPTION}")
    cloud.run(30)

    assert forward(netfilter)[:2] == [EXCEPTION, mark] and cloud.damage()


def test_an_exception_to_a_ports_quarantine_stays_and_is_named(cloud, ports, netfilter):
    chain = chain_of(netfilter, ports[0])
    netfilter.change("iptables", "filter", f"-I {chain} -j DROP", f"-I {chain} {EXCEPTION}")
    before = netfilter.snapshot()
    cloud.run(30)

    assert netfilter.snapshot() == before and cloud.named() == {ports[0].device}


def test_a_hole_that_no_repair_closes_is_closed_by_a_new_member_as_under_stock(cloud, netfilter):
    netfilter.change("iptables", "filter", f"-I FORWARD {BLOCK}", f"-I FORWARD {EXCEPTION}")
    cloud.lose_messages(lambda: None)
    cloud.run(30)
    assert forward(netfilter)[0] == EXCEPTION

    cloud.server.add(Port(99, "net1", ["web"]))
    cloud.run(3)
    assert forward(netfilter)[-2:] == [EXCEPTION, BLOCK]


@pytest.mark.parametrize("way", ["-j", "-g"])
def test_lost_jumps_go_below_a_list_of_allowed_addresses(cloud, netfilter, way):
    jumps, only = list(forward(netfilter)), ["-A only -s 10.9.0.1/32 -j RETURN", "-A only -j DROP"]
    netfilter.change("iptables", "filter", "-N only", *only, "-F FORWARD", f"-A FORWARD {way} only")
    cloud.run(1)

    assert forward(netfilter) == [f"{way} only", *jumps]

"""What differs in the ipsets, the entries, the limits and the connections."""

import pytest

from scanner.netlink.queries import Entry
from scanner.neutron.firewall.review import Suspect
from scanner.neutron.host.compare.connections import in_connections
from scanner.neutron.host.compare.entries import in_entries, is_tunnel_wired, of_local_ports
from scanner.neutron.host.compare.limits import in_limits
from scanner.neutron.host.compare.sets import in_sets
from scanner.neutron.host.state import Action, Difference, Verb
from tests.unit.neutron.hosts import NETWORKS, observed

A, B, C = "10.0.0.1", "10.0.0.2", "10.0.0.3"
USERS = {"web": ["tapa"], "db": ["tapb"], "new": []}


@pytest.mark.parametrize(
    ("found", "what", "added", "deleted"),
    [
        ({A: True}, f"lacks {B}", (B,), ()),
        ({A: True, B: True, C: True}, f"has {C}", (), (C,)),
        ({C: True}, f"has {C}", (A, B), (C,)),
        ({A: True, C: False}, f"lacks {B}", (B,), ()),
    ],
)
def test_a_set_gets_its_members_and_a_stranger_is_a_hole(found, what, added, deleted):
    differences = in_sets({"web": {A, B}}, {"web": found}, USERS)

    remedy = [Action(Verb.WRITE_SETS, "web", (("web", False, added, deleted),))]
    assert list(differences) == [
        Difference("ipset web", f"ipset web {what}", ["tapa"], remedy, is_hole=bool(deleted))
    ]


@pytest.mark.parametrize("members", [{A: True}, {A: False}, {A: True, C: False}])
def test_a_nomatch_member_is_a_block_and_stays(members):
    assert not list(in_sets({"web": {A}}, {"web": members, "theirs": {B: True}}, USERS))


def test_the_sets_that_are_gone_come_back_together():
    differences = in_sets({"web": {B, A}, "db": set(), "new": set()}, {"new": {}}, USERS)

    remedy = [Action(Verb.WRITE_SETS, "", (("db", True, (), ()), ("web", True, (A, B), ())))]
    assert list(differences) == [
        Difference("ipsets", "the ipsets [db, web] are gone", {"tapa", "tapb"}, remedy)
    ]


@pytest.mark.parametrize(
    ("network", "links", "is_wired"),
    [
        (NETWORKS["vxlan"], {}, True),
        (NETWORKS["vxlan"], {"uplink": None}, False),
        (NETWORKS["vxlan"], {"uplink": {"up": False}}, False),
        (NETWORKS["vxlan"], {"uplink": {"master": None}}, False),
        (NETWORKS["vxlan"], {"uplink": {"master": "br0"}}, False),
        (NETWORKS["vxlan"]._replace(has_segment=False), {}, False),
        (NETWORKS["vlan"], {}, False),
        (NETWORKS["local"], {}, False),
    ],
)
def test_entries_are_touched_only_on_a_tunnel_that_serves_the_network(network, links, is_wired):
    assert is_tunnel_wired(network, observed(network, **links)) is is_wired


MAC, OTHER_MAC = "fa:16:3e:00:00:0a", "fa:16:3e:00:00:0b"
ONE, OTHER = Entry(MAC, "192.0.2.2"), Entry(OTHER_MAC, "192.0.2.2")
ADD, DELETE = (
    Action(Verb.ADD_ENTRIES, "uplink", {ONE}),
    Action(Verb.DELETE_ENTRIES, "uplink", {OTHER}),
)


@pytest.mark.parametrize(
    ("wanted", "stale", "found", "remedy", "words"),
    [
        ({ONE}, set(), {ONE, OTHER}, None, None),
        ({Entry(MAC, "2001:db8::1", is_neighbour=True)}, set(), set(), None, None),
        ({ONE, OTHER}, set(), {OTHER}, [ADD], "uplink lacks 1 of"),
        (set(), {OTHER}, {OTHER}, [DELETE], "uplink has 1 entries"),
        ({ONE}, {OTHER}, {OTHER}, [DELETE, ADD], "network and lacks 1 of"),
    ],
)
def test_missing_entries_come_back_and_only_stale_ones_go(wanted, stale, found, remedy, words):
    differences = list(in_entries(NETWORKS["vxlan"], wanted, stale, found))

    expected = [("the entries of uplink", ["tapa"], remedy)] if remedy else []
    assert [(each.subject, each.taps, each.remedy) for each in differences] == expected
    assert all(words in each.what for each in differences)


@pytest.mark.parametrize(
    ("owner", "entry", "is_stale"),
    [
        ("compute:nova", ONE, True),
        ("compute:nova", Entry(OTHER_MAC, A, is_neighbour=True), True),
        ("compute:nova", OTHER, False),
        ("compute:nova", Entry(OTHER_MAC, A), False),
        ("compute:nova", Entry(MAC, B, is_neighbour=True), False),
        ("network:ha_router_replicated_interface", ONE, False),
    ],
)
def test_an_entry_is_stale_if_a_port_that_is_only_here_has_its_mac_or_address(
    owner, entry, is_stale
):
    port = {"device_owner": owner, "mac_address": MAC.upper(), "fixed_ips": [{"ip_address": A}]}

    assert of_local_ports([port], {entry}) == ({entry} if is_stale else set())


@pytest.mark.parametrize(
    ("found", "what", "set_again"),
    [
        ({"root": "tbf", "ingress": "ingress"}, None, None),
        ({}, "lost its bandwidth limit", ["root", "ingress"]),
        ({"root": "htb"}, "lost its bandwidth limit", ["ingress"]),
        (
            {"root": "tbf", "ingress": "clsact"},
            "a clsact qdisc in place of its bandwidth limit",
            [],
        ),
    ],
)
def test_a_lost_limit_comes_back_but_not_over_anothers_qdisc(found, what, set_again):
    differences = list(in_limits("tapa", ["root", "ingress"], found))

    expected = [("the limits of tapa", f"tapa has {what}", ["tapa"])] if what else []
    assert [each[:3] for each in differences] == expected
    for each in differences:
        assert list(each.remedy) == [Action(Verb.SET_LIMIT, "tapa", hook) for hook in set_again]
        assert bool(each.advice) != bool(set_again)


@pytest.mark.parametrize(
    ("commands", "count", "advice"),
    [
        ("a", "a connection", "a"),
        ("aa", "2 connections", "a"),
        ("cba", "3 connections", "a ; b ; c"),
        ("abcde", "5 connections", "a ; b ; c (and then 2 more)"),
    ],
)
def test_connections_are_named_with_the_commands_that_cut_them(commands, count, advice):
    (found,) = in_connections(Suspect("tapa", False, "", command) for command in commands)

    assert count in found.what and found.advice == f"to cut, run: {advice}"


def test_only_a_connection_that_is_certainly_forbidden_makes_a_port_unsound():
    suspects = [Suspect("tapa", True, "", "a"), Suspect("tapa", False, "", "a")]

    certain, in_doubt = in_connections(suspects)

    assert certain.subject != in_doubt.subject and certain.taps == in_doubt.taps == ["tapa"]
    assert "tapa" in certain.subject and "repair is off" in certain.what and not certain.is_notice
    assert "tapa" in in_doubt.subject and "another port" in in_doubt.what and in_doubt.is_notice

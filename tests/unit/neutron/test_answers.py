import pytest

from scanner.neutron.firewall.answers import Answers


def info(rules, members):
    groups, addresses = {"web": rules}, {"web": {"IPv4": members}}
    return {"devices": {}, "security_groups": groups, "sg_member_ips": addresses}


@pytest.mark.parametrize("order", [1, -1])
def test_the_call_that_was_made_last_counts_whichever_is_answered_last(order):
    answers = Answers()
    calls = [(1, info([{"protocol": "tcp"}], [("10.0.0.1", None)]), True), (2, info([], []), False)]
    for call in calls[::order]:
        answers.take(*call)

    assert (answers.rules, answers.members) == ({"web": []}, {"web": {"IPv4": []}})


def answer(ports=(), rules=(), members=()):
    devices = {f"id of {tap}": {"device": tap} for tap in ports}
    return {"devices": devices, "security_groups": dict(rules), "sg_member_ips": dict(members)}


def test_another_updates_ports_and_groups_are_left_to_it():
    answers = Answers()

    answers.take(1, answer(["tapa"], {"web": []}, {"empty": {}}), is_own=True)
    answers.take(2, answer(["tapb"], {"db": []}, {"db": {"IPv4": []}}), is_own=False)

    assert answers.ports == {"tapa": {"device": "tapa"}}
    assert (answers.rules, answers.members) == ({"web": []}, {"empty": {}})


@pytest.mark.parametrize("field", ["remote_group_id", "remote_address_group_id"])
def test_a_newer_rule_brings_the_members_that_it_admits(field):
    answers, members = Answers(), {"db": {"IPv4": [("10.0.0.1", None)], "IPv6": []}}

    answers.take(1, answer(rules={"web": []}), is_own=True)
    answers.take(2, answer(rules={"web": [{field: "db"}]}, members=members), is_own=False)

    assert answers.members == members

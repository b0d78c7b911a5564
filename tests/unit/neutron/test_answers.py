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

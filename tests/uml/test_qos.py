"""A limit on what a guest sends needs the kernel's `act_police`."""

import re

import pytest

from tests.uml.ends import can_open

pytestmark = pytest.mark.timeout(1800)

LIMITS = {"tbf": "1Mbit", "police": "2Mbit"}


def limits(vm):
    shown = vm.host.shell(f"tc qdisc show dev {vm.name}; tc filter show dev {vm.name} ingress")
    return dict(re.findall(r"(tbf|police) .*?rate (\w+)", shown))


def test_limits_that_are_deleted_by_hand_come_back(stack, compute, vlan):
    policy = stack.create("policy", "qos/policies", name="slow")["id"]
    for direction, kbps in (("ingress", 1000), ("egress", 2000)):
        rule = {"bandwidth_limit_rule": {"max_kbps": kbps, "direction": direction}}
        stack.api("POST", f"qos/policies/{policy}/bandwidth_limit_rules", rule)
    # A port for each, so that the repair of one limit cannot bring back the other.
    vms = {qdisc: vlan.booted(qos_policy_id=policy) for qdisc in ("root", "ingress")}
    stack.until(lambda: all(limits(vm) == LIMITS for vm in vms.values()), every=1)

    for qdisc, vm in vms.items():
        compute.shell(f"tc qdisc delete dev {vm.name} {qdisc}")

    stack.until(lambda: all(limits(vm) == LIMITS for vm in vms.values()), every=2)
    for vm in vms.values():
        assert can_open(vlan.far, vm.end) and "unplugged" not in vm.news()

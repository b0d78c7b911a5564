"""Neutron's own QoS extension and driver, with `tc` in memory and a fake clock."""

from types import SimpleNamespace as Object
from unittest import mock

import pytest
from neutron.agent.l2.extensions import qos
from neutron.plugins.ml2.drivers.linuxbridge.agent.extension_drivers import qos_driver


def policy(name, kbps=None, dscp=None):
    rule = Object(direction="egress", should_apply_to_port=lambda _: True, id=name)
    rule.rule_type = "bandwidth_limit" if kbps else "dscp_marking"
    rule.max_kbps, rule.max_burst_kbps, rule.dscp_mark = kbps, 10, dscp
    return Object(id=name, rules=[rule])


class Qos:
    def __init__(self, cloud, monkeypatch):
        self.cloud, self.limits, self.pulls, self.policy_of = cloud, {}, [], {}
        self.policies = {"slow": policy("slow", 100), "marked": policy("marked", dscp=16)}
        driver = qos_driver.QosLinuxbridgeAgentDriver()
        driver.consume_api(Object(get_iptables_manager=lambda: firewall.iptables))
        firewall, driver._get_tc_wrapper = cloud.loop.sg_agent.firewall, self._tc
        driver.initialize()
        self.extension = extension = qos.QosAgentExtension()
        extension.qos_driver, extension.policy_map = driver, qos.PortPolicyMap()
        extension.resource_rpc = self
        manager = cloud.loop.ext_manager = mock.MagicMock(names=lambda: ["qos"])
        manager.__getitem__.return_value = Object(obj=extension)
        manager.handle_port, manager.delete_port = extension.handle_port, extension.delete_port
        details = cloud.server._details
        cloud.server._details = lambda p: {**details(p), "qos_policy_id": self.policy_of.get(p.id)}
        monkeypatch.setattr("scanner.neutron.host.survey.Survey._in_limits", lambda *_: ())

    def boot(self, name, count=1):
        ports = self.cloud.boot(count)
        self.policy_of.update({port.id: name for port in ports})
        return ports

    def pull(self, context, kind, name):
        self.pulls.append(name)
        return self.policies[name]

    def _tc(self, port):
        def set_limit(kbps, burst):
            self.cloud.kernel.may_fail("tc")
            self.limits[port["device"]] = kbps

        return Object(
            set_filters_bw_limit=set_limit,
            update_filters_bw_limit=set_limit,
            delete_filters_bw_limit=lambda: self.limits.pop(port["device"], None),
            delete_tbf_bw_limit=lambda: None,
        )


@pytest.fixture
def host(cloud, monkeypatch):
    return Qos(cloud, monkeypatch)


@pytest.mark.parametrize("failures", [0, 1])
def test_a_port_is_active_only_with_its_limit(cloud, host, failures):
    cloud.kernel.fails["tc"] = failures
    (port,) = host.boot("slow")
    while port.status != "ACTIVE":
        cloud.run(0.01)

    assert host.limits == {port.device: 100}


def test_a_lost_call_for_a_policy_holds_only_that_policys_ports(cloud, host):
    cloud.calls.delay = lambda call: 30 if "policy slow" in call.what else 0.02
    held = host.boot("slow", 12)
    cloud.run(1)
    others = host.boot("marked") + cloud.boot()
    cloud.run(6)
    assert {port.status for port in others} == {"ACTIVE"}
    assert "ACTIVE" not in {port.status for port in held}

    cloud.run(60)
    assert {port.status for port in held} == {"ACTIVE"} and len(host.limits) == 12
    assert sorted(host.pulls) == ["marked", "slow"]


def test_an_update_that_overtakes_the_answer_is_not_lost(cloud, host):
    cloud.calls.delay = lambda call: 1 if "policy" in call.what else 0.02
    (port,) = host.boot("slow")
    while not host.pulls:
        cloud.run(0.1)
    host.extension._handle_notification(None, "QosPolicy", [policy("slow", 50)], "updated")
    cloud.run(5)

    assert host.limits == {port.device: 50}


def test_a_new_link_gets_its_limit_though_an_extension_fails_on_the_old_one(cloud, host):
    (port,) = host.boot("slow")
    cloud.run(5)
    cloud.loop.ext_manager.delete_port = mock.Mock(side_effect=RuntimeError)
    cloud.kernel.delete(port.device)
    host.limits.clear()
    cloud.kernel.plug(port)
    cloud.run(5)

    assert host.limits == {port.device: 100}


def test_only_a_change_of_marks_is_applied_and_only_to_their_table(cloud, host):
    cloud.boot()
    cloud.run(5)
    applied, apply = [], cloud.kernel.apply
    cloud.kernel.apply = lambda manager: applied.append(set(manager.ipv4)) or apply(manager)
    (marked,) = host.boot("marked")
    host.boot("slow", 5)
    cloud.boot(5)
    cloud.run(5)
    assert applied[1:] == [{"mangle"}] and "DSCP" in str(cloud.kernel.rules())

    cloud.kernel.fails["iptables"] = 1
    cloud.kernel.delete(marked.device)
    cloud.run(3)
    assert "DSCP" not in str(cloud.kernel.rules())

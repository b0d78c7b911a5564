"""`daemon_loop` on the real kernel, with a stand-in server for the faults."""

import itertools
import re
import subprocess
from unittest import mock

import oslo_messaging
import pytest
from neutron.agent.linux import utils
from neutron.conf import service as service_options
from neutron.conf.agent import common as agent_options
from oslo_config import cfg

from scanner.core.retry import RetryPolicy
from scanner.neutron import ScannerManagerMixin, daemon
from scanner.neutron.firewall import filters
from scanner.neutron.pipeline import backlog, faults
from tests.helpers import PATIENCE, until
from tests.neutron.world import World

pytestmark = pytest.mark.each_release


@pytest.fixture
def make_world(host, monkeypatch):
    monkeypatch.setattr(faults, "OUTAGE_BACKOFF", RetryPolicy(1, 0.01, 0.01))
    monkeypatch.setattr(filters, "_RULES_EVERY", 0.01)
    worlds = []
    yield lambda **how: worlds.append(World(host, **how)) or worlds[-1]
    for world in worlds:
        world.loop.stop()
        world.thread.join(PATIENCE)
        assert not world.thread.is_alive()
        if isinstance(world.loop.mgr, ScannerManagerMixin):
            world.loop.mgr.device_scanner.close()
        world.writer.close()


@pytest.fixture
def world(make_world):
    world = make_world()
    world.start_with("tap0", "tap1")
    return world


ADDED = ["prepare", "details", "plug", "up"]
UPDATED = ["refresh", "details", "plug", "up"]


def update(world, device):
    world.loop.rpc_callbacks.port_update(None, device=device)


def lose_events(world):
    feed = world.loop.mgr.device_scanner._feeds.last
    with feed.lock:
        feed.source.needs_dump = True


def test_a_new_device_is_one_pass_though_we_change_it_ourselves(world):
    world.plug("tap2")
    world.barrier()

    assert world.of("tap2") == ADDED and world.of("tap0") == []


def test_every_rpc_wakes_the_loop(world):
    for count in (1, 2):
        update(world, "tap0")
        until(lambda count=count: world.of("tap0") == UPDATED * count)
    world.loop.rpc_callbacks.security_groups_rule_updated(None, device="tap1")

    assert until(lambda: world.of("tap1")) == ["refresh"]


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_a_replug_is_reported_down_before_its_details_and_keeps_its_filters(world, same_ifindex):
    world.hooks["plug"] = lambda d: d == "tap2" and world.host.rebuild("tap0", same_ifindex)
    world.plug("tap2")

    until(lambda: "up" in world.of("tap0"))
    assert world.of("tap0") == ["down", *UPDATED]


def test_a_sync_never_reports_a_device_down(world):
    world.host.rebuild("tap0")
    until(lambda: "up" in world.of("tap0"))
    world.calls.clear()
    world.loop.fullsync = True
    world.barrier()

    until(lambda: "up" in world.of("tap0") and "up" in world.of("tap1"))
    assert world.of("tap0") == world.of("tap1") == ADDED


def test_survivors_of_an_overflow_are_updated_and_not_reported_down(world):
    lose_events(world)
    world.barrier()

    assert world.of("tap0") == UPDATED


def test_a_dying_tap_has_no_details_fetched(world):
    world.hooks["refresh"] = lambda device: world.host.set("tap0", up=False)
    world.hooks["details"] = lambda device: world.host.delete("tap0")
    world.loop.rpc_callbacks.updated_devices.add("tap0")
    update(world, "tap1")

    until(lambda: "down" in world.of("tap0"))
    assert world.of("tap0") == ["refresh", "down"]


def test_a_tap_that_is_merely_down_is_processed_after_the_hold(world):
    world.host.set("tap0", up=False)
    update(world, "tap0")

    assert until(lambda: world.host.link("tap0").up)


def test_an_admin_down_tap_goes_down_again_without_a_pass(world):
    world.admin_down.add("tap0")
    update(world, "tap0")
    until(lambda: not world.host.link("tap0").up)
    for _ in range(2):
        world.host.set("tap0", up=True)
        until(lambda: not world.host.link("tap0").up)

    assert world.of("tap0") == UPDATED[:-1]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("prepare", RuntimeError),
        ("details", RuntimeError),
        ("plug", RuntimeError),
        ("up", oslo_messaging.RemoteError),
    ],
)
def test_a_device_that_always_fails_is_parked_alone_and_stays_added(world, step, error):
    world.fail(step, "tap3", error)
    world.hooks["refresh"] = lambda d: d == "tap1" and [*map(world.host.add_tap, ["tap3", "tap4"])]
    update(world, "tap1")

    until(world.parked)
    until(lambda: "up" in world.of("tap4"))
    world.barrier()
    assert world.of("tap0") == [] and "refresh" not in world.of("tap3")
    assert 3 <= world.of("tap3").count(step) <= 4  # the batch that found it is not counted


def test_a_failed_replug_is_retried_as_a_replug(world):
    world.fail("down", "tap0", times=1)
    world.hooks["plug"] = lambda device: device == "tap2" and world.host.rebuild("tap0")
    world.plug("tap2")

    until(lambda: "up" in world.of("tap0"))
    assert world.of("tap0") == ["down", "down", *UPDATED] and world.of("tap1") == []


def test_a_failed_removal_is_retried_and_the_others_go_on(world):
    world.fail("down", "tap0")
    world.host.delete_all(["tap0", "tap1"])

    until(world.parked)
    assert "down" in world.of("tap1") and world.of("tapz1") == []
    world.calls.clear()
    world.hooks.clear()
    world.plug("tap0")
    world.barrier()
    assert world.of("tap0") == ["down", *ADDED] and not world.parked()


def test_a_refilter_is_not_lost_with_another_devices_failure(world):
    world.fail("prepare", "tap2", times=1)
    world.hooks["plug"] = lambda device: (
        device == "tap1"
        and (
            world.devices_to_refilter.add("tap0"),
            world.host.add_tap("tap2"),
        )
    )
    update(world, "tap1")

    until(lambda: "up" in world.of("tap2") and world.of("tap0"))
    assert world.of("tap0") == ["refresh"]


@pytest.mark.parametrize("step", ["prepare", "details"])
def test_an_outage_syncs_and_parks_nobody(world, step):
    for what in (step, step.replace("prepare", "unfilter")):
        world.fail(what, error=oslo_messaging.MessagingTimeout)
    world.host.add_tap("tap2")
    until(lambda: sum(what == step for what, _ in list(world.calls)) > 20)

    assert not world.parked()
    world.hooks.clear()
    until(lambda: all("up" in world.of(f"tap{number}") for number in range(3)))
    assert not any(what == "down" for what, _ in world.calls)


def test_a_start_sets_all_filters_at_once_and_ends_before_its_flag_is_cleared(host, make_world):
    world, iterations = make_world(), set()
    for number in range(200):
        host.add_tap(f"tap{number}")
    world.hooks["up"] = lambda device: iterations.add(world.loop.iter_num)
    world.thread.start()

    until(lambda: world.loop.iter_num)
    assert [len(devices) for devices in world.filtered if devices] == [200]
    assert iterations == {0}


def test_a_manager_without_a_scanner_is_polled(make_world):
    world = make_world(manager_bases=(), interval=0.01)
    world.start_with("tap0")
    world.hooks["plug"] = lambda device: device == "tap2" and world.host.rebuild("tap0")
    world.plug("tap2")

    until(lambda: "up" in world.of("tap0"))
    assert world.of("tap0") == ["down", *UPDATED]


def test_a_subclass_of_the_manager_still_chooses_the_devices(make_world):
    class Choosy(ScannerManagerMixin):
        def get_all_devices(self):
            return super().get_all_devices() - {"tapnot"}

    world = make_world(manager_bases=(Choosy,))
    world.start_with()
    world.host.add_tap("tapnot")
    world.barrier()

    assert world.of("tapnot") == []


def test_a_replug_is_reported_down_once_though_its_last_step_keeps_failing(world):
    world.loop.ext_manager.handle_port.side_effect = RuntimeError
    world.host.rebuild("tap0")

    until(world.parked)
    assert [what for what in world.of("tap0") if what in ("down", "up")] == ["down", *["up"] * 3]


def test_an_update_buys_a_parked_device_one_attempt(world):
    world.fail("plug", "tap0")
    update(world, "tap0")
    until(world.parked)
    world.hooks.clear()
    update(world, "tap0")

    until(lambda: "up" in world.of("tap0") and not world.parked())


def test_a_refilter_that_comes_during_a_failing_pass_is_not_lost(world):
    world.hooks["down"] = lambda device: world.devices_to_refilter.add("tap1")
    world.fail("refresh", "tap0", times=1)
    world.hooks["plug"] = lambda device: device == "tap2" and world.host.rebuild("tap0")
    world.plug("tap2")

    until(lambda: "up" in world.of("tap0") and world.of("tap1"))
    assert world.of("tap1") == ["refresh"]


def test_a_server_that_only_reads_delays_no_port_for_a_cooldown(world, monkeypatch):
    monkeypatch.setattr(backlog, "_LONGEST_SERVER_WAIT", 0.05)
    world.fail("up", error=oslo_messaging.RemoteError)
    names = [world.host.add_tap(f"tap{number}").name for number in range(2, 12)]
    until(lambda: world.parked() == len(names))

    world.hooks.clear()
    until(lambda: not world.parked())
    assert world.of("tap0") == []


def test_a_plug_that_returns_false_is_parked(world):
    world.loop.mgr.plug_interface = lambda network, segment, device, owner: device != "tap2"
    world.host.add_tap("tap2")

    until(world.parked)
    assert world.of("tap2") == ["prepare", *["details", "down"] * 3]


def test_extensions_forget_a_re_created_device_before_they_get_it_again(world):
    world.loop.ext_manager.reset_mock()
    world.host.rebuild("tap0")

    until(lambda: world.loop.ext_manager.handle_port.called)
    forget, handle = world.loop.ext_manager.mock_calls
    assert forget == mock.call.delete_port(None, {"device": "tap0", "port_id": "tap0"})
    assert handle.args[1]["device"] == "tap0"


@pytest.mark.parametrize("step", ["down", "unfilter"])
def test_a_tap_that_comes_back_as_its_rules_are_due_to_go_ends_with_them(world, monkeypatch, step):
    monkeypatch.setattr(backlog, "KEEP_FILTERS", 0)
    world.loop.mgr.delete_arp_spoofing_protection = lambda taps: world.note("unprotect", *taps)
    world.hooks[step] = world.host.add_tap
    world.host.delete("tap0")

    until(lambda: "up" in world.of("tap0"))
    assert world.of("tap0") == ["down", *["unfilter"] * (step == "unfilter"), *ADDED]


@pytest.mark.parametrize("load", ["start", "overflow", "updates"])
def test_a_new_tap_goes_in_the_next_batch_while_600_are_processed(
    host, make_world, monkeypatch, load
):
    monkeypatch.setattr(daemon, "_LONGEST_PASS", 0)  # as our steps here take no time
    world, names = make_world(), [host.add_tap(f"tap{number}").name for number in range(600)]
    if load != "start":
        world.start_with()
        until(lambda: world.loop.iter_num)
        world.calls.clear()
    plugs = itertools.count()
    world.hooks["plug"] = lambda device: next(plugs) == 50 and host.add_tap("tapnew")
    if load == "start":
        world.thread.start()
    elif load == "overflow":
        lose_events(world)
    else:
        world.loop.rpc_callbacks.updated_devices.update(names)
    update(world, "tap0")

    until(lambda: "up" in world.of("tapnew"))
    assert [device for what, device in world.calls if what == "up"].index("tapnew") <= 50 + 8
    host.delete_all(names)


def test_a_subclass_keeps_its_own_keys_and_its_replugs(make_world):
    world = make_world()
    scan, process, seen = world.loop.scan_devices, world.loop.process_network_devices, []
    world.loop.scan_devices = lambda **how: {**scan(**how), "mine": 1}
    world.loop.process_network_devices = lambda info: seen.append(info["mine"]) or process(info)
    world.start_with("tap0", "tap1")
    world.hooks["plug"] = lambda device: device == "tap2" and world.host.rebuild("tap0")
    world.plug("tap2")

    until(lambda: "up" in world.of("tap0"))
    assert world.of("tap0") == ["down", "refresh", *UPDATED] and set(seen) == {1}


class TestWithIptables:
    @pytest.fixture(autouse=True)
    def firewall(self, tmp_path, mocker):
        iptables = "neutron.agent.linux.iptables_firewall.IptablesFirewallDriver"
        agent_options.register_root_helper(cfg.CONF)
        cfg.CONF.set_override("firewall_driver", iptables, "SECURITYGROUP")
        cfg.CONF.set_override("enable_ipset", False, "SECURITYGROUP")
        cfg.CONF.set_override("lock_path", str(tmp_path), "oslo_concurrency")
        if hasattr(service_options, "RPC_EXTRA_OPTS"):
            service_options.register_service_opts(service_options.RPC_EXTRA_OPTS, cfg.CONF)
        conntrack = mocker.patch("neutron.agent.linux.ip_conntrack.get_conntrack").return_value
        conntrack.get_device_zone.return_value = 4097
        execute = utils.execute

        def without_privsep(*args, **how):
            return execute(*args, **{**how, "run_as_root": False, "privsep_exec": False})

        mocker.patch.object(utils, "execute", without_privsep)

    def filtered(self):
        return set(re.findall(r"--physdev-in (tap\S+)", subprocess.getoutput("iptables-save")))

    def test_a_restart_leaves_every_running_vm_filtered(self, host, make_world):
        names, counts = {host.add_tap(f"tap{number}").name for number in range(12)}, []
        for _ in range(2):
            world = make_world()
            world.use_iptables()
            world.hooks["up"] = lambda device: counts.append(len(self.filtered()))
            world.thread.start()
            until(lambda world=world: world.loop.iter_num)
            world.loop.stop()

        assert counts == [len(names)] * 24

    def test_a_port_without_rules_whose_filters_fail_does_not_stop_a_restart(self, make_world):
        for devices in (["tap0"], ["tapbad", "tap1"]):
            world = make_world()
            world.use_iptables()
            world.fail("security groups", "tapbad")
            for name in devices:
                world.host.add_tap(name)
            world.thread.start()
            until(lambda world=world, last=devices[-1]: "up" in world.of(last))
            world.loop.stop()

        assert self.filtered() == {"tap0", "tap1"}

    def test_a_rule_that_iptables_refuses_holds_only_its_own_groups_ports(self, make_world):
        world = make_world()
        ask, rule = world.security_group_info_for_devices, {"direction": "ingress"}
        rules = {
            "tap0": [{**rule, "ethertype": "IPv4", "protocol": "sctp"}],
            "tap1": [{**rule, "ethertype": "IPv4", "protocol": p} for p in ("gre", "no-such")],
        }

        def with_groups(context, devices):
            info = ask(context, devices)
            for device in rules.keys() & devices:
                info["devices"][device]["security_groups"] = [device]
                info["security_groups"][device] = rules[device]
            return info

        world.security_group_info_for_devices = with_groups
        world.use_iptables()
        for device in rules:
            world.host.add_tap(device)
        world.thread.start()
        until(lambda: world.parked() and "up" in world.of("tap0"))

        saved = subprocess.getoutput("iptables-save")
        assert "no-such" in world.loop.agent_state["configurations"]["scanner_parked"]["tap1"]
        assert "-p sctp" in saved and "-p gre" in saved and "-try" not in saved
        assert self.filtered() == {"tap0", "tap1"} and world.of("tap1") == []

    def test_finding_whose_fault_it_was_leaves_the_firewall_whole(self, make_world):
        world = make_world()
        world.use_iptables()
        world.start_with()
        world.fail("details", "tap0", times=1)
        world.plug("tap0")
        world.plug("tap1")

        assert self.filtered() == {"tap0", "tap1", "tapz1", "tapz2"}

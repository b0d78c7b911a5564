"""`daemon_loop` on the real kernel, with a stand-in server for the faults."""

import collections
import threading
from unittest import mock

import oslo_messaging
import pytest
from neutron.common import config
from neutron.plugins.ml2.drivers.agent import _agent_manager_base as base
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop

from scanner.cli.poller import Poller
from scanner.netlink.writer import Writer
from scanner.neutron import ScannerLoopMixin, ScannerManagerMixin
from scanner.neutron import loop as loop_module
from scanner.retry import RetryPolicy
from tests.helpers import PATIENCE, until

config.register_common_config_options()


class Callbacks(base.CommonAgentManagerRpcCallBackBase):
    def port_update(self, context, device):
        self.updated_devices.add(device)

    def security_groups_rule_updated(self, context, device):
        self.sg_agent.devices_to_refilter.add(device)

    security_groups_member_updated = security_groups_rule_updated


class Loop(ScannerLoopMixin, CommonAgentLoop):
    scanner_max_attempts, scanner_retry_delay = 3, 0.01

    def _validate_manager_class(self):
        pass


class World:
    """The server, the firewall and the manager. `calls` has (what, device) in order."""

    def __init__(self, host, manager_bases=(ScannerManagerMixin,), interval=600):
        self.host, self.calls, self.batches, self.admin_down = host, [], [], set()
        self.hooks = collections.defaultdict(lambda: lambda device: None)
        self.devices_to_refilter = set()
        self.writer, self.barriers = Writer(), 0
        manager = type("Manager", (*manager_bases, Manager), {})(self)
        loop = self.loop = Loop(manager, interval, None, "type", "binary")
        loop.network_ports, loop.fullsync = collections.defaultdict(list), False
        loop.context, loop.ext_manager, loop.state_rpc = None, mock.Mock(), mock.Mock()
        loop.agent_state = {"configurations": {}}
        loop.failed_report_state = False
        with mock.patch.object(CommonAgentLoop, "setup_rpc"):
            loop.plugin_rpc = loop.sg_agent = self
            loop.agent_id, loop.rpc_callbacks = "id", Callbacks(None, loop, self)
            loop.setup_rpc()
        self.thread = threading.Thread(target=loop.daemon_loop, daemon=True)

    def note(self, what, *devices):
        for device in sorted(devices):
            self.calls.append((what, device))
            self.hooks[what](device)

    def fail(self, what, only=None, error=RuntimeError, times=10**6):
        left = iter(range(times))

        def hook(device):
            if only in (None, device) and next(left, None) is not None:
                raise error("no luck")

        self.hooks[what] = hook

    def of(self, device):
        return [what for what, other in list(self.calls) if other == device]

    def plug(self, *devices):
        for device in devices:
            self.host.add_tap(device)
        until(lambda: all("up" in self.of(device) for device in devices))

    def start_with(self, *devices):
        self.thread.start()
        self.plug(*devices)
        self.barrier()
        self.calls.clear()

    def barrier(self):
        for _ in range(2):
            self.barriers += 1
            self.plug(f"tapz{self.barriers}")

    def parked(self):
        self.loop._report_state()
        return self.loop.agent_state["configurations"]["parked_devices"]

    def get_devices_details_list(self, context, devices, agent_id, host):
        self.note("details", *devices)
        fields = ("port_id", "network_id", "physical_network", "device_owner")
        return [
            {**dict.fromkeys(fields, d), "device": d, "admin_state_up": d not in self.admin_down}
            for d in sorted(devices)
        ]

    def update_device_up(self, context, device, *_):
        self.note("up", device)

    def update_device_down(self, context, device, *_):
        self.note("down", device)

    def firewall_refresh_needed(self):
        return bool(self.devices_to_refilter)

    def setup_port_filters(self, new, updated):
        pending, self.devices_to_refilter = self.devices_to_refilter, set()
        self.batches.append(new | updated)
        self.note("prepare", *new)
        self.note("refresh", *((updated | pending) - new))

    def remove_devices_filter(self, devices):
        self.note("unfilter", *devices)


class Manager:
    def __init__(self, world):
        self.world, self.poller = world, Poller()

    def __getattr__(self, name):
        if "arp" not in name:
            raise AttributeError(name)
        return lambda *_: None

    def get_all_devices(self):
        return set(self.poller.names())

    def get_devices_modified_timestamps(self, devices):
        return {device: self.poller.stamp(device) for device in devices}

    def plug_interface(self, network, segment, device, owner):
        self.world.note("plug", device)
        return True

    def ensure_port_admin_state(self, device, up):
        self.world.writer.set(self.world.writer.find(device).ifindex, up)


@pytest.fixture
def make_world(host, monkeypatch):
    monkeypatch.setattr(loop_module, "_OUTAGE_BACKOFF", RetryPolicy(1, 0.01, 0.01))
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

    assert world.of("tap0") == world.of("tap1") == ADDED


def test_survivors_of_an_overflow_are_updated_and_not_reported_down(world):
    scanner = world.loop.mgr.device_scanner
    with scanner._lock:
        scanner._monitor.behind = True
    world.barrier()

    assert world.of("tap0") == UPDATED


def test_a_dying_tap_has_no_details_fetched(world):
    world.hooks["refresh"] = lambda device: world.host.set("tap0", up=False)
    world.hooks["details"] = lambda device: world.host.delete("tap0")
    world.loop.rpc_callbacks.updated_devices.add("tap0")
    update(world, "tap1")

    until(lambda: "down" in world.of("tap0"))
    assert world.of("tap0") == ["refresh", "unfilter", "down"]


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

    until(lambda: "up" in world.of("tap2"))
    assert world.of("tap0") == ["refresh"]


@pytest.mark.parametrize("step", ["prepare", "details"])
def test_an_outage_syncs_and_parks_nobody(world, step):
    for what in (step, step.replace("prepare", "refresh")):
        world.fail(what, error=oslo_messaging.MessagingTimeout)
    world.host.add_tap("tap2")
    until(lambda: sum(what == step for what, _ in list(world.calls)) > 20)

    assert not world.parked()
    world.hooks.clear()
    until(lambda: all("up" in world.of(f"tap{number}") for number in range(3)))
    assert not any(what == "down" for what, _ in world.calls)


def test_a_burst_goes_in_few_bounded_batches_before_the_start_flag_is_cleared(host, make_world):
    world, iterations = make_world(), set()
    for number in range(200):
        host.add_tap(f"tap{number}")
    world.hooks["up"] = lambda device: iterations.add(world.loop.iter_num)
    world.thread.start()

    until(lambda: world.loop.iter_num)
    assert [len(batch) for batch in world.batches] == [8, 32, 64, 64, 32] and iterations == {0}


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

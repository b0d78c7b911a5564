"""A real loop on the real kernel, with a stand-in server for the faults."""

import collections
import threading
from unittest import mock

from neutron.agent.securitygroups_rpc import SecurityGroupAgentRpc
from neutron.common import config
from neutron.plugins.ml2.drivers.agent import _agent_manager_base as base
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop

from scanner.cli.demo.poller import Poller
from scanner.netlink.writer import Writer
from scanner.neutron import ScannerLoopMixin, ScannerManagerMixin
from tests.helpers import until

getattr(config, "register_common_config_options", lambda: None)()  # not in Neutron 20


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
        self.host, self.calls, self.filtered, self.admin_down = host, [], [], set()
        self.hooks = collections.defaultdict(lambda: lambda device: None)
        self.devices_to_refilter = set()
        self.writer, self.barriers = Writer(), 0
        manager = type("Manager", (*manager_bases, Manager), {})(self)
        loop = self.loop = Loop(manager, interval, None, "type", "binary")
        loop.network_ports, loop.fullsync = collections.defaultdict(list), False
        loop.context, loop.ext_manager, loop.state_rpc = None, mock.Mock(names=list), mock.Mock()
        loop.agent_state = {"configurations": {}}
        loop.failed_report_state = False
        with mock.patch.object(CommonAgentLoop, "setup_rpc"):
            loop.plugin_rpc = loop.sg_plugin_rpc = loop.sg_agent = self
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
        """Wait until the loop has seen all that came before, and has tried all of its work."""
        for _ in range(2):
            self.barriers += 1
            idle_passes = self.loop.iter_num
            self.plug(f"tapz{self.barriers}")
        until(lambda: self.loop.iter_num > idle_passes)  # as new taps go ahead of other work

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

    def security_group_info_for_devices(self, context, devices):
        for device in devices:
            self.hooks["security groups"](device)
        fields = {"fixed_ips": [], "mac_address": "fa:16:3e:00:00:01", "device_owner": "compute:x"}
        known = {d: {**fields, "device": d, "network_id": "net"} for d in devices if "tap" in d}
        return {"devices": known, "security_groups": {}, "sg_member_ips": {}}

    def use_iptables(self):
        """Put Neutron's own security group agent and firewall in place of the stand-in."""
        self.loop.sg_agent = SecurityGroupAgentRpc(None, self, defer_refresh_firewall=True)

    def update_device_up(self, context, device, *_):
        self.note("up", device)

    def update_device_down(self, context, device, *_):
        self.note("down", device)

    def firewall_refresh_needed(self):
        return bool(self.devices_to_refilter)

    def setup_port_filters(self, new, updated):
        pending, self.devices_to_refilter = self.devices_to_refilter, set()
        self.filtered.append(new | updated)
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

"""The mixin on a small stand-in for Neutron's loop, with devices in memory and a fake clock.

`tests/neutron` runs the same code on Neutron's real loop.
"""

import collections
import contextlib

from scanner.neutron import ScannerLoopMixin
from scanner.neutron.daemon import Daemon

# Roughly what each step takes on a real host.
SECONDS = collections.defaultdict(float, details=0.07, up=0.1, down=0.1, plug=0.15, filter=0.01)


class Parts:
    """The server, the firewall, the manager and the extensions, all in one."""

    def __init__(self, clock):
        self.clock = clock
        self.calls = []  # (step, device, time)
        self.hooks = {}  # step -> what to call with each device
        self.devices = {}  # name -> stamp
        self.updated_devices, self.devices_to_refilter = set(), set()

    def do(self, step, *devices):
        results = []
        for device in devices:
            self.clock.now += SECONDS[step]
            self.calls.append((step, device, self.clock.now))
            results.append(self.hooks.get(step, lambda _: None)(device))
        return False not in results

    def get_all_devices(self):
        return set(self.devices)

    def get_devices_modified_timestamps(self, devices):
        return {device: self.devices.get(device) for device in devices}

    def get_and_clear_updated_devices(self):
        updated, self.updated_devices = self.updated_devices, set()
        return updated

    def firewall_refresh_needed(self):
        return bool(self.devices_to_refilter)

    def setup_port_filters(self, new, updated):
        pending, self.devices_to_refilter = self.devices_to_refilter, set()
        self.do("filter", *sorted(new | updated | pending))

    def security_group_info_for_devices(self, context, devices):
        self.do("filter", *devices)

    def remove_devices_filter(self, devices):
        self.do("unfilter", *devices)

    def delete_arp_spoofing_protection(self, devices):
        self.do("unprotect", *devices)

    def delete_unreferenced_arp_protection(self, devices):
        pass

    def get_devices_details_list(self, context, devices, agent_id, host=None):
        self.do("details", *devices)
        network = {"network_id": "network", "network_type": "vxlan"}
        return [{"device": d, "port_id": d, "admin_state_up": True, **network} for d in devices]

    def plug_interface(self, device):
        return self.do("plug", device)

    def update_device_up(self, device):
        self.do("up", device)

    def update_device_down(self, context, device, *_):
        self.do("down", device)

    def handle_port(self, device):
        self.hooks.get("extensions", len)(device)

    def publish(self, device):
        self.hooks.get("listeners", len)(device)


class PlainLoop:
    """Like Neutron's loop, it turns some errors into a True that means "sync"."""

    def __init__(self, parts):
        self.mgr = self.plugin_rpc = self.sg_plugin_rpc = self.sg_agent = parts
        self.rpc_callbacks = self.ext_manager = self.parts = parts
        self.context = self.agent_id = None
        self.fullsync, self.polling_interval = False, 2
        self.agent_state = {"configurations": {}}

    def process_network_devices(self, info):
        self.parts.setup_port_filters(info["added"], info["updated"])
        failed = self.treat_devices_added_updated(info["added"] | info["updated"])
        return self.treat_devices_removed(info["removed"]) or failed

    def treat_devices_added_updated(self, devices):
        try:
            all_details = self.parts.get_devices_details_list(None, devices, None)
        except RuntimeError:
            return True
        for details in all_details:
            self._process_device_if_exists(details)
        return False

    def _process_device_if_exists(self, details):
        if self.parts.plug_interface(details["device"]):
            self.parts.update_device_up(details["device"])
        elif "down" in self.parts.hooks:  # Neutron always does
            self.parts.update_device_down(None, details["device"])
        self.parts.handle_port(details["device"])
        self.parts.publish(details["device"])

    def _clean_network_ports(self, device):
        pass

    def treat_devices_removed(self, devices):
        (device,), succeeded = devices, 0
        self.parts.remove_devices_filter(devices)
        for step, first in ((self.parts.update_device_down, None), (self.parts.do, "forget")):
            with contextlib.suppress(RuntimeError):
                step(first, device)
                succeeded += 1
        self.parts.delete_arp_spoofing_protection(devices)
        return succeeded < 2

    def _report_state(self):
        pass

    def stop(self, graceful):
        pass


class Agent(Parts):
    def __init__(self, clock):
        super().__init__(clock)
        self.loop = type("Loop", (ScannerLoopMixin, PlainLoop), {})(self)
        self.daemon = self.loop._scanner_daemon = Daemon(self.loop, clock)

    def create(self, *devices):
        self.devices.update({device: object() for device in devices})

    def fail(self, step, devices=None, seconds=0):
        """Make `step` raise for `devices`, or for all."""

        def hook(device):
            if devices is None or device in devices:
                self.clock.now += seconds
                raise RuntimeError("no luck")

        self.hooks[step] = hook

    def run(self, seconds):
        end = self.clock.now + seconds
        while self.clock.now < end:
            wait = self.daemon.make_pass()
            self.clock.now = max(self.clock.now, min(self.clock.now + wait, end))

    def steps(self, device):
        return [step for step, other, _ in self.calls if other == device]

    def times(self, step, device):
        return [at for *call, at in self.calls if call == [step, device]]

    def heartbeat(self):
        self.loop._report_state()
        return self.loop.agent_state["configurations"]

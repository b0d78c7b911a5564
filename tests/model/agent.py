"""The mixin on Neutron's loop, with collaborators that only note what they are asked."""

import collections

from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop

from scanner.neutron import ScannerLoopMixin
from scanner.neutron.daemon import Daemon

# Roughly what each step takes on a real host.
SECONDS = collections.defaultdict(float, details=0.07, up=0.1, down=0.1, plug=0.15, filter=0.01)


def make_loop(bases, manager, clock, most):
    """Return a loop as `start` leaves it, but for its RPCs, firewall and extensions."""
    loop = type("Loop", bases, {"_validate_manager_class": lambda self: None})(
        manager, 2, None, "type", "binary"
    )
    loop.network_ports, loop.fullsync = collections.defaultdict(list), False
    loop.context = loop.agent_id = None
    loop.agent_state, loop.failed_report_state = {"configurations": {}}, False
    loop._scanner_daemon = Daemon(loop, clock)
    loop._scanner_daemon.jobs.most = most
    return loop


class Agent:
    """The server, the firewall, the manager and the extensions, all in one."""

    def __init__(self, calls, most=0, subclass=()):
        self.clock, self.network = calls.clock, calls
        self.calls = []  # (step, device, time)
        self.hooks = {}  # step -> what to call with each device
        self.devices = {}  # name -> stamp
        self.updated_devices, self.devices_to_refilter = set(), set()
        bases = *subclass, ScannerLoopMixin, CommonAgentLoop
        loop = self.loop = make_loop(bases, self, self.clock, most)
        loop.plugin_rpc = loop.sg_plugin_rpc = loop.sg_agent = loop.state_rpc = self
        loop.rpc_callbacks = loop.ext_manager = self
        self.daemon = loop._scanner_daemon

    def create(self, *devices):
        self.devices.update({device: object() for device in devices})
        self.wake()

    def delete(self, *devices):
        for device in devices:
            del self.devices[device]
        self.wake()

    def update(self, *devices):
        self.updated_devices.update(devices)
        self.wake()

    def wake(self):
        self.daemon._after_rpc()

    def fail(self, step, devices=None, error=RuntimeError):
        """Make `step` raise for `devices`, or for all."""

        def hook(device):
            if devices is None or device in devices:
                raise error("no luck")

        self.hooks[step] = hook

    def run(self, seconds):
        self.network.run(self.daemon, seconds)

    def steps(self, device):
        return [step for step, other, _ in self.calls if other == device]

    def times(self, step, device):
        return [at for *call, at in self.calls if call == [step, device]]

    def heartbeat(self):
        self.loop._report_state()
        return self.loop.agent_state["configurations"]

    def do(self, step, *devices):
        results = []
        for device in devices:
            self.clock.now += SECONDS[step]
            self.calls.append((step, device, self.clock.now))
            results.append(self.hooks.get(step, lambda _: None)(device))
        return False not in results

    def names(self):
        return []  # of the extensions

    def get_all_devices(self):
        return set(self.devices)

    def get_devices_modified_timestamps(self, devices):
        return {device: self.devices.get(device) for device in devices}

    def get_and_clear_updated_devices(self):
        updated, self.updated_devices = self.updated_devices, set()
        return updated

    def firewall_refresh_needed(self):
        return bool(self.devices_to_refilter)

    def setup_port_filters(self, new_devices, updated_devices):
        pending, self.devices_to_refilter = self.devices_to_refilter, set()
        self.do("filter", *sorted(new_devices | updated_devices | pending))

    def security_group_info_for_devices(self, _, devices):
        self.do("filter", *devices)

    def remove_devices_filter(self, devices):
        self.do("unfilter", *devices)

    def delete_arp_spoofing_protection(self, devices):
        self.do("unprotect", *devices)

    def get_devices_details_list(self, _, devices, agent_id, host=None):
        self.do("details", *devices)
        fields = {"network_id": "net", "physical_network": None, "device_owner": "compute:x"}
        return [{"device": d, "port_id": d, "admin_state_up": True, **fields} for d in devices]

    def plug_interface(self, network, segment, device, owner):
        return self.do("plug", device)

    def update_device_up(self, _, device, *agent):
        self.do("up", device)

    def update_device_down(self, _, device, *agent):
        self.do("down", device)

    def handle_port(self, _, details):
        self.hooks.get("extensions", len)(details["device"])

    def delete_port(self, _, details):
        self.do("forget", details["device"])

    def _nothing(self, *_):
        pass

    add_network = ensure_port_admin_state = report_state = _nothing
    setup_arp_spoofing_protection = delete_unreferenced_arp_protection = _nothing

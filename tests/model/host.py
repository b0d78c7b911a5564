"""Neutron's own loop, manager, endpoint and firewall, on a kernel in memory."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from neutron.agent.linux import bridge_lib, ip_conntrack, iptables_manager, utils
from neutron.agent.securitygroups_rpc import SecurityGroupAgentRpc
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop
from neutron.plugins.ml2.drivers.linuxbridge.agent import linuxbridge_neutron_agent as agent
from oslo_concurrency import lockutils
from oslo_config import cfg

from scanner.netlink.queries import Tunnel
from scanner.neutron import ScannerLoopMixin, ScannerManagerMixin
from scanner.neutron.catchup.reader import Reader
from scanner.neutron.common import root
from scanner.neutron.firewall import conntrack, review
from scanner.neutron.host import tables
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.status import reads
from scanner.neutron.status.checks import checker
from scanner.neutron.status.service import Service
from tests.model.agent import make_loop
from tests.model.server import FLOODING, HOST, LOCAL_IP


class Manager(agent.LinuxBridgeManager):
    """Neutron's, but for the calls that reach the kernel."""

    def __init__(self, kernel):
        self.kernel, self.scanner_netns = kernel, kernel.namespace
        self.bridge_mappings = {"mapped": "brqmapped"}
        self.interface_mappings = {"flat": "eth1", "vlan": "bond0"}
        self.local_ip, self.local_int = cfg.CONF.VXLAN.local_ip, "eth0"
        self.vxlan_mode = "unicast_flooding"

    def get_all_devices(self):
        return {name for name in self.kernel.links if name.startswith("tap")}

    def get_devices_modified_timestamps(self, devices):
        return {device: self.kernel.links[device].ifindex for device in devices}

    def ensure_vxlan(self, vni, mtu):
        kernel, options = self.kernel, cfg.CONF.VXLAN
        if (name := self.get_vxlan_device_name(vni)) not in kernel.links:
            kernel.add(name, "vxlan", mtu=mtu, up=True)
            tunnel = Tunnel(self.local_ip, options.udp_dstport or 8472, options.arp_responder)
            kernel.tunnels[kernel.links[name].ifindex] = tunnel
        return name

    def ensure_vlan(self, parent, number):
        if (name := self.get_subinterface_name(parent, number)) not in self.kernel.links:
            self.kernel.add(name, "vlan", mtu=self.kernel.links[parent].mtu, up=True)
        return name

    def ensure_bridge(self, bridge, uplink=None, update_interface=True):
        kernel = self.kernel
        if bridge not in kernel.links:
            kernel.add(bridge, "bridge")
        kernel.set(bridge, up=True)
        if uplink:
            for address in kernel.flush_addresses(uplink) if update_interface else ():
                kernel.add_address(bridge, address)
            kernel.set(uplink, master=bridge)
        return bridge

    def add_tap_interface(self, network, kind, physical, number, device, owner, mtu):
        self.kernel.may_fail("plug")
        self.ensure_physical_in_bridge(network, kind, physical, number, mtu)
        self.kernel.set(device, mtu=mtu)
        return True

    def ensure_port_admin_state(self, device, up):
        self.kernel.set(device, up=up)

    def setup_arp_spoofing_protection(self, device, details):
        self.kernel.may_fail("ebtables")
        super().setup_arp_spoofing_protection(device, details)

    def add_fdb_entries(self, host, ports, vxlan):
        for mac, address in ports if vxlan in self.kernel.links else ():
            self.kernel.rewritten += (mac, host) in self.kernel.forwarding[self._ifindex(vxlan)]
            self.kernel.set_entry(vxlan, mac, host)
            if mac != FLOODING[0]:
                self.add_fdb_ip_entry(mac, address, vxlan)

    def remove_fdb_entries(self, host, ports, vxlan):
        for mac, address in ports:
            self.kernel.forwarding[self._ifindex(vxlan)].discard((mac, host))
            self.remove_fdb_ip_entry(mac, address, vxlan)

    def add_fdb_ip_entry(self, mac, address, vxlan):
        if cfg.CONF.VXLAN.arp_responder:
            self.kernel.neighbours[self._ifindex(vxlan)][address] = mac

    def remove_fdb_ip_entry(self, mac, address, vxlan):
        self.kernel.neighbours[self._ifindex(vxlan)].pop(address, None)

    def _ifindex(self, name):
        return self.kernel.links[name].ifindex if name in self.kernel.links else None


class OurManager(LinuxBridgeMixin, ScannerManagerMixin, Manager):
    pass


def start_agent(kernel, server, clock, monkeypatch, is_ours=True):
    """Return a started loop. From now on, Neutron's commands go to `kernel`."""

    def bridge(name):
        return SimpleNamespace(addif=lambda link: kernel.attach(link, name))

    def sift(manager, note_pairs):
        def take(ports, *rule):
            with_pairs = [port["device"] for port in ports if port["allowed_address_pairs"]]
            note_pairs(with_pairs)
            kernel.note_cut(ports, *rule)

        manager._process = take

    cfg.CONF.set_override("host", HOST)
    cfg.CONF.set_override("firewall_driver", "iptables", "SECURITYGROUP")
    cfg.CONF.set_override("l2_population", True, "VXLAN")
    cfg.CONF.set_default("local_ip", LOCAL_IP, "VXLAN")
    monkeypatch.setattr(utils, "execute", kernel.execute)
    monkeypatch.setattr("neutron.agent.common.utils.execute", kernel.execute)
    monkeypatch.setattr(iptables_manager.IptablesManager, "_apply", lambda m: kernel.apply(m))
    monkeypatch.setattr(lockutils, "lock", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(bridge_lib, "BridgeDevice", bridge)
    monkeypatch.setattr(ip_conntrack, "CONTRACK_MGRS", {})
    monkeypatch.setattr(ip_conntrack, "eventlet", mock.Mock())
    monkeypatch.setattr(conntrack, "sift_clean_ups", sift)
    monkeypatch.setattr("scanner.neutron.host.kernel.Kernel", kernel.open)
    monkeypatch.setattr(root, "call", kernel.call)
    monkeypatch.setattr(review, "Connections", lambda: kernel.connections)
    monkeypatch.setattr(Reader, "_rpc", server)
    for module in (checker, reads, tables):
        monkeypatch.setattr(module, "start_thread", lambda function, wait: function())
    monkeypatch.setattr(Service, "open", lambda *_: None)
    bases = (ScannerLoopMixin, CommonAgentLoop) if is_ours else (CommonAgentLoop,)
    loop = make_loop(bases, (OurManager if is_ours else Manager)(kernel), clock, most=4)
    loop.plugin_rpc = loop.sg_plugin_rpc = loop.state_rpc = server
    loop.sg_agent = SecurityGroupAgentRpc(None, server, defer_refresh_firewall=True)
    loop.rpc_callbacks = agent.LinuxBridgeRpcCallbacks(None, loop, loop.sg_agent)
    loop.ext_manager, loop._scanner_repairs = mock.Mock(names=list), True
    loop._scanner_looks_for_damage = True
    loop.connection = mock.Mock(servers=[mock.Mock()])
    loop.agent_state["configurations"] = loop.mgr.get_agent_configurations()
    return loop

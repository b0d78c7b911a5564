"""A VLAN network, its ports, and a station on the far side of the bond."""

import itertools
import socket
import uuid

from neutron_lib.plugins.utils import get_interface_name

from tests.neutron.stack import HOST
from tests.neutron.vm import Vm
from tests.uml.ends import End
from tests.uml.inside import INSIDE, OUTSIDE

_UDP_PORTS = itertools.count(7001)
DISABLE_IPV6, ARP_IGNORE = "ipv6/conf/{}/disable_ipv6", "ipv4/conf/{}/arp_ignore"


class Vlan:
    def __init__(self, stack, bond, tag, mtu):
        self.stack, self.tag = stack, tag
        provider = {"network_type": "vlan", "physical_network": "provider", "segmentation_id": tag}
        self.id = stack.add_network(**provider)
        self.set_mtu(mtu)
        self.bridge = f"brq{self.id[:11]}"
        self.device = f"{get_interface_name(bond, max_len=10)}.{tag}"
        self.far = End(stack.far, f"02:00:00:00:01:{tag:02x}", "10.0.200.1", tag)

    def set_mtu(self, mtu):
        self.mtu = mtu
        self.stack.api("PUT", f"networks/{self.id}", {"network": {"mtu": mtu}})

    def port(self, **fields):
        """Return a port that is bound to no host, and lets in only TCP."""
        fields.setdefault("security_groups", [self.stack.group])
        return Port(self, self.stack.create("port", network_id=self.id, **fields))

    def booted(self, **fields):
        nova = {"device_owner": "compute:nova", "device_id": str(uuid.uuid4())}
        vm = self.port(**nova, **fields, **{"binding:host_id": HOST})
        vm.boot()
        vm.becomes("ACTIVE")
        return vm

    def is_wired(self, *vms):
        """Tell whether the bridge is up, with the VLAN device and these ports on it and up."""
        names = self.bridge, self.device, *(vm.name for vm in vms)
        bridge, *ports = links = [self.stack.compute.find(name) for name in names]
        are_up = all(link and link.up for link in links)
        return are_up and all(port.master == bridge.ifindex for port in ports)

    def sysctl(self, key):
        return f"/proc/sys/net/{key.format(self.bridge)}"


class Port(Vm):
    """`end` is the guest's end of its tap."""

    def __init__(self, vlan, port):
        super().__init__(vlan.stack, port)
        self.vlan, self.host = vlan, vlan.stack.compute

    def boot(self):
        """Make the bridge as os-vif does, and the tap as libvirt does."""
        if not self.host.find(self.bridge):
            self.host.add(self.bridge, "bridge")
            for key in (DISABLE_IPV6, ARP_IGNORE):
                self.host.write(self.vlan.sysctl(key), "1")
            self.host.set(self.bridge, up=True, mtu=self.vlan.mtu)
        self.host.add_tap(self.name)
        self.host.set(self.name, mtu=self.vlan.mtu)
        self.host.attach(self.name, self.bridge)
        self.host.set(self.name, up=True)
        port, wire = next(_UDP_PORTS), socket.socket(type=socket.SOCK_DGRAM)
        wire.bind((OUTSIDE, port))
        wire.connect((INSIDE, port))
        self.host.relay(self.name, port)
        self.end = End(wire, self.mac, self.address)

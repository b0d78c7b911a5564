"""A sound host for each kind of network, and a short way to damage it."""

from scanner.core.link import Link
from scanner.netlink.queries import Tunnel
from scanner.neutron.host.state import HIDING, Bridge, Network, Observed

LOCAL_IP = "192.0.2.1"
TUNNEL = Tunnel(LOCAL_IP, 4789, answers_arp=False)
IPTABLES, NONE = frozenset({"iptables"}), frozenset()
SAFE = Bridge("brq1", hidden=frozenset(HIDING), programs=IPTABLES, programs_ever=IPTABLES)

_VLAN = Network(
    "1", "vlan", 7, 1400, "brq1", False, "uplink", "eth0", {"tapa": True}, ["tapa"], IPTABLES
)
NETWORKS = {
    "vlan": _VLAN,
    "vxlan": _VLAN._replace(kind="vxlan", tunnel=TUNNEL, local_ip=LOCAL_IP),
    "flat": _VLAN._replace(kind="flat", parent="uplink"),
    "local": _VLAN._replace(kind="local", uplink=None, parent=None),
    "mapped": _VLAN._replace(kind="flat", is_mapped=True, uplink=None, parent=None),
    "macvtap": _VLAN._replace(bridge=None, uplink=None),
}


def observed(network, bridge=SAFE, **changes):
    """Return the host that `network` wants, with `changes`.

    Each is a field of `Observed`, or else a link with the fields that differ. None deletes a link.
    """
    links = {
        "eth0": {"mtu": 1500},
        "br0": {},
        "brq1": {},
        "uplink": {"master": network.bridge},
        "tapa": {"kind": "tun", "master": network.bridge},
    }
    for name in changes.keys() - set(Observed._fields):
        links[name] = None if changes[name] is None else {**links.get(name, {}), **changes[name]}
    indexes = {name: index for index, name in enumerate(links, 1) if links[name] is not None}

    def link(name, kind=None, master=None, mtu=1400, up=True, carrier=True):
        return Link(name, indexes[name], None, kind, indexes.get(master), mtu, up, up and carrier)

    host = Observed(
        links={name: link(name, **links[name]) for name in indexes},
        names={index: name for name, index in indexes.items()},
        bridges={"brq1": bridge} if bridge and "brq1" in indexes else {},
        tunnels={"uplink": TUNNEL} if network.tunnel and "uplink" in indexes else {},
        addresses={"eth0": {LOCAL_IP}},
        uses={},
        lost={},
        last_masters={},
        put_back=set(),
        can_filter_bridges=True,
        programs_ever=IPTABLES,
    )
    return host._replace(**{name: changes[name] for name in changes if name in Observed._fields})

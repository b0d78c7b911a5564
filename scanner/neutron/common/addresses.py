"""One spelling for each address and MAC. The API keeps an address pair as the tenant typed it.

Only `netaddr`, with which Neutron checks them, reads all of those spellings.
"""

from __future__ import annotations

from scanner.neutron.common.interfaces import Details


def plain_mac(mac: object) -> str:
    import netaddr

    return str(netaddr.EUI(str(mac), dialect=netaddr.mac_unix_expanded))


def plain_network(address: object) -> str:
    """Return the network with the length of its prefix, or a single address without."""
    import netaddr

    network = netaddr.IPNetwork(str(address)).cidr
    return str(network.ip if network.size == 1 else network)


def with_plain_pairs(details: Details) -> Details:
    """Return a port's details with its MAC and its address pairs in that spelling."""
    pairs = [
        {
            "mac_address": plain_mac(pair["mac_address"]),
            "ip_address": plain_network(pair["ip_address"]),
        }
        for pair in details.get("allowed_address_pairs") or ()
    ]
    mac = plain_mac(details["mac_address"])
    return {**details, "mac_address": mac, "allowed_address_pairs": pairs}

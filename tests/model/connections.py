"""The kernel's table of connections, in memory."""

import ipaddress
import itertools

from scanner.netlink.connections import Connection, Flow

ZONE = 4097  # of the first network


class Connections:
    def __init__(self):
        self.table, self.liberal, self._numbers = {}, set(), itertools.count(1024)

    def open(self, source, destination, port):
        """Return the key of a new TCP connection."""
        number = next(self._numbers)
        ends = (ipaddress.ip_address(address).packed for address in (source, destination))
        key, flow = str(number).encode(), Flow(6, *ends, number, port)
        self.table[key] = Connection(key, ZONE, flow, flow, is_translated=False)
        return key

    def __contains__(self, key):
        return key in self.table

    def in_zones(self):
        return list(self.table.values())

    def with_keys(self, keys):
        return [self.table[key] for key in keys if key in self.table]

    def delete(self, key):
        del self.table[key]

    def ignore_window(self, key):
        self.liberal.add(key)

    def close(self):
        pass

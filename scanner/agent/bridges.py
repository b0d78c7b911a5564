"""The agent's own wiring: it gives a device its Linux bridge, MTU and state."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Mapping

from scanner.agent.decide import State
from scanner.agent.hostaccess import HostAccess
from scanner.agent.port import Port
from scanner.agent.wiring import Fit, Wiring
from scanner.core.errors import ScannerError
from scanner.core.link import MAX_BRIDGE_PORTS, Link
from scanner.core.text import describe
from scanner.devices import LoopScanner
from scanner.netlink.namespace import Netns
from scanner.netlink.writer import Writer

_LEAST_IPV6_MTU = 1280
_HIGHEST_OCTET = "fe"  # of a unicast MAC


class BridgeWiring(Wiring):
    """One Linux bridge for each network, as Neutron's linuxbridge agent has it."""

    def __init__(self, netns: Netns = None) -> None:
        self._writer = Writer(netns)
        self._host_access = HostAccess(netns)

    def wire(self, port: Port, link: Link) -> None:
        if link.up and not port.admin_state_up:  # first, in case the rest fails
            self._set(link, "set down", up=False)
        bridge = self._operators_bridge(port) if port.is_on_operators_bridge else self._bridge(port)
        must_attach, mtu = link.master != bridge.ifindex, port.mtu
        if must_attach and port.is_on_operators_bridge:
            # A bridge takes the lowest MTU and the lowest MAC among its ports.
            mtu = mtu or bridge.mtu
            if link.mac and bridge.mac and link.mac < bridge.mac:
                self._set(link, "raise the MAC of", address=_HIGHEST_OCTET + link.mac[2:])
        if mtu not in (None, link.mtu):
            self._set(link, f"set MTU {mtu} on", mtu=mtu)
        self._host_access.block(link)
        if must_attach:
            self._set(link, f"give {bridge.name} the port", master=bridge.ifindex)
        if bridge.mtu < _LEAST_IPV6_MTU and not port.is_on_operators_bridge:
            self._host_access.block(bridge)  # if its MTU has just risen, IPv6 is on again
        if port.admin_state_up and not link.up:
            self._set(link, "set up", up=True)

    def inspect(self, port: Port, link: Link) -> Fit:
        bridge = self._writer.find(port.bridge)
        attached = bridge is not None and bridge.up and link.master == bridge.ifindex
        if not attached or (port.admin_state_up and not link.up):
            return Fit.CUT
        right = link.up == port.admin_state_up and port.mtu in (None, link.mtu)
        return Fit.WIRED if right else Fit.ADJUST

    def prepare(self, port: Port) -> None:
        if not port.is_on_operators_bridge:
            self._bridge(port)

    def close(self) -> None:
        self._writer.close()
        self._host_access.close()

    def _operators_bridge(self, port: Port) -> Link:
        """Return the bridge that the binding names. It is never made or changed."""
        bridge = self._writer.find(port.bridge)
        if bridge is None or bridge.kind != "bridge" or not bridge.up:
            raise ScannerError(f"the binding names {port.bridge}, and no such bridge is up")
        return bridge

    def _bridge(self, port: Port) -> Link:
        """Return the network's own bridge, having made it ready."""
        name = port.bridge
        bridge = self._writer.find(name)
        if bridge is None:
            try:
                with contextlib.suppress(FileExistsError):  # another party was quicker
                    # Without a MAC of its own it would get a new one as ports come and go.
                    self._writer.create(name, "bridge", address=(b"\x02" + os.urandom(5)).hex(":"))
            except OSError as error:
                raise _failure(f"make the bridge {name}", error) from error
            bridge = self._writer.find(name)
        if bridge is None:
            raise ScannerError(f"the bridge {name} was deleted as soon as it was made")
        if bridge.kind != "bridge":
            raise ScannerError(f"{name} exists and is not a bridge")
        self._host_access.block(bridge)
        if not bridge.up:
            self._set(bridge, "set up", up=True)
        return bridge

    def _set(self, link: Link, what: str, up: bool | None = None, **attrs: object) -> None:
        try:
            self._writer.set(link.ifindex, up, **attrs)
        except OSError as error:
            raise _failure(f"{what} {link.name}", error) from error


class Patrol:
    """Keeps guests from the host on each wired device, and on its network's bridge."""

    def __init__(
        self,
        wiring: BridgeWiring,
        devices: LoopScanner,
        states: Mapping[str, State],
        count_steps: Callable[[], int],
    ) -> None:
        """The `states` change only when `count_steps` does."""
        self._host_access = wiring._host_access
        self._devices = devices
        self._states = states
        self._count_steps = count_steps
        self._listed_at: object = None

    def __call__(self) -> None:
        if self._devices.is_stale():  # the name leads to somebody else's links
            return
        if (now := (self._count_steps(), self._devices.stats.events)) != self._listed_at:
            self._listed_at = now
            self._host_access.guard(self._wired_links())
        self._host_access.block_again()

    def _wired_links(self) -> dict[int, Link]:
        links, wired = self._devices.links_now(), {}
        for device, link in links.items():
            state = self._states.get(device)
            if state and state.port and state.applied and state.ifindex == link.ifindex:
                wired[link.ifindex] = link
                bridge = links.get(state.port.bridge)
                if bridge and bridge.kind == "bridge" and not state.port.is_on_operators_bridge:
                    wired[bridge.ifindex] = bridge
        return wired


def _failure(what: str, error: OSError) -> ScannerError:
    hint = ""
    if isinstance(error, PermissionError):
        hint = "; the agent needs CAP_NET_ADMIN"
    elif error.errno == errno.EXFULL:
        hint = f"; a bridge holds at most {MAX_BRIDGE_PORTS:,} ports"
    return ScannerError(f"cannot {what}: {describe(error)}{hint}")

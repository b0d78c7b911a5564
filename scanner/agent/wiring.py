"""Giving a device its bridge, MTU and state."""

from __future__ import annotations

import contextlib
import enum
import logging
from pathlib import Path

from scanner.agent.port import Port
from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.text import describe
from scanner.netlink.namespace import Netns, inside
from scanner.netlink.writer import Writer

LOG = logging.getLogger(__name__)


class Fit(enum.Enum):
    """How a link compares with what its port asks for."""

    WIRED = "wired"
    ADJUST = "adjust"  # a setting is off; it is put right without an event
    CUT = "cut"  # it should carry traffic and cannot; for a plugged port, that is drift


class Wiring:
    """What the agent does to links. Only `wire` must be overridden.

    The methods run on the loop's thread and must be safe to repeat. An
    exception is one failed attempt for that port alone.
    """

    def wire(self, port: Port, link: Link) -> None:
        """Make `link` what `port` asks for."""
        raise NotImplementedError

    def inspect(self, port: Port, link: Link) -> Fit:
        """Judge `link`. Unless it is `WIRED`, `wire` is called again."""
        return Fit.WIRED

    def prepare(self, port: Port) -> None:
        """Make ready for a hypervisor that has yet to attach the port's device."""

    def unwire(self, port: Port) -> None:
        """Clean up after a port whose device or binding has gone."""


class BridgeWiring(Wiring):
    """One Linux bridge for each network, as Neutron's linuxbridge agent has it."""

    def __init__(self, netns: Netns = None) -> None:
        self._netns = netns
        self._writer = Writer(netns)

    def wire(self, port: Port, link: Link) -> None:
        if link.up and not port.admin_state_up:  # first, in case the rest fails
            self._set(link, "set down", up=False)
        bridge = self._bridge(port.bridge)
        if port.mtu not in (None, link.mtu):
            self._set(link, f"set MTU {port.mtu} on", mtu=port.mtu)
        if link.master != bridge.ifindex:
            self._set(link, f"give {bridge.name} the port", master=bridge.ifindex)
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
        self._bridge(port.bridge)

    def close(self) -> None:
        self._writer.close()

    def _bridge(self, name: str) -> Link:
        bridge = self._writer.find(name)
        if bridge is None:
            try:
                with contextlib.suppress(FileExistsError):  # another party was quicker
                    self._writer.create(name, "bridge")
            except OSError as error:
                raise _failure(f"make the bridge {name}", error) from error
            bridge = self._writer.find(name)
        if bridge is None:
            raise ScannerError(f"the bridge {name} was deleted as soon as it was made")
        if bridge.kind != "bridge":
            raise ScannerError(f"{name} exists and is not a bridge")
        if not bridge.up:
            self._disable_ipv6(name)
            self._set(bridge, "set up", up=True)
        return bridge

    def _disable_ipv6(self, bridge: str) -> None:
        # Otherwise the host gets a link-local address on the guests' network.
        setting = Path(f"/proc/sys/net/ipv6/conf/{bridge}/disable_ipv6")
        try:
            inside(self._netns, lambda: setting.write_text("1"))
        except FileNotFoundError:  # a kernel without IPv6
            pass
        except (OSError, ScannerError) as error:
            LOG.warning("Guests can reach this host over IPv6 on %s: %s", bridge, describe(error))

    def _set(self, link: Link, what: str, up: bool | None = None, **attrs: int | None) -> None:
        try:
            self._writer.set(link.ifindex, up, **attrs)
        except OSError as error:
            raise _failure(f"{what} {link.name}", error) from error


def _failure(what: str, error: OSError) -> ScannerError:
    hint = "; the agent needs CAP_NET_ADMIN" if isinstance(error, PermissionError) else ""
    return ScannerError(f"cannot {what}: {describe(error)}{hint}")

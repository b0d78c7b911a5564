"""What the agent asks of whatever wires its links."""

from __future__ import annotations

import enum

from scanner.agent.port import Port
from scanner.core.link import Link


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

"""`[agent] extensions = l2_scanner`: Neutron's own command, on our loop."""

from __future__ import annotations

import logging
from typing import Any

from neutron_lib.agent.l2_extension import L2AgentExtension

from scanner.core.errors import ScannerError
from scanner.neutron.takeover import take_over

LOG = logging.getLogger(__name__)


class ScannerExtension(L2AgentExtension):  # type: ignore[misc]
    """Neutron initialises it inside the loop's `start()`, before the heartbeat and the loop."""

    def initialize(self, connection: Any, driver_type: str) -> None:
        try:
            take_over(_find_loop(connection, driver_type))
        except Exception as error:  # whatever it is, the agent must start
            LOG.error(
                "l2-scanner cannot take over, so the stock loop runs: %s",
                error,
                exc_info=not isinstance(error, ScannerError),
            )

    def handle_port(self, context: Any, data: Any) -> None:
        """The loop does the work."""

    def delete_port(self, context: Any, data: Any) -> None:
        """The loop does the work."""


def _find_loop(connection: Any, driver_type: str) -> Any:
    try:
        return connection.servers[0].dispatcher.endpoints[0].agent
    except (AttributeError, IndexError):
        raise ScannerError(f"this {driver_type} agent is not built on CommonAgentLoop") from None

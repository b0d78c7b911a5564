"""`ScannerLoopMixin`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from scanner.core.diff import DeviceInfo
from scanner.core.retry import RetryPolicy
from scanner.neutron.daemon import Daemon

if TYPE_CHECKING:
    from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop as _Base
else:
    _Base = object

LOG = logging.getLogger(__name__)

OVERRIDES = ("start", "stop", "reset", "daemon_loop", "scan_devices", "_report_state")


class ScannerLoopMixin(_Base):  # type: ignore[misc]
    """Goes before `CommonAgentLoop`, and overrides the methods in `OVERRIDES`.

    It polls if the manager has no scanner. `scanner.neutron.pipeline.table` tells what
    happens to a device.
    """

    scanner_max_attempts = RetryPolicy.max_attempts
    scanner_retry_delay = RetryPolicy.retry_delay
    scanner_cooldown = RetryPolicy.cooldown
    # Only `takeover` raises it: somebody else's RPC clients may expect the loop's thread.
    _scanner_max_rpcs = 0
    # Only `takeover` sets these too: what a host should be is known only for the stock managers.
    _scanner_looks_for_damage = False
    _scanner_repairs = False  # or else damage is only named
    iter_num = 0  # Neutron has it only from 23 on

    @property
    def __daemon(self) -> Daemon:
        # Made on first use, since the extension adds this mixin after __init__ has run.
        if "_scanner_daemon" not in self.__dict__:
            self.__dict__.setdefault("_scanner_daemon", Daemon(self))
        return cast(Daemon, self.__dict__["_scanner_daemon"])

    def start(self) -> None:
        self.__daemon.stopping = False
        super().start()

    def stop(self, graceful: bool = True) -> None:
        self.__daemon.stop(partial(super().stop, graceful))

    def reset(self) -> None:
        """oslo.service calls it for a SIGHUP."""
        from scanner.neutron import settings

        super().reset()
        if self._scanner_looks_for_damage:
            self._scanner_repairs = settings.read()["repair"]
            LOG.info("Repair is %s", "on" if self._scanner_repairs else "off")

    def daemon_loop(self) -> None:
        LOG.info("%s Agent RPC Daemon Started, on l2-scanner", self.agent_type)
        self.__daemon.jobs.most = self._scanner_max_rpcs
        self.__daemon.run(
            RetryPolicy(self.scanner_max_attempts, self.scanner_retry_delay, self.scanner_cooldown)
        )

    def scan_devices(self, previous: Mapping[str, Any] | None, sync: bool) -> DeviceInfo:
        return self.__daemon.scan(previous, sync)

    def _report_state(self) -> None:
        try:
            self.__daemon.add_to_heartbeat(self.agent_state["configurations"])
        except Exception:  # it would end the heartbeat for good
            LOG.exception("Cannot add the scanner's part to the heartbeat")
        with self.__daemon.health.heartbeat():
            super()._report_state()
        if self.fullsync:  # the server had taken the agent for dead
            self.__daemon.wake()

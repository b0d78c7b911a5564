"""Decides whose fault a failure was: one device's, or an outage's."""

from __future__ import annotations

import logging
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock, RetryPolicy
from scanner.core.text import describe, listing, printable
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import Call, Job, ServerError
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.pipeline.backlog import LONGEST_OPEN_WAIT, Backlog
from scanner.neutron.pipeline.steps import StepError, Steps
from scanner.neutron.pipeline.table import Step
from scanner.neutron.pipeline.work import Work

LOG = logging.getLogger(__name__)

# All work waits during an outage, the steps that close holes too.
OUTAGE_BACKOFF = RetryPolicy(retry_delay=0.5, cooldown=LONGEST_OPEN_WAIT)
_NO_SUCH_DEVICE = "00:00:00:00:00:00"
_CHECK_HOLDS_FOR = 1.0  # seconds; so that many failing devices cost few checks


class Faults:
    """A failed step counts against its device, unless it would have failed for any device.

    If the step was for several devices, they are taken in halves until the failing
    one is alone.
    """

    def __init__(
        self, loop: Loop, backlog: Backlog, steps: Steps, filters: Filters, clock: Clock
    ) -> None:
        self.outages = 0  # the failures of the present one
        self._loop = loop
        self._backlog = backlog
        self._steps = steps
        self._filters = filters
        self._clock = clock
        self._well_until = 0.0

    def settle(self, batch: list[Work], error: Exception) -> Job:
        """End the running step of `batch`, which has failed."""
        devices = [work.name for work in batch]
        are_parked = self._backlog.ledger.parked().keys() >= set(devices)
        # At the start each update has all running ports, so taking a batch in halves tells nothing.
        is_first_update = self._filters.is_starting and batch[0].running is Step.FILTER
        fails_for_all = is_first_update and not _is_from_server(error)
        if fails_for_all or (not are_parked and (yield from self._is_outage())):
            LOG.warning("Cannot process [%s]", listing(devices), exc_info=error)
            self._backlog.pause(batch, self.note_outage())
        elif len(batch) > 1:
            cause = describe(error)
            LOG.warning("One of [%s] fails; taking them in halves: %s", listing(devices), cause)
            self._backlog.split(batch)
        else:
            self._count(batch[0], error)

    def settle_named(self, batch: list[Work], causes: Mapping[str, str]) -> None:
        """End a step that has said which devices failed. They need not be tried one by one."""
        for work in batch:
            if work.name in causes and not work.has_link_changed:
                self._count(work, StepError(causes[work.name]), is_named=True)
            else:
                self._backlog.done(work)

    def note_outage(self) -> float:
        """Return the seconds to back off."""
        LOG.warning("Out of sync with the plugin; backing off before a sync")
        self.outages += 1
        return OUTAGE_BACKOFF.delay(self.outages)

    def _count(self, work: Work, error: Exception, is_named: bool = False) -> None:
        was_parked = work.name in self._backlog.ledger.parked()
        attempt = self._backlog.fail(work, describe(error), _is_from_server(error), is_named)
        LOG.log(
            logging.ERROR if attempt.parked and not was_parked else logging.WARNING,
            "Device %s: %s",
            printable(work.name),
            attempt.explain(self._clock()),
            exc_info=error if attempt.attempts == 1 and not is_named else None,
        )

    def _is_outage(self) -> Generator[Call, Any, bool]:
        """Tell whether the server or the firewall fails even for a device that does not exist."""
        if self._clock() < self._well_until:
            return False
        loop, devices = self._loop, [_NO_SUCH_DEVICE]
        try:
            ask = loop.sg_plugin_rpc.security_group_info_for_devices
            yield Call("checking the server", partial(ask, loop.context, devices))
            yield from self._steps.ask_for_details(devices)
            if not self._filters.is_starting:
                # To remove an unknown device, Neutron applies all of its memory and adds nothing.
                self._filters.remove(set(devices))
                loop.mgr.delete_arp_spoofing_protection(set(devices))
        except Exception as error:
            LOG.warning("The server or the firewall fails for any device: %s", describe(error))
            return True
        self._well_until = self._clock() + _CHECK_HOLDS_FOR
        return False


def _is_from_server(error: Exception) -> bool:
    """Tell whether `error` is a failed RPC, of ours or of an extension's."""
    # oslo.messaging rebuilds the server's exceptions under names that end in "_Remote".
    # It cannot rename a built-in one, and puts the server's traceback in its text.
    names = [kind.__name__ for kind in type(error).__mro__]
    is_renamed = any(name == "MessagingException" or name.endswith("_Remote") for name in names)
    is_built_in = type(error).__module__ == "builtins"
    has_traceback = is_built_in and "Traceback (most recent call last)" in str(error)
    return isinstance(error, ServerError) or is_renamed or has_traceback

"""`ScannerLoopMixin`."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.retry import RetryPolicy
from scanner.core.text import describe, listing, printable
from scanner.core.timings import DELETE_GRACE
from scanner.neutron.backlog import Backlog
from scanner.neutron.blame import Blame, OutageError, is_messaging_error, this_host
from scanner.neutron.manager import ScannerManagerMixin
from scanner.neutron.watch import Watch

if TYPE_CHECKING:
    from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop as _Base
else:
    _Base = object

LOG = logging.getLogger(__name__)

_REMOVAL_HOLD = 0.5
_OUTAGE_BACKOFF = RetryPolicy(max_attempts=6, retry_delay=0.5, cooldown=10.0)


class ScannerLoopMixin(_Base):  # type: ignore[misc]
    """Goes before `CommonAgentLoop`. It polls if the manager has no scanner.

    Its own names are private, so that they clash with no subclass's.
    """

    scanner_max_attempts = RetryPolicy.max_attempts
    scanner_retry_delay = RetryPolicy.retry_delay
    scanner_cooldown = RetryPolicy.cooldown
    fullsync: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__backlog = Backlog(RetryPolicy())
        self.__blame = Blame(self, self.__backlog)
        self.__watch = Watch(self.__keep_down)
        self.__admin_down: set[Any] = set()
        self.__stamps: Mapping[Any, Any] = {}
        # While a batch runs: its devices that are not yet done, held or blamed.
        self.__open: set[Any] | None = None
        self.__filtered = False
        self.__refilter_alone = False
        super().__init__(*args, **kwargs)

    def start(self) -> None:
        self.__watch.stopping = False
        super().start()

    def stop(self, graceful: bool = True) -> None:
        self.__watch.stopping = True
        self.__watch.wake()
        super().stop(graceful)

    def setup_rpc(self) -> None:
        super().setup_rpc()
        self.__watch.wake_after_calls(self.rpc_callbacks)

    def scan_devices(self, previous: Mapping[str, Any] | None, sync: bool) -> DeviceInfo:
        updated = set(self.rpc_callbacks.get_and_clear_updated_devices())
        watch = self.__watch
        mixed = isinstance(self.mgr, ScannerManagerMixin)
        watch.scanner = self.mgr.device_scanner if mixed else None
        updated |= watch.take_unsure()
        current = self.mgr.get_all_devices()
        stamps = self.mgr.get_devices_modified_timestamps(current)
        if mixed and None in stamps.values():  # it went between the two calls
            current = {device for device in current if stamps.get(device, 0) is not None}
            stamps = {device: stamp for device, stamp in stamps.items() if stamp is not None}
        if previous is None:
            self.mgr.delete_unreferenced_arp_protection(current)
        return diff_devices(previous, current, stamps, updated, sync)

    def daemon_loop(self) -> None:
        LOG.info("%s Agent RPC Daemon Started, on l2-scanner", self.agent_type)
        watch, backlog = self.__watch, self.__backlog
        backlog.ledger.policy = RetryPolicy(
            self.scanner_max_attempts, self.scanner_retry_delay, self.scanner_cooldown
        )
        self.__filtered = False
        previous, outages = None, 0
        watch.open()
        try:
            while not watch.stopping:
                try:
                    if outages:
                        watch.back_off(_OUTAGE_BACKOFF.delay(outages))
                    elif previous is not None and (next_in := backlog.next_in()) != 0:
                        watch.sleep(min(self.polling_interval, next_in or self.polling_interval))
                    if watch.stopping:
                        break
                    info = self.__scan(previous, sync=previous is None or bool(outages))
                    # The backlog knows what is still owed, so a sync repeats nothing that is done.
                    previous = {**info, "updated": set(), "removed": set()}
                    in_sync = self.__work(info)
                except Exception:
                    LOG.exception("Error in agent loop")
                    time.sleep(_OUTAGE_BACKOFF.retry_delay)  # back_off may be what raises
                    in_sync = False
                outages = 0 if in_sync else outages + 1
                if outages:
                    LOG.warning("Out of sync with the plugin; backing off before a sync")
                    backlog.start_small()
                if outages or backlog.next_in() != 0:
                    self.iter_num += 1  # not before the first sync is through
        finally:
            watch.close()

    def process_network_devices(self, device_info: Mapping[str, Any]) -> Any:
        # Before the details: fetching them sets BUILD, and BUILD -> DOWN tells Nova nothing.
        for device in getattr(device_info, "replugged", ()):
            LOG.info("Device %s was re-created; reporting it down first", printable(device))
            self.plugin_rpc.update_device_down(self.context, device, self.agent_id, this_host())
            self.__backlog.reported_down(device)
        return super().process_network_devices(device_info)

    def treat_devices_added_updated(self, devices: Iterable[Any]) -> Any:
        if self.__open is not None:
            going = self.__going(set(devices))
            for device in going & self.__open:
                self.__open.remove(device)
                self.__backlog.hold(device, DELETE_GRACE)
            if not (devices := set(devices) - going):
                return False
        return super().treat_devices_added_updated(devices)

    def _process_device_if_exists(self, device_details: Mapping[str, Any]) -> None:
        device = device_details["device"]
        self.__admin_down.discard(device)
        if not device_details.get("admin_state_up", True):
            self.__admin_down.add(device)
            self.__watch.set_down_on_purpose(device)
        if self.__open is None or device not in self.__open:
            super()._process_device_if_exists(device_details)
        elif not self.__watch.stopping:
            try:
                super()._process_device_if_exists(device_details)
            except Exception as error:
                if is_messaging_error(error) and not self.__blame.is_own_fault({device}):
                    raise OutageError from error
                self.__blame.charge(device, error)
            else:
                self.__blame.acquit(device)
            self.__open.remove(device)

    def _report_state(self) -> None:
        try:
            counters = {"parked_devices": len(self.__backlog.ledger.parked())}
            if isinstance(self.mgr, ScannerManagerMixin):
                stats = vars(self.mgr.device_scanner.stats)
                counters.update({f"scanner_{name}": count for name, count in stats.items()})
            self.agent_state["configurations"].update(counters)
        except Exception:  # an exception would end the heartbeat for good
            LOG.exception("Cannot read the scanner's counters")
        super()._report_state()

    def __scan(self, previous: Mapping[str, Any] | None, sync: bool) -> Mapping[str, Any]:
        if self.fullsync:
            self.fullsync, sync = False, True
            self.__backlog.ledger.expedite()
        info = self.scan_devices(previous=previous, sync=sync)
        if not isinstance(info, DeviceInfo):  # a subclass made its own dict
            info = DeviceInfo(info)
            info.replugged = diff_devices(previous, info["current"], info["timestamps"]).replugged
        hold = min(_REMOVAL_HOLD, self.polling_interval) if self.__watch.scanner else 0
        self.__backlog.merge(info, previous["current"] if previous else (), hold)
        self.__admin_down -= set(info["removed"]) | info.replugged
        self.__stamps = info["timestamps"]
        return info

    def __work(self, scan: Mapping[str, Any]) -> bool:
        """Process one batch, and tell whether the agent is still in sync."""
        if not self.__filtered and scan["current"]:
            # A new firewall driver's first apply drops the rules of every port
            # that it has not been told of, so it is told of all at once.
            self.sg_agent.setup_port_filters(set(scan["current"]), set())
        self.__filtered = True
        taken = None if self.__refilter_alone else self.__backlog.take()
        self.__refilter_alone = False
        refilter = self.sg_agent.firewall_refresh_needed()
        batch = self.__backlog.batch() if taken is None else taken
        batch.update({**scan, **batch})
        if taken is None and not (refilter or self._device_info_has_changes(batch)):
            return True
        in_sync = self.__process(batch)
        if refilter or batch["updated"] - batch.replugged:
            self.__watch.note_rpc_work(self.polling_interval)
        return in_sync

    def __process(self, batch: DeviceInfo) -> bool:
        pending = self.sg_agent.devices_to_refilter  # the set that this pass will take
        unsettled = self.__open = batch["added"] | batch["updated"] | batch["removed"]
        error: Exception | None = None
        try:
            failed = self.process_network_devices(batch)
        except Exception as caught:
            LOG.exception("Error while processing [%s]", listing(unsettled))
            failed, error = True, caught
        finally:
            self.__open = None
        if self.__watch.stopping:
            return True
        if not failed:
            for device in unsettled:
                self.__blame.acquit(device)
            return True
        outage = not unsettled or isinstance(error, OutageError)
        if outage or not self.__blame.is_own_fault(unsettled):
            return False
        if error and pending:
            # setup_port_filters forgets them before its RPC, and they may be the cause.
            self.sg_agent.devices_to_refilter |= pending
            self.__refilter_alone = True
        elif len(unsettled) > 1:
            self.__backlog.split(unsettled)
        else:
            self.__blame.charge(unsettled.pop(), error)
        return True

    def __going(self, devices: set[Any]) -> set[Any]:
        """Return the devices that the next scan may find gone. Their details must wait."""
        stamps = self.mgr.get_devices_modified_timestamps(devices)
        going = {d for d in devices if stamps.get(d) != self.__stamps.get(d)}
        if unstamped := {d for d in devices if stamps.get(d, 0) is None}:
            going |= unstamped.difference(self.mgr.get_all_devices())
        return going | self.__watch.just_went_down(devices)

    def __keep_down(self, devices: set[str]) -> None:
        """libvirt sets a tap up last, and may come after us."""
        for device in devices & self.__admin_down:
            self.__watch.set_down_on_purpose(device)
            try:
                self.mgr.ensure_port_admin_state(device, False)
            except Exception as error:
                LOG.warning("Cannot set %s down again: %s", printable(device), describe(error))
                self.__backlog.owe(device, "updated")

"""The options of `[scanner]`."""

from __future__ import annotations

import copy
import re
from typing import Any

from oslo_config import cfg, types

from scanner.config import dollars
from scanner.config.inifile import Entry
from scanner.core.retry import RetryPolicy
from scanner.core.scope import check_prefixes
from scanner.core.text import describe
from scanner.core.timings import ATTACH_GRACE
from scanner.devices import MAX_RECEIVE_BUFFER

GROUP = "scanner"
PATHS = ("ports_file", "state_file", "events_file")
NEED_RESTART = ("prefixes", "netns", "receive_buffer", "state_file", "metrics_port", "metrics_host")

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "seconds": 1, "min": 60, "h": 3600}
_BYTES = {"b": 1, "kib": 1 << 10, "mib": 1 << 20}


class Amount(types.Float):  # type: ignore[misc, unused-ignore]
    """A number within bounds, with an optional unit."""

    def __init__(
        self, noun: str, least: float, most: float, units: Any = None, whole: bool = False
    ) -> None:
        super().__init__(type_name=noun)
        self._least, self._most, self._whole = least, most, whole
        self._units = {"": 1, **(units or {})}

    def __call__(self, value: Any) -> Any:
        match = re.fullmatch(r"\+?([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)\s*([a-z]*)", str(value).lower())
        if match and match[2] in self._units:
            number = float(match[1]) * self._units[match[2]]
            # 1.000 may be a thousand.
            exact = not self._whole or (number.is_integer() and ".000" not in match[1])
            if exact and self._least <= number <= self._most:
                return int(number) if self._whole else number
        units = f" (units: {', '.join(filter(None, self._units))})" if len(self._units) > 1 else ""
        raise ValueError(f"expected {self.type_name} from {self._least} to {self._most}{units}")


class Prefixes(types.List):  # type: ignore[misc, unused-ignore]
    """Prefixes apart by commas or spaces. A final "*" changes nothing; alone it means all."""

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            value = re.findall(r"""[^\s,;"'\[\]]+""", value)
        if "*" in value:
            return ["*"]
        return list(check_prefixes([prefix.removesuffix("*") for prefix in value]) or ())


def seconds(least: float) -> Amount:
    return Amount("seconds", least, 10**7, _SECONDS)


def _seconds(name: str, default: float, least: float, text: str) -> cfg.Opt:
    return cfg.Opt(name, seconds(least), default=default, help=text)


OPTIONS = [
    cfg.Opt(
        "prefixes",
        Prefixes(),
        default=["tap"],
        help='The starts of the link names to scan; "*" takes every link but loopback.',
    ),
    cfg.StrOpt("netns", help="The name or path of the network namespace, if not our own."),
    cfg.Opt(
        "receive_buffer",
        Amount("a number of bytes", 1, MAX_RECEIVE_BUFFER, _BYTES, whole=True),
        help="The netlink socket's buffer in bytes; 16 MiB if unset. Without CAP_NET_ADMIN "
        "the kernel caps it at net.core.rmem_max.",
    ),
    cfg.StrOpt("host", help="If set, only ports whose binding:host_id names it are bound."),
    cfg.StrOpt(
        "ports_file",
        help="Neutron's JSON for the ports to wire. Without it the agent only observes. "
        "Relative paths start at the config file's directory.",
    ),
    cfg.StrOpt(
        "state_file",
        default="/var/lib/l2-scanner/state.db",
        help="The SQLite file with each port's last reported state and the journal of events.",
    ),
    cfg.StrOpt("events_file", help="The file that events are appended to; stdout if unset."),
    _seconds(
        "attach_grace",
        ATTACH_GRACE,
        0,
        "Seconds that a hypervisor has to attach its own tap before the agent does.",
    ),
    cfg.Opt(
        "max_attempts",
        Amount("a whole number", 1, 10**6, whole=True),
        default=RetryPolicy.max_attempts,
        help="Attempts at a port before it is reported as failed.",
    ),
    _seconds(
        "retry_delay",
        RetryPolicy.retry_delay,
        0.001,
        "Seconds before a port's second attempt. Each later wait doubles, up to cooldown.",
    ),
    _seconds("cooldown", RetryPolicy.cooldown, 0.001, "Seconds between attempts at a failed port."),
    cfg.Opt(
        "metrics_port",
        Amount("a port number", 1, 65535, whole=True),
        help='The TCP port for Prometheus metrics, which need the "metrics" extra; off if unset.',
    ),
    cfg.StrOpt("metrics_host", default="127.0.0.1", help="The address that serves metrics."),
    cfg.Opt(
        "max_rpcs",
        Amount("a whole number", 1, 16, whole=True),
        default=4,
        help="Under Neutron only: the most calls about ports that are in flight to the server.",
    ),
    cfg.BoolOpt(
        "repair",
        default=True,
        help="Under Neutron: put right what something else on the host has undone. "
        "If false, such damage is only named. SIGHUP rereads it.",
    ),
]


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Entry point for oslo-config-generator and oslo-config-validator."""
    return [(GROUP, copy.deepcopy(OPTIONS))]


def why_invalid(option: Any, entry: Entry | None, error: Exception) -> str:
    """Put oslo.config's complaint about a value into plain words, without any secret."""
    cause = describe(error).rpartition("is not valid: ")[2]
    if entry and "$" in entry.value:
        cause = dollars.RULE
    elif option.secret:
        cause = "not a valid value"
    value = f" = {entry.value[:60]}" if entry and not (option.secret or entry.secret) else ""
    return f"{option.dest}{value}: {cause}"


def show(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ",".join(value)
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

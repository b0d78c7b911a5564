"""The text of a ports file in, ports out. No I/O."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from scanner.agent import portkeys
from scanner.agent.port import Port, check_no_clash
from scanner.agent.portkeys import (
    DETAILS,
    FIELDS,
    HOST,
    LEVELS,
    PORT_FIELDS,
    PROFILE,
    TYPE,
    unambiguous,
)
from scanner.config.textfile import problem
from scanner.core.errors import ConfigError
from scanner.core.text import printable

LOG = logging.getLogger(__name__)

MAX_PORTS = 250_000

_NO_NETWORKS = (
    '"openstack port list" leaves it out, so use: openstack port list --host HOST -f value -c ID '
    "| xargs -rn1 openstack port show -f json | jq -s ."
)
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "up", "1"), True),
    **dict.fromkeys(("false", "no", "off", "down", "0"), False),
}
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_COMMENTS = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)|[\xa0\u200b]", re.DOTALL)
_SLIPS = re.compile(_STRING + r"|,(?=\s*[\]}])|\b(?:True|TRUE|False|FALSE|None|NULL|Null)\b")
_PAIRS = re.compile(r"""\b(\w+)["']?\s*[=:]\s*["']([^"'{]*)["']""")
_BRACKETS = re.compile(_STRING + r"|[\[\]{},]")


def parse_ports(text: str, source: object, host: str | None = None) -> list[Port]:
    """Return the ports that are bound to `host`, or all of them if it is None."""
    text, document = _load(text, source)
    try:
        entries = _entries(document)
        is_one_page = isinstance(document, dict) and _has_next_page(document.get("ports_links"))
    except ConfigError as error:
        raise problem(source, None, f"the file {error}") from None
    if not isinstance(entries, list):
        raise problem(source, 1, 'expected one {"ports": [...]}, a list of ports, or one port')
    if is_one_page:
        raise problem(source, None, 'one page of several: "ports_links" has a "next"; join them')
    if len(entries) > MAX_PORTS:
        raise problem(source, None, f"more than the limit of {MAX_PORTS:,} ports")
    ports: dict[str, Port] = {}
    seen: dict[str, tuple[Port, bool]] = {}
    for number, entry in enumerate(entries, 1):
        try:
            port, bound = _port(entry, host)
            if seen.setdefault(port.id, (port, bound)) != (port, bound):
                raise ConfigError(f"repeats the id {port.id} with other values")
        except ConfigError as error:
            joint = ": " if str(error).startswith('"') else " "
            cause = f"port {number}{joint}{error}"
            if number == 1 and str(error) == 'has no "network_id"':
                cause += f"; {_NO_NETWORKS}"
            raise problem(source, _line(text, number), cause) from None
        if bound:
            try:
                check_no_clash(port, ports.get(port.device))
            except ConfigError as error:
                raise problem(source, _line(text, number), str(error)) from None
            ports[port.device] = port
    if host and entries:
        _check_host(entries, host, bool(ports), source, text)
    return list(ports.values())


def _entries(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if "ports" in document:
        return unambiguous(document)["ports"]
    port = unambiguous(document)["port"] if "port" in document else document
    return [port] if isinstance(port, dict) and "id" in port else None


def _has_next_page(links: Any) -> bool:
    return isinstance(links, list) and any(
        isinstance(link, dict) and unambiguous(link).get("rel") == "next" for link in links
    )


def _check_host(
    entries: list[dict[str, Any]], host: str, binds_any: bool, source: object, text: str
) -> None:
    """Refuse a file that would unbind every port by mistake, and warn if it may do so to some."""
    if not binds_any and not any(HOST in entry for entry in entries):
        raise problem(source, _line(text, 1), f'host is set, but no port has "{HOST}"')
    ours = host.strip().lower()
    named = {name for hosts in map(_hosts, entries) if ours not in hosts for name in hosts}
    near = sorted(n for n in named if n.startswith(f"{ours}.") or ours.startswith(f"{n}."))
    if near and not binds_any:
        cause = f'no port is bound to the host "{host}"; should that be "{near[0][:255]}"?'
        raise problem(source, _line(text, 1), cause)
    if near:  # it may be another host, in another domain
        cause = f'a port names "{near[0][:255]}", and is not bound, as this host is "{host}"'
        LOG.warning("%s", printable(f"{source}: {cause}"))


def _hosts(entry: dict[str, Any]) -> list[str]:
    # In a live migration the port must be plugged at its new host before the binding moves.
    names = entry.get(HOST), _mapping(entry, PROFILE).get("migrating_to")
    return [str(name).lower() for name in names if name]


def _load(text: str, source: object) -> tuple[str, Any]:
    pick = portkeys.Picker().pick
    try:
        try:
            return text, json.loads(text, object_pairs_hook=pick)
        except json.JSONDecodeError:
            text = _SLIPS.sub(_to_plain_json, _COMMENTS.sub(_to_plain_json, text))
            return text, json.loads(text, object_pairs_hook=pick)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise problem(source, 1, "empty; write [] to bind no port") from None
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON ends early; is it half written?" if cut else f"not JSON: {error.msg}"
        raise problem(source, error.lineno, f"{cause} (column {error.colno})") from None
    except ConfigError as error:
        raise problem(source, None, str(error)) from None
    except (RecursionError, ValueError):
        raise problem(source, None, "nested too deeply, or a number is too long") from None


def _to_plain_json(match: re.Match[str]) -> str:
    """Blank a comment or a last comma, and fix a literal, keeping every position."""
    token = match.group()
    if token[0] == '"':
        return token
    if token.isalpha():
        return token.lower().replace("none", "null")
    return re.sub(r"[^\n]", " ", token)


def _port(entry: Any, host: str | None) -> tuple[Port, bool]:
    if not isinstance(entry, dict):
        raise ConfigError("is not a JSON object")
    unambiguous(entry)
    for field in FIELDS:
        # Not vif_type, which every port's vnic_type nearly spells.
        if field not in entry and f"?{field}" in entry and field != TYPE:
            raise ConfigError(f'has "{entry[f"?{field}"][:64]}"; did you mean "{field}"?')
    values = {field: entry[field] for field in PORT_FIELDS if entry.get(field) not in (None, "")}
    for field in ("id", "network_id"):
        if field not in values:
            raise ConfigError(f'has no "{field}"')
    if "admin_state_up" in entry:
        state = entry["admin_state_up"]
        values["admin_state_up"] = _BOOLEANS.get(str(state).lower(), state)
    if match := re.fullmatch(r"([0-9]{1,10})(\.0*)?", str(values.get("mtu"))):
        values["mtu"] = int(match[1]) or None  # Neutron's 0 means "not known"
    port, hosts = Port(**values, **_binding(entry)), _hosts(entry)
    return port, not host or host.strip().lower() in hosts


def _binding(entry: dict[str, Any]) -> dict[str, Any]:
    """Return `Port`'s binding fields, given as Neutron has them or under their own names."""
    details = _mapping(entry, DETAILS)
    # Calico's ports are taps too, but it routes them.
    routed = "a routing one" if details.get("connectivity") == "l3" else ""
    drivers = _mapping(details, "bound_drivers") or details  # printed as text, they are flat
    binding = {
        "vif_type": str(entry.get(TYPE) or "").lower(),
        "bridge_name": details.get("bridge_name") or "",
        "driver": next((drivers[level] for level in LEVELS if drivers.get(level)), routed),
    }
    for field, value in binding.items():
        if own := entry.get(field):
            binding[field] = str(own).lower() if field == "vif_type" else own
            if value and value != binding[field]:
                raise ConfigError(f'has "{field}" {own!r:.60}, but its binding says {value!r:.60}')
    return binding


def _mapping(entry: dict[str, Any], field: str) -> dict[str, Any]:
    """Return a field that is an object, which some tools print as JSON or as key='value' text."""
    value = entry.get(field)
    if isinstance(value, str):
        value = portkeys.known_fields(_PAIRS.findall(value[:4096]))
    return unambiguous(value) if isinstance(value, dict) else {}


def _line(text: str, number: int) -> int | None:
    """Return the line on which port `number` starts. Slow, so only for errors."""
    for count, at in enumerate(_entry_offsets(text), 1):
        if count == number:
            start = len(text) - len(text[at:].lstrip())
            return text.count("\n", 0, start) + 1
    return None


def _entry_offsets(text: str) -> Iterator[int]:
    depth, list_depth = 0, None
    key = '"ports"' if text.lstrip().startswith("[") else ""
    for match in _BRACKETS.finditer(text):
        token = match.group()
        if token[0] == '"':
            key = token
            continue
        depth += (token in "[{") - (token in "]}")
        is_outer_list = token == "[" and depth <= 2
        if list_depth is None and is_outer_list and portkeys.field_of(key[1:-1]) == "ports":
            list_depth = depth
            yield match.end()
        elif token == "," and depth == list_depth:
            yield match.end()

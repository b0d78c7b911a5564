"""The text of a ports file in, ports out. No I/O."""

from __future__ import annotations

import difflib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from scanner.agent.port import Port, check_no_clash
from scanner.config.textfile import problem
from scanner.core.errors import ConfigError

MAX_PORTS = 250_000

_HOST, _TYPE = "binding:host_id", "binding:vif_type"
_DETAILS, _PROFILE = "binding:vif_details", "binding:profile"
_PORT_FIELDS = ("id", "network_id", "device_id", "device_owner", "admin_state_up", "mtu")
_FIELDS = (*_PORT_FIELDS, _HOST, _TYPE, _DETAILS, _PROFILE)
_LEVELS = tuple("9876543210")  # of a hierarchical binding; the highest is the host's
_INNER_KEYS = ("bridge_name", "bound_drivers", "connectivity", "migrating_to", *_LEVELS)
_OUTER_KEYS = ("port", "ports", "ports_links", "rel")
# Tools differ in their separators. openstacksdk and Ansible also rename two keys.
_SPELLINGS = {re.sub("[_:]", "", key): key for key in (*_FIELDS, *_INNER_KEYS, *_OUTER_KEYS)}
_SPELLINGS.update(isadminstateup="admin_state_up", openstackports="ports")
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
_BRACKETS = re.compile(_STRING + r"|[\[\]{},]")


class _Twice:
    """The value of a key that one object gives twice, differently."""


def parse_ports(text: str, source: object, host: str | None = None) -> list[Port]:
    """Return the ports that are bound to `host`, or all of them if it is None."""
    text, document = _load(text, source)
    entries = _entries(document)
    if not isinstance(entries, list):
        raise problem(source, 1, 'expected one {"ports": [...]}, a list of ports, or one port')
    if isinstance(document, dict) and _has_next_page(document.get("ports_links")):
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
    if host and entries and not ports and (why := _likely_wrong_host(entries, host)):
        raise problem(source, _line(text, 1), why)
    return list(ports.values())


def _entries(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if "ports" in document:
        return document["ports"]
    port = document.get("port", document)
    return [port] if isinstance(port, dict) and "id" in port else None


def _has_next_page(links: Any) -> bool:
    return isinstance(links, list) and any(
        isinstance(link, dict) and link.get("rel") == "next" for link in links
    )


def _likely_wrong_host(entries: list[dict[str, Any]], host: str) -> str | None:
    """Return why a file that would unbind every port should not be taken at its word."""
    hosts = {str(entry[_HOST]).lower() for entry in entries if _HOST in entry}
    if not hosts:
        return f'host is set, but no port has "{_HOST}"'
    ours = host.strip().lower()
    for other in sorted(hosts):
        if other.startswith(f"{ours}.") or ours.startswith(f"{other}."):
            return f'no port is bound to the host "{host}"; should that be "{other[:255]}"?'
    return None


def _load(text: str, source: object) -> tuple[str, Any]:
    try:
        try:
            return text, json.loads(text, object_pairs_hook=_object)
        except json.JSONDecodeError:
            text = _SLIPS.sub(_to_plain_json, _COMMENTS.sub(_to_plain_json, text))
            if not text.strip():
                raise problem(source, 1, "empty; write [] to bind no port") from None
            return text, json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON ends early; is it half written?" if cut else f"not JSON: {error.msg}"
        raise problem(source, error.lineno, f"{cause} (column {error.colno})") from None
    except ConfigError:
        raise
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


@functools.lru_cache(maxsize=1024)
def _field(key: str) -> str | None:
    """Return the field that `key` spells, "?field" for a near miss, or None."""
    plain = re.sub(r"[\s_:-]", "", key[:64].lower())
    if plain in _SPELLINGS:
        return _SPELLINGS[plain]
    # Ignoring a misspelled admin_state_up would let traffic through in silence.
    close = difflib.get_close_matches(plain, _SPELLINGS, 1, 0.88)
    return f"?{_SPELLINGS[close[0]]}" if close else None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Other fields are dropped here, so that a large file is never held whole.
    fields: dict[str, Any] = {}
    for key, value in pairs:
        field = _field(key)
        if field is None:
            continue
        if field[0] == "?":
            fields[field] = key
            continue
        value = value.strip() if isinstance(value, str) else value
        fields[field] = _Twice if field in fields and fields[field] != value else value
    return fields


def _port(entry: Any, host: str | None) -> tuple[Port, bool]:
    if not isinstance(entry, dict):
        raise ConfigError("is not a JSON object")
    for field in _FIELDS:
        if entry.get(field) is _Twice:
            raise ConfigError(f'gives "{field}" twice')
        # Not vif_type, which every port's vnic_type nearly spells.
        if field not in entry and f"?{field}" in entry and field != _TYPE:
            raise ConfigError(f'has "{entry[f"?{field}"][:64]}"; did you mean "{field}"?')
    values = {field: entry[field] for field in _PORT_FIELDS if entry.get(field) not in (None, "")}
    for field in ("id", "network_id"):
        if field not in values:
            raise ConfigError(f'has no "{field}"')
    if "admin_state_up" in entry:
        state = entry["admin_state_up"]
        values["admin_state_up"] = _BOOLEANS.get(str(state).lower(), state)
    if match := re.fullmatch(r"([0-9]{1,10})(\.0*)?", str(values.get("mtu"))):
        values["mtu"] = int(match[1]) or None  # Neutron's 0 means "not known"
    details = _mapping(entry, _DETAILS)
    # Calico's ports are taps too, but it routes them.
    routed = "a routing one" if details.get("connectivity") == "l3" else ""
    drivers = _mapping(details, "bound_drivers") or details  # printed as text, they are flat
    port = Port(
        **values,
        vif_type=str(entry.get(_TYPE) or "").lower(),
        bridge_name=details.get("bridge_name") or "",
        driver=next((drivers[level] for level in _LEVELS if drivers.get(level)), routed),
    )
    # In a live migration the port must be plugged at its new host before the binding moves.
    hosts = entry.get(_HOST), _mapping(entry, _PROFILE).get("migrating_to")
    return port, not host or host.strip().lower() in (str(name).lower() for name in hosts if name)


def _mapping(entry: dict[str, Any], field: str) -> dict[str, Any]:
    """Return a field that is an object, which some tools print as JSON or as key='value' text."""
    value = entry.get(field)
    if isinstance(value, str):
        value = _object(re.findall(r"""(\w+)["']?\s*[=:]\s*["']([^"'{]*)["']""", value[:4096]))
    return value if isinstance(value, dict) else {}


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
        if list_depth is None and token == "[" and depth <= 2 and _field(key[1:-1]) == "ports":
            list_depth = depth
            yield match.end()
        elif token == "," and depth == list_depth:
            yield match.end()

"""`check-config` on Neutron's files: the check before the switch. It changes nothing."""

from __future__ import annotations

import contextlib
import importlib.metadata
import ipaddress
import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import scanner
from scanner.cli.terminal import table
from scanner.config import inifile
from scanner.config.agentoptions import AgentOptions
from scanner.config.files import Files
from scanner.config.statepath import state_path
from scanner.core.errors import ScannerError
from scanner.core.text import describe, listing, printable
from scanner.netlink.queries import Queries
from scanner.netlink.routing import Routing
from scanner.neutron import settings

_EXTENSION, _EXTENSIONS = "l2_scanner", "neutron.agent.l2.extensions"
_TESTED, _LAST_LINUXBRIDGE, _FIRST_WITH_LAUNCHER = range(20, 30), 25, 27
_PROGRAMS = "iptables", "ip6tables", "ebtables"
_MAPPINGS = "physical_interface_mappings"
_PATH = "/usr/local/sbin:/usr/sbin:/sbin"  # root's, beside this user's


def check_config(files: Files) -> int:
    """Return 2 for a mistake in the files, and 1 for anything else that is in the way."""
    check = _Check(files)
    first, *rest = check.lines()
    print(table((f"{first[0]}:", printable(first[1])), ((f"{name}:", text) for name, text in rest)))
    return 2 if check.mistakes else int(bool(check.obstacles))


class _Check:
    def __init__(self, files: Files) -> None:
        self.files, self.options = files, AgentOptions(files)
        self.mistakes = self.options.mistakes  # in the files
        self.obstacles: list[str] = []  # on the host
        self.warnings: list[str] = []
        self.settings = settings.parse(files.every_entry, self.mistakes.append)
        self.neutron = _distribution("neutron")
        self.release = int(self.neutron.version.split(".")[0]) if self.neutron else None
        self.driver = self.options["securitygroup", "firewall_driver"] or ""
        self.is_noop = "noop" in self.driver.lower()
        self.kind = self._kind()

    def lines(self) -> list[tuple[str, str]]:
        lines = [
            ("files", ", ".join(self.files.paths)),
            ("neutron", self._neutron()),
            ("extension", self._extension()),
            ("firewall", self._firewall()),
            *([("tables", self._tables())] if self.kind == "linuxbridge" else []),
            ("privileges", self._privileges()),
            ("repair", self._repair()),
            ("status", f"it will answer on a socket in {state_path(self.files.defaults)}"),
        ]
        self._check_links()
        lines += [("warning", text) for text in self.warnings]
        lines += [("mistake", text) for text in self.mistakes]
        lines += [("in the way", text) for text in self.obstacles]
        is_ready = not (self.mistakes or self.obstacles)
        return [*lines, ("result", "ready for the restart" if is_ready else "NOT READY")]

    def _kind(self) -> str:
        """Both agents' sections may be in one file, and only linuxbridge's takes a real driver."""
        options, names = self.options, " ".join(Path(path).name for path in self.files.paths)
        has_bridges = (
            options["linux_bridge", _MAPPINGS] or options["linux_bridge", "bridge_mappings"]
        )
        is_macvtap = options["macvtap", _MAPPINGS] and not has_bridges
        is_macvtap = is_macvtap and (self.is_noop or not options["vxlan", "local_ip"])
        is_only_one = self.release and self.release > _LAST_LINUXBRIDGE
        return "macvtap" if is_macvtap or is_only_one or "macvtap" in names else "linuxbridge"

    def _neutron(self) -> str:
        if not self.neutron:
            self.obstacles.append(
                f"Neutron is not installed for {sys.executable}; install l2-scanner beside it"
            )
            return "not found"
        if self.release not in _TESTED:
            self.warnings.append(f"only Neutron {_TESTED[0]} to {_TESTED[-1]} are tested")
        return f"{self.neutron.version}, its {self.kind} agent, on {sys.executable}"

    def _extension(self) -> str:
        launcher, before = f"l2-scanner-{self.kind}-agent", len(self.obstacles)
        self._check_package()
        listed, entries = (
            self.options["agent", "extensions"],
            self.options.entries("agent", "extensions"),
        )
        for name in listed:
            if name != _EXTENSION and inifile.suggestion(name, [_EXTENSION], 0.7):
                self._mistake("agent", "extensions", f'did you mean "{_EXTENSION}", not "{name}"?')
        if self.release and self.release >= _FIRST_WITH_LAUNCHER:
            return f"this Neutron hangs before it loads any, so start it with {launcher}"
        if _EXTENSION in listed:
            can_load = self.neutron and len(self.obstacles) == before
            return f"{_EXTENSION} {scanner.__version__} will {'load' if can_load else 'NOT load'}"
        earlier = [entry for entry in entries[:-1] if _EXTENSION in entry.value]
        if earlier and _EXTENSION not in entries[-1].value:
            where = f"{earlier[-1].path}:{earlier[-1].line}"
            self._mistake("agent", "extensions", f"this list replaces the one at {where}")
        wanted = ",".join([*(n for n in listed if "scanner" not in n), _EXTENSION])
        self.obstacles.append(f'set "extensions = {wanted}" in [agent], unless you run {launcher}')
        return f"{_EXTENSION} will NOT load, so the stock loop will run"

    def _check_package(self) -> None:
        ours = _distribution("l2-scanner")
        if not (ours and any(point.group == _EXTENSIONS for point in ours.entry_points)):
            self.obstacles.append(f"l2-scanner is not installed for {sys.executable}")
        if _is_roots_alone(module := Path(scanner.__file__)):
            self.obstacles.append(f"only root can read {module.parent}; install it with umask 022")
        try:
            scanner.DeviceScanner().close()
        except ScannerError as error:
            self.obstacles.append(str(error))

    def _firewall(self) -> str:
        place, advice = ("securitygroup", "firewall_driver"), "set firewall_driver = "
        if self.kind == "macvtap":
            if not self.is_noop:
                self._mistake(*place, f"the macvtap agent will not start; {advice}noop")
            return "none, as macvtap has no security groups"
        if self.is_noop or not self.options["securitygroup", "enable_security_group"]:
            return "none, as the files ask"
        if not self.driver or "hybrid" in self.driver.lower():
            cause = "its rules name no real tap" if self.driver else "these files set no driver"
            self._mistake(
                *place, f"no VM will be filtered, as {cause}; {advice}iptables in [securitygroup]"
            )
        elif "iptables" not in self.driver.lower():
            self.warnings.append(f"the rules of {self.driver} are neither checked nor repaired")
        else:
            self._check_iptables()
        return self.driver or "NONE"

    def _check_iptables(self) -> None:
        if self.options["linux_bridge", "bridge_mappings"]:
            self.warnings.append(
                "with bridge_mappings, Neutron's own rules drop the replies to a stateful port"
            )
        if self.options["securitygroup", "enable_ipset"] and not _which("ipset"):
            self.obstacles.append("ipset is not installed")
        for program in _PROGRAMS[:2]:
            switch = _text_of(f"/proc/sys/net/bridge/bridge-nf-call-{program}")
            if switch != "1":
                advice = "set it to 1" if switch else "run: modprobe br_netfilter"
                self.warnings.append(
                    f"no security group is in force while bridge-nf-call-{program} is off; {advice}"
                )

    def _tables(self) -> str:
        kinds: dict[str, list[str]] = {}
        for program in _PROGRAMS:
            kinds.setdefault(_kind_of_tables(program), []).append(program)
        if "not installed" in kinds:
            self.warnings.append(f"the agent needs {listing(kinds['not installed'])}")
        if not _which("nft"):
            self.warnings.append(
                "the program nft is missing, so status cannot check other programs' native "
                "tables; install the package nftables"
            )
        is_enforcing = _text_of("/sys/fs/selinux/enforce") == "1"
        notes = {"nft": "watched at once" + ", if SELinux allows" * is_enforcing}
        notes["legacy"] = "looked at within 15 s"
        return "; ".join(
            f"{', '.join(programs)}: {kind}" + (f", {notes[kind]}" if kind in notes else "")
            for kind, programs in kinds.items()
        )

    def _privileges(self) -> str:
        helper = self.options["privsep", "helper_command"] or self.options["agent", "root_helper"]
        try:
            programs = shlex.split(helper or "")[:1]
        except ValueError:
            programs = [helper]
        if programs and not _which(programs[0]):
            self.obstacles.append(
                f"{programs[0]}, which starts Neutron's privsep, is not installed"
            )
        return f"no new ones; what needs root goes through Neutron's privsep, started by: {helper}"

    def _repair(self) -> str:
        if not self.settings["repair"]:
            return "off: damage is only named"
        if self.kind == "macvtap":
            return "on: it catches up on messages that RabbitMQ has lost"
        has_rules = "iptables" in self.driver.lower()
        has_rules = has_rules and self.options["securitygroup", "enable_security_group"]
        parts = [*["Neutron's iptables rules and ipsets"] * has_rules, "anti-spoofing", "bridges"]
        parts += ["VLAN devices"] * bool(self.options["linux_bridge", _MAPPINGS])
        parts += ["VXLAN devices and their entries"] * self.options["vxlan", "enable_vxlan"]
        parts += ["QoS limits"] * ("qos" in self.options["agent", "extensions"])
        return f"on: {', '.join(parts)}, and lost messages; repair = false in [scanner] only names"

    def _check_links(self) -> None:
        """Neutron's agent exits at its start for each of these."""
        section = "macvtap" if self.kind == "macvtap" else "linux_bridge"
        keys = [_MAPPINGS] if self.kind == "macvtap" else [_MAPPINGS, "bridge_mappings"]
        for key in keys:
            for mapping in self.options[section, key]:
                network, _, link = (part.strip() for part in mapping.partition(":"))
                if not (network and link) or ":" in link:
                    self._mistake(section, key, f'"{mapping}" is not NETWORK:LINK')
                elif not _is_a_link(link):
                    self._mistake(section, key, f"this host has no link called {link}")
        if self.kind == "linuxbridge" and self.options["vxlan", "enable_vxlan"]:
            if not (address := self.options["vxlan", "local_ip"]):
                advice = (
                    "set it in [vxlan], or enable_vxlan = false, or give the agent's other files"
                )
                self._mistake("vxlan", "local_ip", f"these files set no local_ip; {advice}")
            elif not _is_local(address):
                self._mistake("vxlan", "local_ip", f"no link of this host has {address}")

    def _mistake(self, section: str, key: str, cause: str) -> None:
        entries = self.options.entries(section, key)
        self.mistakes.append(str(entries[-1].problem(cause)) if entries else cause)


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_roots_alone(path: Path) -> bool:
    found = path.stat()
    return not (found.st_uid or found.st_gid or found.st_mode & stat.S_IROTH)


def _which(program: str) -> str | None:
    return shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:{_PATH}")


def _text_of(path: str) -> str | None:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return None


def _kind_of_tables(program: str) -> str:
    if not (path := _which(program)):
        return "not installed"
    try:
        version = subprocess.run([path, "-V"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"it does not run ({describe(error)})"
    return "nft" if b"nf_tables" in version else "legacy"


def _is_a_link(name: str) -> bool:
    with contextlib.closing(Queries()) as queries:
        name = queries.real_name(name)
    return name in (each for _, each in socket.if_nameindex())


def _is_local(address: str) -> bool:
    with contextlib.closing(Routing()) as routing:
        found = [ipaddress.ip_address(use.address or "") for use in routing.addresses()]
    return ipaddress.ip_address(address) in found

"""The steps in docs/install.md, on Debian 12's own packages, under its own systemd."""

import collections
import contextlib
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import scanner
from tests.debian.debian import CLONE, Debian
from tests.functional.conftest import NO_NAMESPACES
from tests.helpers import ROOT, cannot_run
from tests.neutron.flows import Flow, are_joined
from tests.neutron.frames import Wire, arp_request
from tests.neutron.stack import HOST, TRANSPORT, running
from tests.packaging.steps import RELEASE_0_1_0, RELEASE_0_3_0, step

pytestmark = pytest.mark.timeout(900)

AGENT_INI = "etc/neutron/plugins/ml2/linuxbridge_agent.ini"
LIBRARIES = "python3 -m pip list --verbose --exclude l2-scanner --format json"
RESTART = "systemctl restart neutron-linuxbridge-agent"
ADMIN = f"export OS_AUTH_TYPE=none OS_ENDPOINT=http://127.0.0.1:9696 host={HOST}\n"
OURS, STOCK = "Daemon Started, on l2-scanner", "Daemon Started!"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    with running(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="module")
def dist(stack, tmp_path_factory):
    """The folder with this package and that of 0.3.0, built on a machine of their own."""
    with contextlib.closing(Debian(stack, tmp_path_factory.mktemp("builder"))) as builder:
        builder.boot("--private-network")
        builder.run(step("build-deb"), CLONE)
        stack.run("git", "-C", builder.root / CLONE, "checkout", "--quiet", RELEASE_0_3_0)
        builder.run("tools/build-deb", CLONE)
        return builder.root / CLONE / "dist"


@pytest.fixture(scope="module")
def deb(dist):
    return dist / f"l2-scanner_{scanner.__version__}_all.deb"


@pytest.fixture
def debian(stack, deb, tmp_path):
    """An empty host with the .deb copied to it. Its agent has not run yet."""
    with contextlib.closing(Debian(stack, tmp_path)) as debian:
        shutil.copy(deb, debian.root / "root")
        debian.set("etc/neutron/neutron.conf", "experimental", "linuxbridge = true")
        debian.set(AGENT_INI, "DEFAULT", f"host = {HOST}\ntransport_url = {TRANSPORT}")
        debian.set(AGENT_INI, "DEFAULT", "debug = true")
        debian.set(AGENT_INI, "agent", "report_interval = 2")
        debian.set(AGENT_INI, "vxlan", "enable_vxlan = false")
        # In the file that Debian's own start script adds, and that a new command line would drop.
        ml2_conf = "etc/neutron/plugins/ml2/ml2_conf.ini"
        debian.set(ml2_conf, "securitygroup", "firewall_driver = iptables")
        debian.boot()
        yield debian
    stack.start_empty("linuxbridge")
    for port in stack.api("GET", "ports")["ports"]:
        stack.api("DELETE", f"ports/{port['id']}")
    stack.forget_agents()


def log(debian):
    return (debian.root / "var/log/neutron/neutron-linuxbridge-agent.log").read_text()


def restart(debian, version, script=RESTART):
    """Return once that version, or the stock loop for None, has been through all ports."""
    debian.run(script)
    stack = debian.stack
    stack.until(lambda: (beat := stack.heartbeat()) and beat.get("scanner_version") == version)
    stack.barrier()
    stack.until(lambda: not stack.api("GET", "ports?status=BUILD")["ports"])


def check_the_log(debian):
    return debian.run(step("Daemon Started")).splitlines()


def check_the_host(debian):
    without_waiting = step("--check").strip().replace("--wait 300", "--wait 0")
    return debian.run(f"{without_waiting} || echo failed")


def check_for_build(debian):
    """Return all that the command prints, errors too."""
    return debian.run(f"{ADMIN}exec 2>&1\n{step('grep BUILD').strip()} || true")


def rules(stack, vm):
    lines = (stack.run("iptables-save") + stack.run("ebtables-save")).splitlines()
    short_id = vm.id[:10]  # all that the name of an iptables chain has room for
    return sorted(line for line in lines if line.startswith("-A") and short_id in line)


def test_the_deb_is_not_tied_to_debians_python_or_libraries(stack, deb, tmp_path):
    """Ubuntu 22.04 and 24.04 have other versions of both."""
    depends = stack.run("dpkg-deb", "--field", deb, "Depends")
    assert re.findall(r"(\S+) \((.*?)\)", depends) == [("python3:any", ">= 3.9~")]

    stack.run("dpkg-deb", "--extract", deb, tmp_path)
    assert [folder.name for folder in (tmp_path / "usr/lib").iterdir()] == ["python3"]
    first_lines = {file.read_text().splitlines()[0] for file in (tmp_path / "usr/bin").iterdir()}
    assert first_lines == {"#!/usr/bin/python3"}


def test_lintian_finds_no_error_but_the_missing_licence(stack, deb):
    if not shutil.which("lintian"):
        cannot_run("It needs lintian.")
    report = stack.run("lintian", "--allow-root", "--fail-on", "none", deb)

    assert re.findall("^E: l2-scanner: (.*)", report, re.MULTILINE) == ["no-copyright-file"]


def test_the_deb_has_the_manual_and_the_changelog_with_all_that_they_link_to(stack, deb, tmp_path):
    stack.run("dpkg-deb", "--extract", deb, tmp_path)
    manual = tmp_path / "usr/share/doc/l2-scanner"

    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        packaged = manual / page.relative_to(ROOT)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", packaged.read_text()):
            assert (packaged.parent / target).exists(), f"{page.name} links to {target}"


def test_the_switch_with_running_ports_and_the_way_back(stack, debian):
    libraries = debian.run(LIBRARIES)
    restart(debian, None)
    vm, unfiltered = stack.booted(), stack.booted(port_security_enabled=False)
    stock_rules = rules(stack, vm)
    assert "--among-src" in str(stock_rules) and "physdev" in str(stock_rules)

    debian.run(step("apt install ./"))
    debian.set(AGENT_INI, "agent", "extensions = l2_scanner")
    assert f"{scanner.__version__} will load" in debian.run(f"{step('check-config').strip()} || :")
    restart(debian, scanner.__version__)
    assert vm.status() == unfiltered.status() == "ACTIVE"
    assert rules(stack, vm) == stock_rules and "unplugged" not in vm.news()
    assert debian.run(LIBRARIES) == libraries

    assert check_the_log(debian)[-1].endswith(OURS)
    stack.until(lambda: check_the_host(debian) == "sound\n")
    assert check_for_build(debian) == ""

    vm.update(
        allowed_address_pairs=[{"ip_address": "10.0.9.9", "mac_address": "fa:16:3e:11:22:33"}]
    )
    stack.until(lambda: "fa:16:3e:11:22:33" in stack.run("ebtables-save"))
    stack.barrier()
    vm.becomes("ACTIVE")
    vm.news()
    vm.rebuild(same_ifindex=False)
    assert vm.hears(2) == ["unplugged", "plugged"]
    assert f"l2-scanner {scanner.__version__}" in debian.run("l2-scanner status")
    assert "In 0 s: " in debian.run(f"l2-scanner trace --seconds 0.1 {vm.address}")
    assert "run this as root" in debian.run("runuser -u nobody -- l2-scanner status 2>&1 || true")

    # As the user neutron, under Debian's sudo and rootwrap rules.
    assert "ebtables commands in one transaction" in log(debian)
    assert "in the stock way" not in log(debian)
    assert "The kernel tells us of changes to ebtables, ip6tables, iptables" in log(debian)

    # As the page says, the VMs with port security leave first.
    stack.host.delete_all([tap for tap in stack.host.kernel() if tap != unfiltered.name])
    stack.until(lambda: "--among-src" not in stack.run("ebtables-save"))
    # The extension is left in the config: the stock agent must start all the same.
    restart(debian, None, step("apt remove"))
    assert unfiltered.status() == "ACTIVE"
    why, started = check_the_log(debian)
    assert "Could not load l2_scanner" in why and started.endswith(STOCK)
    assert not list(debian.root.glob("usr/lib/python3/dist-packages/*scanner*"))
    assert debian.run(LIBRARIES) == libraries
    assert debian.run("systemctl show -P NRestarts neutron-linuxbridge-agent") == "0\n"


@contextlib.contextmanager
def sending_frames(vms, listener):
    """Yield a count of the frames that were sent, by whether they were spoofed and arrived."""
    counts, ended = collections.Counter(), threading.Event()

    def send():
        while not ended.wait(0.002):
            for vm in vms:
                good, spoofed = arp_request(vm.mac, vm.address), arp_request(vm.mac, "10.0.66.66")
                arrived = Wire(vm.guest, listener.guest).passed(good, spoofed)
                counts["good", good in arrived] += 1
                counts["spoofed", spoofed in arrived] += 1

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(send)
        try:
            yield counts
        finally:
            ended.set()
        sender.result()


def test_running_ports_lose_no_frame_and_no_connection_in_the_upgrade_from_0_3_0(
    stack, debian, dist
):
    shutil.copy(dist / "l2-scanner_0.3.0_all.deb", debian.root / "opt")
    debian.run(step("apt install ./"), "opt")
    debian.set(AGENT_INI, "agent", "extensions = l2_scanner")
    restart(debian, "0.3.0")
    listener = stack.booted(port_security_enabled=False)
    vms = [stack.booted(security_groups=[stack.add_group("tcp")]) for _ in range(2)]
    for vm in vms:
        stack.until(lambda vm=vm: are_joined(vm, listener))
    old_rules, flow = [rules(stack, vm) for vm in vms], Flow(listener, vms[0])
    assert flow.open()

    with sending_frames(vms, listener) as frames:
        debian.run(step("apt install ./"))
        restart(debian, scanner.__version__)
        stack.until(lambda: check_the_host(debian) == "sound\n")

    assert flow.is_in(stack.run("conntrack", "-L")) and "no rule allows" not in log(debian)
    assert frames.keys() == {("good", True), ("spoofed", False)}, frames
    assert flow.passes() and [rules(stack, vm) for vm in vms] == old_rules
    assert all(vm.status() == "ACTIVE" and "unplugged" not in vm.news() for vm in vms)


def test_the_changelogs_step_removes_a_copy_that_would_hide_the_deb(stack, deb, tmp_path):
    version = "python3 -c 'import scanner; print(scanner.__version__)'"
    with contextlib.closing(Debian(stack, tmp_path)) as debian:
        shutil.copy(deb, debian.root / "root")
        debian.boot("--private-network")
        debian.pip_install(RELEASE_0_1_0)
        debian.run(step("apt install ./"))
        assert debian.run(version) == "0.1.0\n"

        debian.run(step("pip uninstall", "CHANGELOG.md"))
        assert debian.run(version) == f"{scanner.__version__}\n"
        assert not list(debian.root.glob("usr/local/**/*scanner*"))


def test_the_check_fails_on_a_hung_agent(stack, debian):
    debian.run(step("apt install ./"))
    debian.set(AGENT_INI, "agent", "extensions = l2_scanner")
    restart(debian, scanner.__version__)
    never_ends = debian.root / "usr/sbin/ebtables-nft-restore"
    never_ends.unlink()
    never_ends.write_text("#!/bin/sh\nexec sleep infinity\n")
    never_ends.chmod(0o755)

    vm = stack.port()
    vm.boot()
    vm.becomes("BUILD")
    assert check_for_build(debian) == f"{vm.id} BUILD\n"
    stack.until(lambda: stack.heartbeat()["scanner_stuck"])
    assert re.fullmatch(
        "not sound: the agent has been stuck for .*\nfailed\n", check_the_host(debian)
    )

"""Our transactions beside Neutron's own commands, on the real ebtables."""

import concurrent.futures
import contextlib
import logging
import re
import subprocess
import threading
from types import SimpleNamespace

import pytest
from neutron.privileged.agent.linux import utils

from scanner.neutron import ScannerManagerMixin
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.pipeline.adapters import adapter_for
from tests.helpers import until
from tests.neutron.frames import Wire, arp_request, guest
from tests.neutron.stack import KINDS

pytestmark = pytest.mark.each_release

if "linuxbridge" in KINDS:
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect
    from neutron.plugins.ml2.drivers.linuxbridge.agent import linuxbridge_neutron_agent as agent

MAC, ADDRESS = "fa:16:3e:00:00:01", "10.0.0.1"
RESTORE = "ebtables-nft-restore"


def pairs(count):
    return [
        {"ip_address": f"10.1.{n // 256}.{n % 256}", "mac_address": f"fa:16:3e:01:00:{n:02x}"}
        for n in range(count)
    ]


PORTS = [
    {},
    {"fixed_ips": [{"ip_address": "2001:db8::1"}, {"ip_address": "10.0.0.2"}]},
    {"fixed_ips": [{"ip_address": "2001:db8::1"}]},
    {"allowed_address_pairs": pairs(10)},
    {"allowed_address_pairs": [{"ip_address": "0.0.0.0/0", "mac_address": MAC}]},
    {"allowed_address_pairs": [{"ip_address": "10.2.0.0/16", "mac_address": MAC}]},
    {"port_security_enabled": False},
    {"device_owner": "network:dhcp"},
]


def port(device, **fields):
    plain = {
        "mac_address": MAC,
        "fixed_ips": [{"ip_address": ADDRESS}],
        "device_owner": "compute:x",
    }
    return {"device": device, "port_id": device, **plain, **fields}


def rules():
    text = subprocess.check_output(["ebtables-save"], text=True)
    return [line for line in text.splitlines() if not line.startswith("#")]


def ebtables(words):
    subprocess.run(["ebtables", "-t", "nat", "--concurrent", *words.split()], check=True)


class Programs:
    """Stands in for the privsep daemon, which would stay in another test's namespace."""

    def __init__(self):
        self.run = []
        self.before = lambda command, text: command

    def __call__(self, command, data, _):
        text = data and data.decode()
        self.run.append((command, text))
        done = subprocess.run(
            [*map(str, self.before(command, text))], input=text, capture_output=True, text=True
        )
        return done.stdout, done.stderr, done.returncode


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.setattr(utils, "execute_process", Programs())
    return utils.execute_process


@pytest.fixture
def stock(programs):
    return object.__new__(agent.LinuxBridgeManager)


@pytest.fixture
def ours(programs, monkeypatch):
    monkeypatch.setattr(arp_protect, "_delete_vif_mac_rules", arp_protect._delete_vif_mac_rules)
    bases = LinuxBridgeMixin, ScannerManagerMixin, agent.LinuxBridgeManager
    manager = object.__new__(type("Manager", bases, {}))
    with manager.device_scanner:
        yield manager


def set_up(manager, ports):
    """Do what the loop does with a group, and return the devices that failed."""
    if len(ports) > 1 and getattr(manager, "try_to_protect_all", lambda _: False)(ports):
        return set()
    failed = {details["device"] for details in ports}
    for details in ports:
        with contextlib.suppress(Exception):
            manager.setup_arp_spoofing_protection(details["device"], details)
            failed.remove(details["device"])
    return failed


def life(manager, kinds):
    """Yield the rules after each step. In an update, each port becomes the next kind."""
    devices = [f"tap{number}" for number in range(len(kinds))]
    for turn in range(2):
        turned = kinds[turn:] + kinds[:turn]
        assert not set_up(manager, [port(d, **kind) for d, kind in zip(devices, turned)])
        yield rules()
    manager.delete_arp_spoofing_protection(devices[:2])
    yield rules()
    manager.delete_unreferenced_arp_protection(devices[:4])
    yield rules()
    manager.delete_arp_spoofing_protection(devices)
    yield rules()


def stock_way_warnings(caplog):
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    return [text for text in warnings if "in the stock way" in text]


class TestAntiSpoofing:
    __test__ = "linuxbridge" in KINDS

    def test_the_rules_are_the_stock_ones_from_two_programs_a_step(self, stock, ours, programs):
        wanted = list(life(stock, PORTS))
        programs.run.clear()

        assert list(life(ours, PORTS)) == wanted and len(wanted[0]) > 50
        assert len(programs.run) == 1 + 2 * len(wanted)  # the first asks for the version

    def test_new_ports_get_the_stock_rules_without_a_listing(self, stock, ours, programs):
        new = [port("tap0"), port("tap1", allowed_address_pairs=pairs(2))]
        set_up(stock, new)
        wanted = rules()
        stock.delete_arp_spoofing_protection(["tap0", "tap1"])
        ours.delete_unreferenced_arp_protection([])
        programs.run.clear()

        assert ours.try_to_protect_all(new) and rules() == wanted
        assert [command[0] for command, _ in programs.run] == [RESTORE]

    @pytest.mark.parametrize("kind", [{}, {"port_security_enabled": False}])
    def test_a_port_that_only_seems_new_keeps_none_of_its_old_rules(self, stock, ours, kind):
        def rules_after_an_old_port(manager):
            set_up(stock, [port("tap1", allowed_address_pairs=pairs(2))])
            assert not set_up(manager, [port("tap0"), port("tap1", **kind)])
            found = rules()
            stock.delete_arp_spoofing_protection(["tap0", "tap1"])
            return found

        assert rules_after_an_old_port(ours) == rules_after_an_old_port(stock)

    def test_ports_that_ran_at_the_start_cost_no_failed_transaction(self, stock, ours, programs):
        running = [port("tap0"), port("tap1")]
        set_up(stock, running)
        ours.delete_unreferenced_arp_protection(["tap0", "tap1"])
        programs.run.clear()

        assert ours.try_to_protect_all(running) and len(programs.run) == 2

    def test_without_transactions_rules_that_are_right_are_not_written_again(
        self, stock, ours, programs
    ):
        same = [port(f"tap{number}", **kind) for number, kind in enumerate(PORTS[:6])]
        changed = port("tap9", allowed_address_pairs=pairs(2))
        set_up(stock, [*same, port("tap9")])
        old = ["echo", "ebtables 1.8.4 (nf_tables)"]
        programs.before = lambda command, text: old if command == ["ebtables", "-V"] else command
        programs.run.clear()

        adapter_for(SimpleNamespace(mgr=ours)).protect([*same, changed])

        assert set(re.findall(r"tap\d", str(programs.run))) == {"tap9"}
        assert "10.1.0.1" in str(rules()) and len(ours.protected) == 7

    def test_a_port_with_too_many_macs_for_one_line_gets_the_stock_rules(self, stock, ours, caplog):
        kinds = [{}, {"allowed_address_pairs": pairs(60)}]

        assert list(life(ours, kinds)) == list(life(stock, kinds))
        assert not stock_way_warnings(caplog)

    @pytest.mark.parametrize(
        "fields",
        [
            {"mac_address": f"{MAC} -j ACCEPT\n-F PREROUTING\n-A PREROUTING --among-src {MAC}"},
            {"mac_address": f"{MAC} -p ARP"},
            {"mac_address": f'"{MAC}"'},
            {"device": "tap\\"},
            {"device": 'tap"'},
            {"device": "tap#"},
        ],
    )
    def test_odd_text_never_reaches_the_restore(self, ours, programs, fields):
        def refuse_the_stock_way(command, text):  # which retries some errors for ever
            assert text or {"-L", "-V"} & set(command), "the stock way"
            return command

        ebtables("-A PREROUTING -i theirs -j ACCEPT")
        programs.before = refuse_the_stock_way
        odd = port(**{"device": "tap1", **fields})

        assert set_up(ours, [port("tap0"), odd]) == {odd["device"]}
        (text,) = (text for _, text in programs.run if text)
        assert odd["device"] not in text and "-A PREROUTING -i theirs -j ACCEPT" in rules()

    @pytest.mark.parametrize(
        "bad", [{"fixed_ips": [{"ip_address": "10.0.0.999"}]}, {"mac_address": "fa:16:3e:zz"}]
    )
    def test_a_group_that_fails_changes_nothing_and_its_good_ports_go_on(self, ours, programs, bad):
        set_up(ours, [port("tap0")])
        before = rules()
        group = [port("tap0", allowed_address_pairs=pairs(1)), port("tap1", **bad), port("tap2")]
        assert not ours.try_to_protect_all(group) and rules() == before

        programs.run.clear()
        for details in group[::2]:
            ours.setup_arp_spoofing_protection(details["device"], details)
        assert "-A neutronARP-tap0 -p ARP --arp-ip-src 10.1.0.0 -j ACCEPT" in rules()
        assert "-A PREROUTING -i tap2 -j neutronMAC-tap2" in rules() and len(programs.run) == 4

    def test_a_transaction_that_the_kernel_refuses_changes_nothing(self, ours):
        set_up(ours, [port("tap0"), port("tap1")])
        ebtables("-A OUTPUT -j neutronMAC-tap1")  # so that this chain cannot be deleted
        before = rules()
        ours.try_to_protect_all([port(f"tap{n}", port_security_enabled=False) for n in (0, 1)])

        assert rules() == before

    def test_another_programs_rules_stay_though_it_makes_them_meanwhile(self, ours):
        ebtables("-N theirs -P RETURN")
        theirs = [f"-A PREROUTING -i vnet{number} -j theirs" for number in range(60)]
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            adding = [other.submit(ebtables, rule) for rule in theirs]
            while not adding[-1].done():
                assert not set_up(ours, [port("tap0"), port("tap1")])
                ours.delete_arp_spoofing_protection(["tap0", "tap1"])

        assert [rule for rule in rules() if rule.startswith("-A")] == theirs

    def test_no_spoofed_frame_passes_and_no_good_one_is_lost_in_an_update(self, host, ours):
        host.add("br", "bridge")
        host.set("br", up=True)
        host.boot("tap0", "br")
        host.boot("tap1", "br")
        good = arp_request(MAC, ADDRESS)
        frames = good, arp_request(MAC, "10.0.0.66"), arp_request("fa:16:3e:66:66:66", ADDRESS)
        with guest(host, "tap0") as sender, guest(host, "tap1") as listener:
            wire = Wire(sender, listener)
            until(lambda: wire.passed(*frames) == list(frames))
            set_up(ours, [port("tap0")])
            updates = [[port("tap0", allowed_address_pairs=pairs(n % 3))] for n in range(20)]
            updater = threading.Thread(target=lambda: [set_up(ours, ports) for ports in updates])
            updater.start()
            seen = set()
            while updater.is_alive():
                seen.add(tuple(wire.passed(*frames)))

        assert seen == {(good,)} and "10.1.0.0" in str(rules())

    @pytest.mark.parametrize(
        ("program", "stand_in", "cause"),
        [
            (["ebtables", "-V"], ["ebtables-legacy", "-V"], "(legacy)"),
            (["ebtables", "-V"], ["echo", "ebtables 1.8.4 (nf_tables)"], "1.8.7 or newer"),
            ([RESTORE, "--noflush"], ["no-such-program"], "No such file"),
            ([RESTORE, "--noflush"], [RESTORE, "--no-such-flag"], "no-such-flag"),
        ],
    )
    def test_without_the_quick_way_the_stock_way_runs_and_the_log_says_so_once(
        self, stock, ours, programs, caplog, program, stand_in, cause
    ):
        wanted = list(life(stock, PORTS[:3]))
        programs.before = lambda command, text: stand_in if command == program else command

        assert list(life(ours, PORTS[:3])) == wanted
        (warning,) = stock_way_warnings(caplog)
        assert cause in warning

    def test_the_quick_way_is_back_as_soon_as_the_restore_works(self, ours, programs):
        programs.before = lambda command, text: ["false"] if text else command
        list(life(ours, PORTS[:3]))
        programs.before = lambda command, text: command
        programs.run.clear()
        set_up(ours, [port("tap0"), port("tap1")])

        assert [command[0] for command, _ in programs.run] == ["ebtables", RESTORE]

    def test_no_list_of_macs_follows_a_longer_one(self, ours, programs):
        set_up(ours, [port(f"tap{n}", allowed_address_pairs=pairs(n)) for n in (2, 0, 4, 1)])
        (text,) = (text for _, text in programs.run if text)

        assert [macs.count(",") for macs in re.findall(r"among-src (\S+)", text)] == [0, 1, 2, 4]

    @pytest.mark.parametrize("way", ["quick", "stock"])
    def test_an_update_works_where_neutron_deletes_a_mac_rule_as_21_0_does(
        self, stock, ours, programs, monkeypatch, way
    ):
        def delete_by_its_text(device, listing):
            for rule in (line for line in listing if f"-i {device} --among-src" in line):
                arp_protect.ebtables(["-D", f"neutronMAC-{device}", *rule.split()])

        def before(command, text):
            assert not ("-D" in command and "--among-src" in command), "it would hang"
            return ["false"] if text and way == "stock" else command

        wanted = list(life(stock, PORTS[:4]))
        monkeypatch.setattr(arp_protect, "_delete_vif_mac_rules", delete_by_its_text)
        programs.before = before

        assert list(life(ours, PORTS[:4])) == wanted

    @pytest.mark.parametrize("chain", ["neutronMAC-tap0", "neutronARP-tap0", "PREROUTING", ""])
    def test_a_flushed_chain_is_made_again_for_a_re_created_tap(self, host, ours, chain):
        host.add_tap("tap0")
        set_up(ours, [port("tap0")])
        wanted = rules()
        ebtables(f"-F {chain}")
        host.rebuild("tap0")
        set_up(ours, [port("tap0")])

        assert rules() == wanted

    @pytest.mark.parametrize(("up", "calls"), [(False, 0), (True, 1)])
    def test_a_link_is_set_only_if_that_changes_it(self, host, ours, mocker, up, calls):
        host.add_tap("tap0")
        device = mocker.patch.object(agent.ip_lib, "IPDevice")
        ours.ensure_port_admin_state("tap0", up)

        assert device.call_count == calls

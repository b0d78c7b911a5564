"""What `l2-scanner status` is told. All times are those of a fake clock."""

from unittest import mock

import pytest

from scanner.neutron.status import reads
from tests.model.server import Port
from tests.model.test_firewall import ACCEPT_ALL, chain_of
from tests.model.test_repairs import BRIDGE, VXLAN

HOST_OF_FIVE = {"web": "net1", "db": "net1", "closed": "net2", "flat": "flat", "vlan": "vlan"}
ALL = " ".join([*HOST_OF_FIVE, "dhcp"])


@pytest.fixture
def vms(cloud):
    cloud.server.set_rules("db", [(3306, "web")])
    cloud.server.add_far_port(200, "net2")
    vms = {
        name: cloud.boot(1, network, [name if name in cloud.server.rules else "closed"])[0]
        for name, network in HOST_OF_FIVE.items()
    }
    (vms["dhcp"],) = cloud.boot(1, "net2", [], owner="network:dhcp")
    cloud.run(30)
    cloud.server.calls.clear()
    return vms


def rule(*commands, program="iptables", table="filter"):
    def change(kernel, vms):
        names = {"chain": chain_of(kernel.netfilter, vms["web"]), "tap": vms["web"].device}
        kernel.netfilter.change(program, table, *(command.format(**names) for command in commands))

    return change


def lose_a_zone(kernel, vms):
    rules = kernel.netfilter.rules("iptables", ["raw"])
    (zone,) = (rule for rule in rules if f"physdev-in {vms['db'].device}" in rule)
    kernel.netfilter.change("iptables", "raw", zone.replace("-A", "-D", 1))


DAMAGE = {
    "iptables": (lambda kernel, _: kernel.netfilter.flush("iptables"), ALL),
    "lacks": (rule("-F {chain}"), "web"),
    "raw table": (lose_a_zone, "db"),
    "above Neutron's rules": (rule(f"-I FORWARD {ACCEPT_ALL}"), "web db closed flat vlan"),
    "ebtables": (rule("-F neutronMAC-{tap}", program="ebtables", table="nat"), "web"),
    "ipset": (lambda kernel, _: kernel.netfilter.flush("ipsets"), "db"),
    "bridge-nf-call-ip6tables": (
        lambda kernel, _: kernel.switches.update(ip6tables=0),
        "web db closed flat vlan",
    ),
    f"{BRIDGE} is gone": (lambda kernel, _: kernel.delete(BRIDGE), "web db"),
    f"{VXLAN} is down": (lambda kernel, _: kernel.set(VXLAN, up=False), "web db"),
    "eth1 is off its bridge": (lambda kernel, _: kernel.set("eth1", master=None), "flat"),
    "has MTU 1300": (lambda kernel, _: kernel.set("bond0.7", mtu=1300), "vlan"),
    "forwarding": (lambda kernel, _: kernel.forwarding.clear(), "closed dhcp"),
}


@pytest.mark.parametrize("is_nft", [True, False], ids=["nft", "legacy"])
@pytest.mark.parametrize("words", DAMAGE)
def test_it_names_the_affected_ports_at_once_and_none_once_they_are_mended(
    cloud, vms, words, is_nft
):
    harm, affected = DAMAGE[words]
    if not is_nft:
        cloud.kernel.netfilter.is_nft = False
        cloud.restart()
        cloud.run(30)
    cloud.set_repair(False)
    cloud.server.calls.clear()
    assert cloud.status()["why"] is None
    harm(cloud.kernel, vms)
    writes, status = cloud.kernel.netfilter.writes, cloud.status()

    assert cloud.named() == {vms[name].device for name in affected.split()}
    assert words in status["why"] and "repair is off" in status["why"]
    assert cloud.damage() == {each["subject"]: each["what"] for each in status["differences"]}
    assert not cloud.server.calls and cloud.kernel.netfilter.writes == writes

    cloud.set_repair(True)
    cloud.run(2)
    status = cloud.status()
    assert not cloud.named() and status["why"] is None
    assert any(words in repair["what"] for repair in status["last_repairs"])


@pytest.mark.parametrize("after_a_restart", [False, True])
@pytest.mark.parametrize(
    ("link", "change", "words"),
    [
        ("tap", {"master": None}, "is on no bridge; unless it was isolated on purpose, run: ip"),
        ("tap", {"master": "brqflat"}, "is on brqflat; unless that is meant, hard-reboot"),
        ("bond0", {"carrier": False}, "the uplink bond0 has no carrier"),
        ("bond0", {"up": False}, "the uplink bond0 is down"),
    ],
)
def test_what_is_the_operators_to_mend_is_in_the_heartbeat_too(
    cloud, vms, link, change, words, after_a_restart
):
    tap = vms["vlan"].device
    cloud.kernel.set(tap if link == "tap" else link, **change)
    if after_a_restart:
        cloud.restart()
    cloud.run(14)

    assert words in str(cloud.damage())
    assert cloud.named() == {tap} and words in cloud.status(tap)["ports"][0]["why"]


def test_a_host_is_not_sound_until_a_restart_is_through(cloud, vms):
    cloud.restart()
    cloud.calls.delay = lambda call: 0.5
    cloud.run(0.1)
    assert len(cloud.named()) == len(vms) and "not been through" in cloud.status()["why"]

    cloud.run(30)
    assert not cloud.named() and not cloud.status()["why"]


def test_a_port_that_waits_for_the_server_says_for_how_long(cloud, vms):
    cloud.calls.delay = lambda call: 100
    (port,) = cloud.boot()
    cloud.run(1)
    assert cloud.named() == {port.device} and cloud.status()["why"] is None

    cloud.run(19)
    cloud.server.fails["groups"] = 1  # or the port's view would learn its id
    status = cloud.status(f"{port.id}-the-rest-of-its-id")
    assert status["ports"][0]["why"].startswith("it has waited 20 s for the server")
    assert status["why"].startswith("the server has not answered for 20 s")


def test_a_parked_port_gives_its_error(cloud, vms):
    cloud.kernel.fails["plug"] = 10**6
    (port,) = cloud.boot()
    cloud.run(30)

    assert cloud.named() == {port.device}
    assert f"{port.device}: it is parked after this error: plug has" in cloud.status()["why"]


def test_what_the_cloud_has_asked_for_is_explained_and_leaves_the_host_sound(cloud, vms):
    cloud.server.update(vms["web"], is_enabled=False)
    cloud.kernel.plug(stray := Port(99, "net1", []))
    cloud.run(5)
    status = cloud.status()
    states = {row["tap"]: row["state"] for row in status["ports"] if row["why"]}

    assert states == {vms["web"].device: "disabled", stray.device: "unbound"} and not status["why"]


def test_a_heartbeat_that_revives_the_agent_wakes_it_for_a_sync(cloud, vms):
    woken = []
    cloud.loop._scanner_daemon._sleeper.wake = lambda: woken.append(cloud.loop.fullsync)
    cloud.heartbeat()
    cloud.server.report_state = lambda *_: "revived"
    cloud.heartbeat()

    assert woken == [True]


def test_a_loop_that_makes_no_pass_is_stuck(cloud, vms):
    cloud.clock.now += 40

    assert "stuck for 4" in cloud.status()["why"] and cloud.heartbeat()["scanner_stuck"]


def test_one_port_is_found_by_what_a_ticket_has_and_shows_its_path(cloud, vms):
    vm = vms["db"]
    macs = vm.mac, vm.mac.upper().replace(":", "-")
    for word in (vm.id, vm.id[:4], vm.device, vm.address, f"{vm.address}/32", *macs):
        (row,) = cloud.status(word)["ports"]
        assert (row["port_id"], row["why"], row["reported"]["status"]) == (vm.id, None, "ACTIVE")

    path = [(hop["name"], hop["mtu"], hop["master"]) for hop in row["path"]]
    assert path == [
        *[(vm.device, 1400, BRIDGE), (BRIDGE, 1400, None)],
        *[(VXLAN, 1400, BRIDGE), ("eth0", 1500, None)],
    ]
    assert "1 rules of the groups [db]" in row["filters"]
    assert vm.mac in row["anti_spoofing"] and vm.address in row["anti_spoofing"]


@pytest.mark.parametrize(("network", "link"), [("flat", "eth1"), ("vlan", "bond0")])
def test_a_mapping_may_name_an_altname(cloud, vms, network, link):
    kernel = cloud.kernel
    kernel.namespace.set(link, name="enp3s0")
    kernel.links["enp3s0"], kernel.altnames[link] = kernel.links.pop(link), "enp3s0"
    kernel.set("enp3s0")
    cloud.run(30)
    assert not cloud.status()["why"]

    kernel.set("enp3s0", carrier=False)
    assert "the uplink enp3s0 has no carrier" in cloud.status()["why"]


@pytest.mark.parametrize(("name", "kind"), [("tap0099", "tun"), ("tap00990000000", "wireguard")])
def test_no_command_is_given_for_a_link_that_only_has_a_ports_name(cloud, vms, name, kind):
    port = Port(99, "net1", [])
    port.device = name
    cloud.server.add(port)
    cloud.kernel.add(name, kind, up=True)
    cloud.run(5)

    why = cloud.status()["why"]
    assert f"{name} is on no bridge; it may be no guest's" in why and "ip link" not in why


def test_questions_take_little_of_the_loops_time_in_a_burst(cloud, vms):
    status, looks = cloud.loop._scanner_daemon._status, []

    def look():
        looks.append(cloud.clock.now)
        cloud.clock.now += 1
        yield

    status._look, status._event, cloud.calls.delay = look, mock.Mock, lambda call: 100
    cloud.boot(20)
    for _ in range(40):
        cloud.run(1)
        status.answer({"ask": "status"})

    assert len(looks) == 2


def test_reads_that_never_end_do_not_pile_up_and_take_one_of_privseps_threads(
    cloud, vms, monkeypatch
):
    threads = []
    monkeypatch.setattr(reads, "start_thread", lambda run, _: threads.append(run))
    cloud.loop._scanner_daemon._status._event = mock.Mock
    for _ in range(30):
        (row,) = cloud.status(vms["db"].id)["ports"]
    assert (
        len(threads) == 1 + 1 and row["state"] == "active" and "not asked" in row["server"]["why"]
    )

    for _ in range(30):
        cloud.run(3)
        cloud.status(vms["db"].id)
    assert len(threads) == 8 + 1


def test_many_askers_take_a_quarter_of_one_of_the_servers_workers(cloud, monkeypatch):
    monkeypatch.setattr(reads, "start_thread", lambda run, _: run())
    queue, end, done = reads.Reads(8, lambda: None, cloud.clock), cloud.clock.now + 10, []

    def read():
        done.append(cloud.clock.now)
        cloud.clock.now += 0.1

    while cloud.clock.now < end:
        for _ in range(8):
            queue.ask(read, mock.Mock())
        queue.check()
        (cloud.clock.now,) = queue.due_times()

    assert 24 <= len(done) <= 26

"""Many ports at once under our linuxbridge agent: the rules, the frames and l2population."""

import contextlib
import re
import subprocess

import pytest

from tests.neutron.damage import paused
from tests.neutron.frames import Wire, arp_request, guest
from tests.neutron.other_host import ADDRESS, OtherHost
from tests.neutron.real.conftest import OURS
from tests.neutron.stack import KINDS

pytestmark = pytest.mark.timeout(600)

MANY = [{"ip_address": f"10.8.0.{n}", "mac_address": f"fa:16:3e:08:00:0{n}"} for n in range(9)]
PAIRS = [[], MANY, [{"ip_address": "0.0.0.0/0"}], [{"ip_address": "2001:db8:1::/64"}]]


@pytest.fixture
def stack(server):
    server.start_empty("linuxbridge")
    return server


def rules():
    """Return each chain's rules. Where ports share a chain, only each port's own have an order."""
    chains = {}
    for program in ("ebtables-save", "iptables-save", "ip6tables-save"):
        for line in subprocess.check_output([program], text=True).splitlines():
            if line.startswith("*"):
                table = line
            elif line.startswith((":", "-A")):
                # Leave out counters, and the numbers that conntrack zones get as they come.
                line = re.sub(r" \[\d+:\d+]$|(?<=--zone )\d+", "", line)
                chain, taps = line.removeprefix("-A ").split()[0], re.findall(r"tap[-\w]{11}", line)
                chains.setdefault((program, table, chain, *taps[:1]), []).append(line)
    return chains


class TestBursts:
    __test__ = "linuxbridge" in KINDS

    def test_the_rules_are_the_stock_agents_through_a_ports_life(self, stack):
        network = stack.add_network(network_type="local")
        subnet = {"cidr": "2001:db8::/64", "ip_version": 6, "enable_dhcp": False}
        stack.create("subnet", network_id=network, **subnet)
        secured = {stack.port(network_id=network, allowed_address_pairs=p): p for p in PAIRS}
        unsecured = stack.port(network_id=network, port_security_enabled=False)
        vms = [*secured, unsecured, stack.port(network_id=network, device_owner="network:dhcp")]

        def rules_after(action, these):
            start = len(stack.log())
            for vm in these:
                action(vm)
            for vm in these:
                stack.until(lambda vm=vm: f"Port {vm.name} updated. Details" in stack.log()[start:])
                vm.becomes("ACTIVE")
            return rules()

        def life(extensions):
            stack.start_agent(extensions=extensions)
            yield rules_after(lambda vm: vm.boot(), vms)
            more = [{"ip_address": "10.9.9.9"}]
            yield rules_after(
                lambda vm: vm.update(allowed_address_pairs=secured[vm] + more), secured
            )
            yield rules_after(lambda vm: vm.rebuild(same_ifindex=False), vms)
            stack.host.delete_all([vm.name for vm in vms])
            stack.until(lambda: not any(vm.name in str(now) for now in [rules()] for vm in vms))
            yield rules()
            for vm, pairs in secured.items():
                vm.update(allowed_address_pairs=pairs)

        stock = list(life([]))
        assert all(text in str(stock[1]) for text in ("10.9.9.9", "2001:db8:1::/64", "10.8.0.8"))
        assert list(life(OURS)) == stock
        assert not re.search("in the stock way|epairing|look for damage", stack.log())

    @pytest.mark.newest_only
    def test_a_port_is_filtered_and_cannot_spoof_by_the_time_nova_hears(self, stack, monkeypatch):
        stack.start_agent(extensions=OURS)
        listener = stack.booted(port_security_enabled=False)
        vms, wires, seen = {vm.id: vm for vm in [stack.port() for _ in range(12)]}, {}, {}

        def passing(vm):
            spoofed = arp_request(vm.mac, "10.0.66.66"), arp_request(listener.mac, vm.address)
            frames = arp_request(vm.mac, vm.address), *spoofed
            passed = wires[vm].passed(*frames)
            return [frame in passed for frame in frames]

        def look(events):
            filters = stack.run("iptables-save")
            for vm in (vms[event["tag"]] for event in events if event["tag"] in vms):
                seen[vm] = passing(vm), f"--physdev-in {vm.name}" in filters

        monkeypatch.setattr(stack.nova, "fault", look)
        with contextlib.ExitStack() as guests:
            heard = guests.enter_context(guest(stack.host, listener.name))
            with paused(stack):
                for vm in vms.values():
                    vm.boot()
                    wires[vm] = Wire(guests.enter_context(guest(stack.host, vm.name)), heard)
                    stack.until(lambda vm=vm: all(passing(vm)))
            stack.until(lambda: len(seen) == len(vms))

        assert list(seen.values()) == [([True, False, False], True)] * len(vms)

    def test_l2population_joins_the_hosts_when_a_networks_first_ports_come_at_once(self, stack):
        stack.start_agent(extensions=OURS)
        with OtherHost(stack) as other:
            for vni in (101, 102):
                network = stack.add_network(network_type="vxlan", segmentation_id=vni)
                other.boot(network)
                vms = [stack.port(network_id=network) for _ in range(8)]
                stack.barrier()
                with paused(stack):
                    for vm in vms:
                        vm.boot()
                for vm in vms:
                    vm.becomes("ACTIVE")

                stack.until(lambda vni=vni: other.floods_to_us(vni), patience=30)
                ours = "bridge", "fdb", "show", "dev", f"vxlan-{vni}"
                stack.until(lambda ours=ours: f"00:00 dst {ADDRESS} " in stack.run(*ours))
                stack.host.delete_all([vm.name for vm in vms])
                stack.until(lambda vni=vni: not other.floods_to_us(vni), patience=60)

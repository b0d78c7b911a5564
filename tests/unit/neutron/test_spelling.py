"""Reading one rule, and one address."""

import pytest

from scanner.neutron.common.addresses import plain_mac, plain_network, with_plain_pairs
from scanner.neutron.firewall.spelling import is_same, key_of, masked, member, options, target
from tests.unit.neutron.rules import packed


@pytest.mark.parametrize(
    ("neutrons", "kernels"),
    [
        ("-j DROP", "-j DROP"),
        ("-s 10.0.0.1", "-s 10.0.0.1/32"),
        ("-d 10.0.0.9/24", "-d 10.0.0.0/24"),
        ("-s 2001:DB8:0::1", "-s 2001:db8::1/128"),
        ("--arp-ip-src 10.0.0.1/32", "--arp-ip-src 10.0.0.1"),
        ("-s 0.0.0.0/0 -d ::/0 -p all -j RETURN", "-j RETURN"),
        ("-p tcp --dport 22 -s 10.0.0.1", "-s 10.0.0.1/32 -p tcp -m tcp --dport 22"),
        ("-p 6", "-p tcp"),
        ("-p icmpv6", "-p ipv6-icmp"),
        ("-p udp -m multiport --dports 0:65535", "-p udp"),
        ("-m multiport --sports 1:9", "--sport 1:9"),
        ("--icmp-type 255", "--icmp-type any"),
        ("--icmp-type 255/3", "--icmp-type any"),
        ("-m state --state RELATED,ESTABLISHED", "-m conntrack --ctstate ESTABLISHED,RELATED"),
        ("-m mac --mac-source FA:16:3E:00:00:0A", "--mac-source fa:16:3e:00:00:0a"),
        (
            "--among-src fa:16:3e:00:00:02,fa:16:3e:00:00:01",
            "--among-src fa:16:3e:0:0:1,fa:16:3e:0:0:2,",
        ),
        ("! -i tap0", "-i ! tap0"),
        ('-m comment --comment "not \\" -j ACCEPT" -j DROP', "-j DROP"),
        ("-m comment --comment -j -j DROP", "-j DROP"),
    ],
)
def test_two_spellings_of_one_rule(neutrons, kernels):
    assert is_same(neutrons, kernels) and key_of(neutrons) == key_of(kernels)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("-i tap0", "! -i tap0"),
        ("-s 10.0.0.1", "-d 10.0.0.1"),
        ("-s 10.0.0.0/24", "-s 10.0.0.0/25"),
        ("--icmp-type 8", "--icmp-type any"),
        ("--dport 255", "--dport 2550"),
        ("-p tcp", "-p udp"),
        ("-m socket -j DROP", "-j DROP"),
        ("--match-set a src --match-set b src", "--match-set b src"),
    ],
)
def test_two_rules(one, other):
    assert not is_same(one, other) and key_of(one) != key_of(other)


@pytest.mark.parametrize(
    ("rule", "read"),
    [
        ("stray ! -i a -o b", {"! -i": "a", "-o": "b"}),
        ("-i ! a -o b", {"! -i": "a", "-o": "b"}),
        ("--match-set a src", {"--match-set": "a src"}),
        ("-p ARP -s 10.0.0.0/255.0.255.0", {"-p": "ARP", "-s": "10.0.0.0/255.0.255.0"}),
        ("-p tcp --state NEW,INVALID", {"-p": "6", "--state": "INVALID,NEW"}),
        (
            "--among-src A:0:0:0:0:2,a:0:0:0:0:1,",
            {"--among-src": "0a:00:00:00:00:01,0a:00:00:00:00:02"},
        ),
    ],
)
def test_options(rule, read):
    assert options(rule) == read


def test_a_rare_protocol_is_looked_up_on_the_host(monkeypatch):
    monkeypatch.setattr("socket.getprotobyname", {"vrrp": 112}.get)

    assert is_same("-p vrrp", "-p 112")


@pytest.mark.parametrize(("rule", "name"), [("-j DROP", "DROP"), ("-g a", "a"), ("-i tap0", "")])
def test_target(rule, name):
    assert target(rule) == name


@pytest.mark.parametrize(
    ("neutrons", "ipsets"),
    [
        ("10.0.0.1", "10.0.0.1"),
        ("10.0.0.1/32", "10.0.0.1"),
        ("10.0.0.9/24", "10.0.0.0/24"),
        ("2001:db8::1/128", "2001:db8::1"),
        ("2001:db8::/32", "2001:db8::/32"),
        ("::1.2.3.4/128", "::102:304"),
    ],
)
def test_member(neutrons, ipsets):
    assert member(neutrons) == member(ipsets) == ipsets


@pytest.mark.parametrize("address", ["10.0.0.1/32", "2001:db8::1/128"])
def test_a_single_member_is_not_parsed_as_a_group_may_have_thousands(monkeypatch, address):
    monkeypatch.delattr("ipaddress.ip_network")

    assert member(address) == address.partition("/")[0]


@pytest.mark.parametrize(
    ("addresses", "inside", "outside", "is_single"),
    [
        ("10.0.0.1", "10.0.0.1", "10.0.0.0", True),
        ("10.0.0.9/24", "10.0.0.255", "10.0.1.0", False),
        ("10.0.5.0/255.0.255.0", "10.7.5.7", "10.0.6.0", False),
        ("0.0.0.0/0", "10.0.0.1", "::1", False),
        ("2001:db8::1/128", "2001:db8::1", "2001:db8::2", True),
        ("2001:db8::/ffff:ffff::", "2001:db8:1::", "2001:db9::", False),
    ],
)
def test_masked(addresses, inside, outside, is_single):
    read = masked(addresses)

    assert read.holds(packed(inside)) and not read.holds(packed(outside))
    assert read.single == (packed(inside) if is_single else None)


@pytest.mark.parametrize("typed", ["FA:16:3E:00:00:0A", "fa-16-3e-0-0-a", "fa16.3e00.000a"])
def test_a_mac_as_a_tenant_typed_it(typed):
    assert plain_mac(typed) == "fa:16:3e:00:00:0a"


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("10.0.0.1/32", "10.0.0.1"),
        ("10.0.0.9/255.255.255.0", "10.0.0.0/24"),
        ("2001:DB8:0::1", "2001:db8::1"),
        ("2001:db8::/ffff:ffff::", "2001:db8::/32"),
    ],
)
def test_an_address_as_a_tenant_typed_it(typed, plain):
    assert plain_network(typed) == plain


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (None, []),
        (
            [{"mac_address": "FA-16-3E-00-00-0B", "ip_address": "10.0.0.1/32"}],
            [{"mac_address": "fa:16:3e:00:00:0b", "ip_address": "10.0.0.1"}],
        ),
    ],
)
def test_a_ports_pairs_get_one_spelling(typed, plain):
    port = {"device": "tap0", "mac_address": "FA:16:3E:00:00:0A", "allowed_address_pairs": typed}

    assert with_plain_pairs(port) == {
        "device": "tap0",
        "mac_address": "fa:16:3e:00:00:0a",
        "allowed_address_pairs": plain,
    }

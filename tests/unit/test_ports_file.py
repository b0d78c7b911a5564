import contextlib
import dataclasses
import errno
import json
import re

import pytest

from scanner.agent import Port, PortsFile, portsfile, portsjson
from scanner.core.errors import ConfigError
from tests.helpers import ROOT, until

ID, OTHER_ID = "3f2a9c1e-77aa-4bbb-8ccc-0123456789ab", "4f2a9c1e-77aa-4bbb-8ccc-0123456789ab"
ENTRIES = [
    {
        "id": ID,
        "network_id": "net",
        "name": "a // b # c /* d, ] True",
        "fixed_ips": [{"id": 5}, {"id": 6}],
        "device_id": "vm",
        "device_owner": "compute:nova",
        "admin_state_up": False,
        "mtu": 1450,
        "binding:host_id": "cmp1",
    },
    {"id": OTHER_ID, "network_id": "net", "device_id": None, "binding:host_id": "cmp2"},
]
CLEAN = json.dumps({"ports": ENTRIES}, indent=1)
PORTS = [Port(ID, "net", "vm", "compute:nova", False, 1450), Port(OTHER_ID, "net")]
SECOND = CLEAN[: CLEAN.index(OTHER_ID)].count("\n")  # the line of its opening brace


@pytest.fixture
def read(tmp_path):
    def read(content, host=None):
        path = tmp_path / "ports.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return PortsFile(path, host).read()

    return read


FORMS = {
    "clean": CLEAN,
    "bare list": json.dumps(ENTRIES),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Latin-1 in another field": CLEAN.replace("a //", "é //").encode("latin-1"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace("\n ", "\n\xa0"),
    "key case": CLEAN.replace('"id"', '"ID"').replace('"ports"', '"Ports"'),
    "key spelling": CLEAN.replace("network_id", "Network ID").replace("binding:", "binding_"),
    "UUID case": CLEAN.replace(ID, ID.upper()),
    "stray spaces": CLEAN.replace(ID, f" {ID} ").replace('"mtu"', '" mtu "'),
    "comments": "# top\n" + CLEAN.replace("1450,", '1450, // "x\n /* a\nb */'),
    "last commas": CLEAN.replace('"cmp2"', '"cmp2",').replace("}\n ]", "},\n ]"),
    "quoted values": CLEAN.replace("false", '"False"').replace("1450", '"1450"'),
    "Python's literals": CLEAN.replace("false", "False").replace("null", "None"),
    "the only page": json.dumps({"ports": ENTRIES, "ports_links": [{"rel": "previous"}]}),
    "a port listed twice": json.dumps(ENTRIES * 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(read, form):
    assert read(FORMS[form]) == PORTS


def test_host_chooses_the_ports(read):
    assert read(CLEAN, host="CMP2") == PORTS[1:]
    assert read(CLEAN.replace(OTHER_ID, ID[:-1] + "c"), host="cmp1") == PORTS[:1]


def second(**fields):
    return json.dumps({"ports": [ENTRIES[0], {**ENTRIES[1], **fields}]}, indent=1)


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("", "1: empty"),
        (CLEAN[:-2], "half written"),
        (CLEAN + CLEAN, "not JSON: Extra data"),
        (CLEAN.encode("utf-16")[:-1], "is cut or mixed"),
        ("\0" * 100, "1: not text"),
        ("{}", '1: expected one {"ports"'),
        (json.dumps({"ports": ENTRIES, "ports_links": [{"rel": "next"}]}), "one page of several"),
        ("[\n\n7]", "3: port 1 is not a JSON object"),
        ("[" * 100_000, "nested too deeply|half written"),
        (second(network_id=None), f'{SECOND}: port 2 has no "network_id"'),
        (second(id="a/b\x1b"), f'{SECOND}: port 2: "id" must be letters'),
        (second(admin_state_up="maybe"), '"admin_state_up" must be true or false'),
        (second(admin_state_up=None), '"admin_state_up" must be true or false'),
        (second(admin_stat_up=False), 'did you mean "admin_state_up"'),
        (second(mtu="1,450"), '"mtu" must be a whole number'),
        (second(mtu=True), '"mtu" must be a whole number'),
        (second(ID="other"), 'port 2 gives "id" twice'),
        (second(id=ID), "port 2 repeats the id"),
        (second(id=ID[:-1] + "c"), f"{ID} and {ID[:-1]}c both map to the device tap3f2a9c1e-77"),
    ],
    ids=lambda value: str(value)[-30:].encode("unicode_escape").decode(),
)
def test_a_bad_file_is_refused_with_line_and_cause(read, content, error):
    with pytest.raises(ConfigError, match=f"ports.json:.*(?:{error})"):
        read(content)


def test_with_a_host_a_file_without_bindings_is_not_taken_to_unbind_all(read):
    with pytest.raises(ConfigError, match="no port has"):
        read('[{"id": "a", "network_id": "n"}]', host="cmp1")


@pytest.mark.parametrize(("host", "listed"), [("cmp1", "cmp1.example"), ("cmp1.example", "cmp1")])
def test_a_short_host_name_against_a_long_one_is_not_taken_to_unbind_all(read, host, listed):
    with pytest.raises(ConfigError, match=f'should that be "{listed}"'):
        read(json.dumps([{**ENTRIES[0], "binding:host_id": listed}]), host=host)


def test_the_last_port_may_leave_for_another_host(read):
    assert read(CLEAN, host="cmp") == []


def test_limits(read, tmp_path, monkeypatch):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(portsfile.MAX_BYTES + 1)
    with pytest.raises(ConfigError, match="limit of 256 MiB"):
        PortsFile(tmp_path / "large").read()
    with pytest.raises(ConfigError, match="not a regular file"):
        PortsFile("/dev/zero").read()
    monkeypatch.setattr(portsjson, "MAX_PORTS", 1)
    with pytest.raises(ConfigError, match="limit of 1 ports"):
        read(CLEAN)


BOUND = {
    **ENTRIES[0],
    "binding:vif_type": "bridge",
    "binding:vnic_type": "normal",
    "binding:vif_details": {"bridge_name": "br0", "bound_drivers": {"0": "linuxbridge"}},
    "binding:profile": {"migrating_to": "cmp2"},
}
RENAMED = {key.replace(":", "_"): value for key, value in BOUND.items()}
SDK = {key.replace("admin_", "is_admin_"): value for key, value in RENAMED.items()}
TOOLS = {
    "the API's list": {"ports": [BOUND]},
    "the API's show": {"port": BOUND},
    "openstack port show": RENAMED,
    "an older openstack port show": {
        **RENAMED,
        "admin_state_up": "DOWN",
        "binding_vif_details": "bound_drivers.0='linuxbridge', bridge_name='br0'",
        "binding_profile": "migrating_to='cmp2'",
    },
    "neutron port-show": {k: json.dumps(v) if isinstance(v, dict) else v for k, v in BOUND.items()},
    "openstacksdk": [SDK],
    "Ansible": {"changed": False, "ports": [SDK]},
    "an older Ansible": {"openstack_ports": [SDK]},
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("host", ["cmp1", "cmp2"], ids=["source", "target"])
def test_a_migrating_port_reads_the_same_from_each_tool_on_both_hosts(read, tool, host):
    binding = {"vif_type": "bridge", "bridge_name": "br0", "driver": "linuxbridge"}

    assert read(json.dumps(TOOLS[tool]), host) == [dataclasses.replace(PORTS[0], **binding)]
    assert read(json.dumps(TOOLS[tool]), "cmp3") == []


def test_the_output_of_port_list_is_refused_with_a_command_that_works(read):
    listed = [{"ID": ID, "Name": "", "MAC Address": "fa:16:3e:00:00:01", "Status": "ACTIVE"}]
    with pytest.raises(ConfigError, match='no "network_id"; .*openstack port show') as caught:
        read(json.dumps(listed))

    command = str(caught.value).partition("so use: ")[2]
    assert command in re.sub(r"\s+", " ", (ROOT / "docs/agent.md").read_text().replace("\\", ""))


@pytest.mark.parametrize(
    ("vif_type", "details", "other"),
    [
        (None, None, None),
        ("unbound", {}, None),
        ("binding_failed", {}, None),
        ("tap", {"connectivity": "l2"}, None),
        ("bridge", {"bound_drivers": {"0": "arista", "1": "linuxbridge"}}, None),
        ("ovs", {"bridge_name": "br int"}, 'vif_type "ovs"'),
        ("hw_veb", {}, 'vif_type "hw_veb"'),
        ("tap", {"bound_drivers": {"0": "calico"}}, 'driver "calico"'),
        ("tap", {"connectivity": "l3"}, 'driver "a routing one"'),
    ],
)
def test_who_has_bound_a_port(read, vif_type, details, other):
    entry = {**ENTRIES[1], "binding:vnic_type": "normal", "binding:vif_details": details}
    (port,) = read(json.dumps({**entry, **({"binding:vif_type": vif_type} if vif_type else {})}))

    assert port.other_back_end == other


@pytest.mark.parametrize(
    "binding", [{"vif_type": "ovs"}, {"bridge_name": "br0"}, {"driver": "calico"}]
)
def test_a_file_made_from_a_ports_own_fields_gives_that_port(read, binding):
    port = dataclasses.replace(PORTS[0], **binding)

    assert read(json.dumps(dataclasses.asdict(port))) == [port]


@pytest.mark.parametrize("field", ["vif_type", "bridge_name", "driver"])
def test_a_ports_own_field_must_agree_with_its_binding(read, field):
    (port,) = read(json.dumps(BOUND))
    assert read(json.dumps({**BOUND, field: getattr(port, field)})) == [port]

    with pytest.raises(ConfigError, match=f'port 1 has "{field}" .other., but its binding says'):
        read(json.dumps({**BOUND, field: "other"}))


@pytest.mark.parametrize(
    ("key", "fields"),
    [
        ("migrating_to", '"binding:profile": {"migrating_to": "cmp1", "migrating_to": "b"}'),
        ("migrating_to", """"binding_profile": "migrating_to='cmp1', migrating_to='b'" """),
        ("bridge_name", '"binding:vif_details": {"bridge_name": "a", "bridge_name": "b"}'),
        ("connectivity", '"binding:vif_details": {"connectivity": "l3", "connectivity": "l2"}'),
        ("bound_drivers", '"binding:vif_details": {"bound_drivers": {}, "bound_drivers": 1}'),
        ("0", '"binding:vif_details": {"bound_drivers": {"0": "a", "0": "b"}}'),
        ("vif_type", '"vif_type": "ovs", "vif_type": "tap"'),
    ],
)
def test_a_key_that_is_given_twice_is_refused_at_any_depth(read, key, fields):
    with pytest.raises(ConfigError, match=f'ports.json:1: port 1 gives "{key}" twice$'):
        read(f'[{{"id": "a", "network_id": "n", "binding:host_id": "cmp2", {fields}}}]', "cmp1")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ('{"ports": [], "ports": [{}]}', 'the file gives "ports" twice'),
        ('{"ports": [], "ports_links": [{"rel": "next"}], "ports_links": []}', '"ports_links" tw'),
        ('{"ports": [], "ports_links": [{"rel": "next", "rel": "previous"}]}', '"rel" twice'),
        ('{"id": "a", "network_id": {"id": 1, "id": 2}}', '"network_id" must be text'),
    ],
)
def test_a_key_that_is_given_twice_elsewhere_gets_a_plain_message(read, content, error):
    with pytest.raises(ConfigError, match=error) as caught:
        read(content)

    assert "Twice" not in str(caught.value)


@pytest.mark.parametrize(
    "named", [{"binding:host_id": "cmp3.lan"}, {"binding:profile": {"migrating_to": "cmp3.lan"}}]
)
def test_a_port_that_names_this_host_with_its_domain_is_never_unbound_in_silence(
    read, caplog, named
):
    near = {**ENTRIES[0], **named}
    with pytest.raises(ConfigError, match=r'should that be "cmp3\.lan"'):
        read(json.dumps([near]), "cmp3")

    assert read(json.dumps([near, {**ENTRIES[1], "binding:host_id": "cmp3"}]), "cmp3") == PORTS[1:]
    assert 'a port names "cmp3.lan", and is not bound' in caplog.text


@pytest.mark.parametrize("ports", [1, 300])
def test_300_000_different_keys_are_refused(read, ports):
    keys = range(300_000 // ports)
    entries = [{**ENTRIES[1], **{f"key_{p}_{k}": 0 for k in keys}} for p in range(ports)]

    with pytest.raises(ConfigError, match=r"ports\.json: more than the limit of 1,000 different"):
        read(json.dumps(entries))


def test_keys_inside_a_field_that_is_ignored_have_no_limit(read):
    profile = {"allocation": {f"group_{number}": "provider" for number in range(300_000)}}

    assert read(json.dumps({**ENTRIES[1], "binding:profile": profile})) == PORTS[1:]


def test_a_bridge_name_is_cut_as_nova_cuts_it_and_must_be_a_links():
    for name in ("br-provider-ne", "br-provider-net", "br-provider-net-1"):
        assert Port(ID, "net", bridge_name=name).bridge == "br-provider-ne"
    with pytest.raises(ConfigError, match='"bridge_name" must be a link'):
        Port(ID, "net", bridge_name="../all")


@pytest.mark.parametrize("fault", [MemoryError, OSError(errno.EMFILE, "Too many open files")])
def test_a_file_that_could_not_be_read_is_tried_again_unchanged(tmp_path, mocker, fault):
    (tmp_path / "ports.json").write_text(CLEAN)
    mocker.patch.object(portsfile, "_CLOCK_GRAIN", 0)
    read, failing = [], mocker.patch("os.fstat", side_effect=fault)
    with contextlib.closing(portsfile.PortsFileWatcher(read.append, lambda: 0)) as watcher:
        watcher.follow(PortsFile(tmp_path / "ports.json"))
        assert re.search("not enough memory|Too many open files", watcher.error)
        mocker.stop(failing)

        until(lambda: read == [PORTS] and watcher.error is None)

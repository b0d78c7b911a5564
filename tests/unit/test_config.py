import re

import pytest

from scanner.config import inifile, loading, novaconfig
from scanner.config.sample import sample as sample_text
from scanner.core.errors import ConfigError
from tests.helpers import ROOT

CLEAN = """\
[DEFAULT]
debug = true
[scanner]
prefixes = tap,veth
ports_file = /srv/ports.json
max_attempts = 3
retry_delay = 2
"""
NOVA = "[nova]\nauth_type = password\nauth_url = http://127.0.0.1:1/v3\nusername = u\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "agent.conf"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return loading.load([("file", str(path))])

    return load


FORMS = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Latin-1 comment": f"# café\n{CLEAN}".encode("latin-1"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "indented": "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    "one indented key": CLEAN.replace("max_", "\tmax_"),
    "comments": CLEAN.replace("\n", "  # note\n").replace("= 3  #", "= 3 ;"),
    "case": CLEAN.replace("DEFAULT", "default").replace("scanner", "Scanner").replace("max", "MAX"),
    "spaces": CLEAN.replace("[scanner]", "[ scanner ] ").replace(" = ", "\xa0=  "),
    "dashes and colons": CLEAN.replace("_", "-").replace(" = ", ": "),
    "quotes": re.sub("= (.*)", r'= "\1" # note', CLEAN.replace("true", "True")),
    "units": CLEAN.replace("= 2", "= 2000 ms"),
    "a list on two lines": CLEAN.replace("tap,veth", "tap*,\n   veth"),
    "a list in brackets": CLEAN.replace("tap,veth", '["tap", "veth"]'),
    "inside neutron.conf": "[DEFAULT]\nhost = x\ntransport_url = rabbit://u:$p #@h\n"
    "default_log_levels = a=WARN,\n  b=INFO\n[svc]\nprovider = a\nprovider = b\n" + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(load, form):
    loaded = load(FORMS[form])

    assert loaded.conf.debug is True and loaded.scope["prefixes"] == ("tap", "veth")
    assert (loaded.scanner.ports_file, loaded.scanner.host) == ("/srv/ports.json", None)
    assert loaded.tuning == {"attach_grace": 5, "max_attempts": 3, "retry_delay": 2, "cooldown": 60}


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (CLEAN + "cooldwon = 1", '8: unknown key "cooldwon" in .scanner.; did you mean "cooldown"'),
        (CLEAN.replace("scanner", "scaner"), r"4: this is under \[scaner\]; did you mean"),
        (CLEAN.replace("[scanner]\n", ""), r"3: prefixes belongs in \[scanner\]"),
        (CLEAN + "debug = true", r"8: debug belongs in \[DEFAULT\]"),
        ("cooldown = 1", "1: a key before any section"),
        ('[{"id": "a", "network_id": "n"}]', "1: this is JSON"),
        ("[scanner", "1: a section header"),
        (CLEAN + "cooldown 1", '8: expected "key = value"'),
        (CLEAN + "  cooldown 1", "7: retry_delay goes on in an indented line"),
        (CLEAN + "max_attempts = 4", "8: max_attempts is set differently on line 6"),
        (CLEAN + "cooldown = nan", "8: cooldown = nan: expected seconds"),
        (CLEAN + "cooldown = 0", "8: cooldown = 0: expected seconds"),
        (CLEAN + "cooldown = 1,5", "8: cooldown = 1,5: expected seconds"),
        (CLEAN.replace("= 3", "= 2.5"), "6: max_attempts = 2.5: expected a whole number"),
        (CLEAN.replace("true", "maybe"), "2: debug = maybe: expected true or false"),
        (CLEAN.replace("tap,veth", ""), "4: prefixes = : no prefix"),
        (CLEAN.replace("tap,", ""), '4: prefixes must take "tap"'),
        (CLEAN + "state_file = $state_path/db", r'8: .*write "\$\$"'),
        (CLEAN + "events_file = /srv/ports.json", "8: events_file and ports_file are the same"),
        ((CLEAN + "host = é").encode("latin-1"), "8: the value of host is not UTF-8"),
        ("#" * (inifile.MAX_BYTES + 1), " larger than the limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[-30:].encode("unicode_escape").decode(),
)
def test_a_bad_file_is_refused_with_line_and_cause(load, content, error):
    with pytest.raises(ConfigError, match=f"agent.conf:{error}"):
        load(content)


def test_later_files_win_and_paths_start_at_the_file_that_names_them(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "main.conf").write_text(CLEAN)
    (tmp_path / "conf.d/1.conf").write_text("[scanner]\nports_file =\nstate_file = s.db\n")
    sources = [("file", str(tmp_path / "main.conf")), ("dir", str(tmp_path / "conf.d"))]
    loaded = loading.load(sources, ["--nodebug"])

    assert loaded.scanner.state_file == str(tmp_path / "conf.d/s.db")
    assert (loaded.scanner.ports_file, loaded.scanner.max_attempts) == (None, 3)
    assert loaded.conf.debug is False


@pytest.mark.parametrize("name", ["$state_path", "${state_path}", "${DEFAULT.state_path}"])
def test_a_value_may_use_any_key_of_the_default_section(load, name):
    defaults = "[DEFAULT]\nbase = /srv # note\nstate_path = $base/n\nlog_dir = $state_path/log\n"
    loaded = load(f"{defaults}[scanner]\nstate_file = {name}/state.db\nevents_file = /$$base\n")

    assert (loaded.scanner.state_file, loaded.conf.log_dir) == ("/srv/n/state.db", "/srv/n/log")
    assert loaded.scanner.events_file == "/$base"
    assert load("[DEFAULT]\nhost = cmp1\n[scanner]\nhost = $host\n").scanner.host == "cmp1"


@pytest.mark.parametrize("first", ["x", ""])
@pytest.mark.parametrize("form", ["$k{0}$k{0}", "${{k{0}}}${{k{0}}}"])
@pytest.mark.parametrize(
    "user",
    ["log_dir = $k40", "[scanner]\nhost = $k40", "[nova]\nk40 = 1\nusername = ${DEFAULT.k40}"],
)
def test_references_that_each_double_the_last_are_refused(load, first, form, user):
    chain = "".join(f"k{number + 1} = {form.format(number)}\n" for number in range(40))

    with pytest.raises(ConfigError, match=r"agent.conf:4\d: .*past the limit of 65,536 characters"):
        load(f"[DEFAULT]\nk0 = {first}\n{chain}{user}\n")


@pytest.mark.parametrize("name", ["$host", "${scanner.host}", "$scanner.host"])
def test_references_in_a_circle_are_refused(load, name):
    with pytest.raises(ConfigError, match=r"agent.conf:2: host: .* go round in a circle"):
        load(f"[scanner]\nhost = $netns\nnetns = {name}\n")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$host.example.com", "cmp1.example.com"),
        ("${host}.example.com", "cmp1.example.com"),
        ("$DEFAULT.host", "cmp1"),
        ("$$host", "$host"),
        ("$$$host", "$cmp1"),
        (r"\$host", "$host"),
        (r"\${DEFAULT.host}", "${DEFAULT.host}"),
    ],
)
def test_an_option_may_name_its_namesake_in_the_default_section(load, written, meant):
    assert load(f"[DEFAULT]\nhost = cmp1\n[scanner]\nhost = {written}\n").scanner.host == meant


def test_a_value_of_endless_lines_is_refused(load):
    with pytest.raises(ConfigError, match=r"agent.conf:2: .*longer than the limit of 65,536"):
        load("[scanner]\nprefixes = tap\n" + " a\n" * 300_000)


def test_the_sample_is_current_and_shows_the_defaults(load):
    sample = (ROOT / "etc/l2-scanner.conf.sample").read_text()
    assert sample == sample_text()

    spelled_out = re.sub(r"^#(\w+ =)", r"\1", sample.partition("[nova]")[0], flags=re.MULTILINE)
    assert dict(load(spelled_out).scanner) == dict(load("").scanner)


class TestNova:
    def test_it_is_off_without_auth_type(self, load):
        assert novaconfig.make_sink(load("[nova]\nregion_name = one")) is None

    @pytest.mark.parametrize(
        ("written", "meant"), [('"a #b"', "a #b"), ("a#b;", "a#b;"), ("a$$b", "a$b"), ("#a", "#a")]
    )
    def test_a_password_arrives_as_it_is_meant(self, load, written, meant):
        sink = novaconfig.make_sink(load(f"{NOVA}password = {written}\nendpoint_type = admin"))

        assert sink._adapter.session.auth._password == meant
        assert sink._adapter.interface == ["admin"]

    def test_auth_section_is_followed(self, load):
        text = "[nova]\nauth_section = keys\n" + NOVA.replace("[nova]", "[keys]") + "password = p"

        assert novaconfig.make_sink(load(text))._adapter.session.auth._password == "p"

    @pytest.mark.parametrize(
        ("content", "error"),
        [
            (NOVA + "password = hunter2 # note", "5: .*quote the value"),
            (NOVA + "password = x$hunter2", '5: password: "."'),
            (NOVA + "timeout = soon", "5: timeout = soon"),
            (NOVA.replace("= password", "= pasword"), "2: .*pasword could not be found"),
            (NOVA.replace("auth_url", "#"), "2: .*auth_url"),
            (NOVA.replace("auth_type", "auth_typ"), '2: .*did you mean "auth_type"'),
        ],
    )
    def test_errors_name_the_line_and_no_secret(self, load, content, error):
        with pytest.raises(ConfigError, match=f"agent.conf:{error}") as caught:
            novaconfig.make_sink(load(content))

        assert "hunter2" not in str(caught.value)

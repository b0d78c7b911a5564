"""Needs git and a package index. It installs what is committed."""

import os
import re
import subprocess
import sys

import pytest

import scanner
from tests.helpers import ROOT
from tests.packaging.steps import RELEASE_0_1_0, step

pytestmark = pytest.mark.timeout(600)

# Prints the version of each copy that offers Neutron our extension, and of the one it would import.
FIND_THE_EXTENSION = """
from importlib.metadata import distributions
for found in distributions():
    if any(entry.name == "l2_scanner" for entry in found.entry_points):
        import scanner
        print(found.version, scanner.__version__)
"""
THIS_VERSION_ALONE = f"{scanner.__version__} {scanner.__version__}\n"


def call(*command, cwd="/"):
    environment = ["env", "-u", "PYTHONPATH"]
    return subprocess.check_output([*environment, *map(str, command)], cwd=cwd, text=True)


def shell(script, cwd, **variables):
    settings = (f"{name}={value}" for name, value in variables.items())
    call("env", *settings, "sh", "-ec", script, cwd=cwd)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    call("git", "clone", "--quiet", ROOT, clone)
    shell(step("pip wheel"), clone)
    call(sys.executable, "-m", "build", "--sdist", cwd=clone)
    return clone / "dist"


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz", None], ids=["wheel", "sdist", "git"])
def test_an_install_gives_a_working_command(tmp_path, built, pattern):
    call(sys.executable, "-m", "venv", tmp_path)
    source = next(built.glob(pattern)) if pattern else f"git+{ROOT.as_uri()}"
    call(tmp_path / "bin/pip", "install", "--quiet", source)

    assert call(tmp_path / "bin/l2-scanner", "list").startswith("DEVICE")
    assert list(tmp_path.glob("lib/*/site-packages/scanner/py.typed"))
    assert not list(tmp_path.glob("lib/*/site-packages/tests"))
    launcher = subprocess.run([tmp_path / "bin/l2-scanner-macvtap-agent"], capture_output=True)
    assert launcher.returncode == 1 and launcher.stderr.count(b"\n") == 1
    assert b"Neutron is not installed" in launcher.stderr


def test_the_changelog_starts_with_this_version():
    releases = re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)

    assert releases[0] == scanner.__version__


@pytest.fixture
def usr(tmp_path):
    """A virtual environment that has the libraries which Neutron would have brought."""
    usr = tmp_path / "usr"
    call(sys.executable, "-m", "venv", usr)
    call(usr / "bin/pip", "install", "--quiet", "oslo.config", "oslo.log", "pyroute2")
    return usr


def test_the_step_for_a_virtual_environment(usr, built):
    shell(step("$venv"), built, venv=usr)

    assert call(usr / "bin/python3", "-c", FIND_THE_EXTENSION) == THIS_VERSION_ALONE


def test_the_steps_for_rdo_work_under_python_s(usr, built):
    # As on RDO, pip installs under /usr/local unless told otherwise, and -s hides that folder.
    # Here it is the user's site, which a virtual environment reads only with the system's.
    settings = usr / "pyvenv.cfg"
    settings.write_text(settings.read_text().replace("packages = false", "packages = true"))
    local, path = usr / "local", f"{usr}/bin:{os.environ['PATH']}"

    def on_rdo(script):
        script = script.replace("dnf install python3-pip\n", "").replace(" /usr ", f" {usr} ")
        shell(script, built, PATH=path, PYTHONUSERBASE=local, PIP_PREFIX=local)

    def found(*flags):
        python = "env", f"PYTHONUSERBASE={local}", usr / "bin/python3"
        return call(*python, *flags, "-c", FIND_THE_EXTENSION)

    on_rdo(f"python3 -m pip install --quiet git+{ROOT.as_uri()}@{RELEASE_0_1_0}")
    assert found() == "0.1.0 0.1.0\n" and found("-s") == ""

    on_rdo(step("pip uninstall", "CHANGELOG.md") + step("dnf install"))
    assert found() == found("-s") == THIS_VERSION_ALONE

    on_rdo(step("pip uninstall"))
    assert found() == ""

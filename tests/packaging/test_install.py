"""Needs git and a package index. It installs what is committed."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.timeout(600)


def call(*command, cwd="/"):
    environment = ["env", "-u", "PYTHONPATH"]
    return subprocess.check_output([*environment, *map(str, command)], cwd=cwd, text=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    call("git", "clone", "--quiet", ROOT, clone)
    call(sys.executable, "-m", "build", cwd=clone)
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

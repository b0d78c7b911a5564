"""The metrics, the alerts and the timer in etc/, and the page that lists them."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from scanner.cli import textfile
from scanner.neutron.status.checks.table import CHECKS
from tests.helpers import ROOT, cannot_run

PAGE = (ROOT / "docs/troubleshooting.md").read_text()


@pytest.fixture
def promtool():
    if not shutil.which("promtool"):
        cannot_run("It needs promtool.")

    def run(*words, text=None):
        result = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def rows(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `([\w-]+)` \| (.*?) \|", section, re.MULTILINE)


def test_the_page_follows_the_table_of_checks():
    assert rows("The checks") == [(check.name, check.fails.value) for check in CHECKS]


def test_the_page_lists_the_metrics():
    assert {name for name, _ in rows("Metrics and alerts")} == textfile.FAMILIES.keys()


def test_promtool_takes_the_metrics_and_the_alerts_use_no_others(cloud, ports, promtool):
    metrics = textfile.render([cloud.status()], stopped=0)
    used = re.findall(r"l2_scanner_\w+", (ROOT / "etc/l2-scanner.rules.yml").read_text())

    promtool("check", "metrics", text=metrics)
    assert used and set(used) <= set(re.findall(r"^\w+", metrics, re.MULTILINE))


def test_each_alert_fires_for_its_cause_alone(promtool):
    promtool("check", "rules", ROOT / "etc/l2-scanner.rules.yml")
    promtool("test", "rules", ROOT / "tests/model/alerts.yml")


def test_the_timers_commands_write_the_file_even_with_no_agent(tmp_path):
    (tmp_path / "neutron.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    (tmp_path / "l2-scanner").write_text(f'#!/bin/sh\nexec {sys.executable} -m scanner "$@"\n')
    (tmp_path / "l2-scanner").chmod(0o755)
    variables = {"FOLDER": str(tmp_path), "CONFIG": str(tmp_path / "neutron.conf")}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    unit = (ROOT / "etc/l2-scanner-textfile.service").read_text()
    for command in re.findall("^ExecStart=(.*)", unit, re.MULTILINE):
        script = command.replace("$$", "$")
        subprocess.run(script, shell=True, check=True, cwd=ROOT, env={**os.environ, **variables})

    assert (tmp_path / "l2_scanner.prom").read_text().endswith("l2_scanner_up 0\n")

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import Clock

QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=200, **QUIET)
settings.register_profile("long", max_examples=20_000, **QUIET)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def clock():
    return Clock()


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    for reason in sorted({report.longrepr[2] for report in skipped}):
        count = sum(report.longrepr[2] == reason for report in skipped)
        terminalreporter.write_line(f"LEFT OUT: {count} tests. {reason}", yellow=True, bold=True)

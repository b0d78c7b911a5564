import re
import subprocess

import pytest

from tests.functional.conftest import NO_NAMESPACES
from tests.helpers import cannot_run
from tests.neutron.stack import KINDS, NEEDS_LAUNCHER, running

OURS = ["l2_scanner"]
linuxbridge_only = "linuxbridge" in KINDS  # for a module's `__test__`


@pytest.fixture(scope="package")
def host():
    """Overrides the namespace for each test: the stack has one for all."""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The stack, with whatever agent the last test left."""
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    with running(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="module", params=KINDS)
def stack(request, server):
    """The stack with our agent of each kind, started in the documented way."""
    server.start_empty(request.param)
    if NEEDS_LAUNCHER:
        server.start_agent(launcher=True)
    else:
        others = ["qos"] if request.param == "linuxbridge" else []
        server.start_agent(extensions=[*others, "l2_scanner"])
    return server


def only(kind):
    """Mark a test as one for that kind of agent, on the releases that have it."""
    if kind not in KINDS:
        return lambda test: None
    return pytest.mark.parametrize("stack", [kind], indirect=True, scope="module")


def rules():
    return subprocess.check_output(["iptables-save"], text=True)


def limit(vm):
    """Return its tap's bandwidth limit, or "". A qdisc that is made again has a new number."""
    shown = subprocess.check_output(["tc", "qdisc", "show", "dev", vm.name], text=True)
    return "".join(re.findall(r"tbf \w+:.* rate \w+", shown))


def slow_policy(stack, kbps=1000):
    policy = stack.create("policy", "qos/policies", name="slow")["id"]
    rule = {"bandwidth_limit_rule": {"max_kbps": kbps, "direction": "ingress"}}
    stack.api("POST", f"qos/policies/{policy}/bandwidth_limit_rules", rule)
    return policy

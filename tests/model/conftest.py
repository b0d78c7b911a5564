import random

import pytest
from neutron.common import config
from neutron.conf import service
from neutron.plugins.ml2.drivers.linuxbridge.agent.common import config as _  # noqa: F401
from oslo_config import cfg

pytest.register_assert_rewrite("tests.model.cloud")

from tests.model.calls import Calls  # noqa: E402
from tests.model.cloud import Cloud  # noqa: E402

config.register_common_config_options()
service.register_service_opts(service.RPC_EXTRA_OPTS, cfg.CONF)


@pytest.fixture
def calls(clock, monkeypatch):
    random.seed(0)  # the agent spreads its calls at random
    return Calls(clock, monkeypatch)


@pytest.fixture
def cloud(calls, monkeypatch):
    cloud = Cloud(calls, monkeypatch)
    yield cloud
    cloud.close(cloud.loop)
    assert not cloud.kernel.unfiltered


@pytest.fixture
def ports(cloud):
    """Twelve ACTIVE ports that allow SSH from each other, and a far one."""
    cloud.server.set_rules("web", [(22, "web")])
    cloud.server.add_far_port(200)
    ports = cloud.boot(12)
    cloud.run(30)
    cloud.server.calls.clear()
    cloud.kernel.checked_flows.clear()
    yield ports
    assert "unplugged" not in str(cloud.server.events[ports[-1].device])


@pytest.fixture
def option():
    """Sets one of Neutron's options, until the test ends."""
    changed = []

    def change(name, value, group="SECURITYGROUP"):
        changed.append((name, group))
        cfg.CONF.set_override(name, value, group)

    yield change
    for name, group in changed:
        cfg.CONF.clear_override(name, group)

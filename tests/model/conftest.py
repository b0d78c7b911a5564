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
    return Calls(clock, monkeypatch)


@pytest.fixture
def cloud(calls, monkeypatch):
    cloud = Cloud(calls, monkeypatch)
    yield cloud
    cloud.close(cloud.loop)

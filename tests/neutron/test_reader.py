"""The catch-up's reading of Neutron's own objects."""

import uuid
from unittest import mock

import pytest
from neutron.api.rpc.handlers import resources_rpc
from neutron.objects import ports
from neutron.objects.port.extensions.extra_dhcp_opt import ExtraDhcpOpt

from scanner.neutron.catchup.reader import Reader


@pytest.mark.each_release
def test_a_port_is_read_though_a_newer_server_has_sent_its_dhcp_option(monkeypatch):
    port = ports.Port(id=str(uuid.uuid4()), dhcp_options=[ExtraDhcpOpt(opt_name="mtu")])
    primitive = port.obj_to_primitive()
    primitive["versioned_object.data"]["dhcp_options"][0]["versioned_object.version"] = "1.99"
    api = mock.Mock()
    api.client.prepare().call.return_value = [primitive]
    monkeypatch.setattr(resources_rpc, "ResourcesPullRpcApi", lambda: api)

    call = next(Reader(mock.Mock()).pull("Port", "id", [port.id]))

    assert [each.id for each in call.function()] == [port.id]

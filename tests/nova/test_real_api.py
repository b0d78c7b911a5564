"""Nova's own API, with its policy and database, served on loopback. Run by testtools."""

import nova.tests.functional  # noqa: F401  # isort: skip  (it must come first)

import sys
import threading
import uuid
import warnings
from wsgiref import simple_server

from keystoneauth1 import adapter, session, token_endpoint
from nova import context, objects, test
from nova.network import model
from nova.tests import fixtures

from scanner.notify import Event, split_vifs
from scanner.notify.nova import NovaSink

PATIENCE = 30
BOTH = ["network-vif-unplugged", "network-vif-plugged"]


class Quiet(simple_server.WSGIRequestHandler):
    def log_message(self, *_):
        pass


class RealNovaTest(test.TestCase):
    def setUp(self):
        super().setUp()
        # Nova's fixture makes errors of SQLAlchemy's warnings about Nova's own code.
        warnings.simplefilter("ignore", DeprecationWarning)
        self.flags(api_paste_config=f"{sys.prefix}/etc/nova/api-paste.ini", group="wsgi")
        self.useFixture(fixtures.RealPolicyFixture())
        self.api = self.useFixture(fixtures.OSAPIFixture(api_version="v2.1"))
        self.heard = []
        self.stub_out("nova.compute.rpcapi.ComputeAPI.external_instance_event", self.hear)
        self.statuses, self.answered = [], threading.Semaphore(0)
        self.server = simple_server.make_server("127.0.0.1", 0, self.serve, handler_class=Quiet)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)

    def hear(self, rpcapi, context, instances, events, host=None):
        self.heard += [
            (event.name, event.instance_uuid, event.tag, event.status) for event in events
        ]

    def serve(self, environ, start_response):
        def start(status, *rest):
            self.statuses.append(int(status[:3]))
            self.answered.release()
            return start_response(status, *rest)

        return self.api.app()(environ, start)

    def sink(self, roles="admin,service"):
        auth = token_endpoint.Token(f"http://127.0.0.1:{self.server.server_port}/v2.1", "token")
        user = "admin" if "admin" in roles else "member"
        self.headers = {"X-Auth-User": user, "X-User-Id": user, "X-Roles": roles}
        self.headers["X-Auth-Project-Id"] = self.api.project_id
        sink = NovaSink(
            adapter.Adapter(session.Session(auth), "compute", additional_headers=self.headers)
        )
        self.addCleanup(sink.close)
        return sink

    def instance(self, host="compute1"):
        admin, cell = context.get_admin_context(), self.cell_mappings["cell1"]
        owner = {"project_id": self.api.project_id, "user_id": "user"}
        with context.target_cell(admin, cell) as in_cell:
            instance = objects.Instance(in_cell, uuid=str(uuid.uuid4()), host=host, **owner)
            instance.create()
        objects.InstanceMapping(
            admin, instance_uuid=instance.uuid, cell_mapping=cell, **owner
        ).create()
        return instance

    def rebuild(self, server, port):
        names = enumerate(["unplugged", "plugged"])
        return [Event(seq, "", name, "tap0", 2, port, "replugged", server) for seq, name in names]

    def expected(self, server, port):
        return [(name, server, port, "completed") for name in BOTH]

    def test_a_rebuild_reaches_the_compute_host_in_order(self):
        server, port, sink = self.instance().uuid, str(uuid.uuid4()), self.sink()
        sink.deliver(self.rebuild(server.upper(), port))

        self.assertTrue(sink.flush(PATIENCE))
        self.assertEqual(([200], self.expected(server, port)), (self.statuses, self.heard))

    def test_unknown_and_malformed_servers_spoil_nothing(self):
        server, sink = self.instance().uuid, self.sink()
        others = self.rebuild(str(uuid.uuid4()), "unknown") + self.rebuild("vm-1", "malformed")
        sink.deliver(others + self.rebuild(server, "port"))

        self.assertTrue(sink.flush(PATIENCE))
        self.assertEqual(([207], self.expected(server, "port")), (self.statuses, self.heard))

    def test_a_batch_that_nova_refuses_is_split(self):
        server, sink = self.instance().uuid, self.sink()
        sink.deliver(self.rebuild(server, "x" * 256) + self.rebuild(server, "port"))

        self.assertTrue(sink.flush(PATIENCE))
        self.assertEqual([400, 400, 200], self.statuses)
        self.assertEqual(self.expected(server, "port"), self.heard)

    def test_a_server_with_no_host_is_retried_until_it_has_one(self):
        instance, sink = self.instance(host=None), self.sink()
        sink.deliver(self.rebuild(instance.uuid, "port"))
        self.assertTrue(self.answered.acquire(timeout=PATIENCE))
        self.assertEqual(([207], []), (self.statuses[:1], self.heard))
        instance.host = "compute1"
        instance.save()

        self.assertTrue(sink.flush(PATIENCE))
        self.assertEqual(self.expected(instance.uuid, "port"), self.heard)

    def test_events_outlast_a_token_that_lacks_the_role(self):
        server, sink = self.instance().uuid, self.sink(roles="member")
        sink.deliver(self.rebuild(server, "port"))
        self.assertTrue(self.answered.acquire(timeout=PATIENCE))
        self.assertEqual([403], self.statuses[:1])
        self.headers.update(
            {"X-Auth-User": "admin", "X-User-Id": "admin", "X-Roles": "admin,service"}
        )

        self.assertTrue(sink.flush(PATIENCE))
        self.assertEqual(self.expected(server, "port"), self.heard)

    def test_novas_own_vifs_are_split(self):
        vifs = model.NetworkInfo(
            [
                model.VIF("hybrid", type=model.VIF_TYPE_OVS, details={"ovs_hybrid_plug": True}),
                model.VIF("pf", vnic_type=model.VNIC_TYPE_DIRECT_PHYSICAL),
                model.VIF("bridge", type=model.VIF_TYPE_BRIDGE),
            ]
        )

        self.assertEqual((["hybrid", "pf"], ["bridge"]), split_vifs(vifs))

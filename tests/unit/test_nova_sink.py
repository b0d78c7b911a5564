import contextlib
import logging
import socket
import threading
import uuid

import pytest
from keystoneauth1 import adapter, session
from keystoneauth1.identity import v3

from scanner.core.retry import RetryPolicy
from scanner.notify import outbox
from scanner.notify.nova import NovaSink
from tests.fake_nova import FakeNova
from tests.helpers import PATIENCE, SERVER, make_event, until

BAD = str(uuid.UUID(int=99))
BOTH = ["unplugged", "plugged"]


@pytest.fixture
def nova():
    with contextlib.closing(FakeNova()) as nova:
        yield nova


@pytest.fixture
def sink(nova, monkeypatch):
    quick = RetryPolicy(retry_delay=0.001, cooldown=0.005)
    monkeypatch.setattr(outbox, "BACKOFF", quick)
    monkeypatch.setattr("scanner.notify.nova.BACKOFF", quick)
    auth = v3.Password(f"{nova.url}/v3", user_id="u", password="hunter2", project_id="p")
    compute = adapter.Adapter(session.Session(auth), service_type="compute", interface="internal")
    with contextlib.closing(NovaSink(compute)) as sink:
        yield sink


def events(*names, port="p", server=SERVER):
    return [make_event(name, port_id=port, server_id=server) for name in names]


def many(count):
    return [event for number in range(count) for event in events(*BOTH, port=f"p{number}")]


def test_events_go_in_batches_and_in_order_for_each_port(nova, sink):
    sink.deliver(many(250))

    assert sink.flush(PATIENCE) and sink.backlog() == ([], None) and nova.requests == 3
    assert all(nova.of(f"p{number}") == BOTH for number in range(250))


def test_only_plugs_and_unplugs_of_a_valid_server_are_sent(nova, sink, caplog):
    sink.deliver(events("plugged", server=None) + events("plugged", server="vm\x1b"))
    sink.deliver(events("failed") + events("plugged", port="good"))

    assert sink.flush(PATIENCE) and nova.events == [("good", "plugged")]
    assert "vm\\x1b: its device_id is not a UUID" in caplog.text


def test_an_unknown_server_is_dropped_with_a_log_line(nova, sink, caplog):
    nova.codes[BAD] = 404
    sink.deliver(events("plugged", port="lost", server=BAD) + events(*BOTH))

    assert sink.flush(PATIENCE) and nova.requests == 1 and nova.of("p") == BOTH
    assert f"port lost for server {BAD}: Nova does not know it" in caplog.text


def test_a_server_with_no_host_is_retried_and_holds_up_no_other(nova, sink):
    nova.codes[BAD] = 422
    early = events(*BOTH, port="early", server=BAD)
    sink.deliver(early)
    until(lambda: nova.requests > 2)
    sink.deliver(events("plugged"))
    until(lambda: nova.of("p") and len(sink.backlog()[0]) == len(early))

    assert sink.backlog() == ([event.seq for event in early], f"server {BAD} has no host")
    nova.codes.clear()
    assert sink.flush(PATIENCE) and nova.of("early") == BOTH


def test_a_server_that_never_gets_a_host_is_given_up(nova, sink, clock, caplog):
    sink._outbox = outbox.Outbox(clock)
    nova.codes[SERVER] = 422
    sink.deliver(events("plugged"))
    until(lambda: sink.backlog()[1])
    clock.now += 301

    assert sink.flush(PATIENCE) and "still has no host after 300 s" in caplog.text


@pytest.mark.parametrize("status", [400, 500])
def test_one_bad_port_spoils_no_batch(nova, sink, status):
    nova.fault = lambda batch: any(event["tag"] == "bad" for event in batch) and status
    sink.deliver(many(10) + events("plugged", port="bad") + many(50)[20:])

    until(lambda: len(nova.events) == 100)
    assert all(nova.of(f"p{number}") == BOTH for number in range(50))
    until(lambda: len(sink.backlog()[0]) == (status == 500))


@pytest.mark.parametrize("fault", [403, 404, 500, 503, "drop", "page", "proxy"])
def test_after_an_outage_only_what_still_matters_is_sent(nova, sink, fault):
    nova.fault = lambda batch: fault
    for name in ["plugged", *BOTH, *BOTH, "plugged"]:
        sink.deliver(events(name, port="rebuilt") + events(name, port="gone"))
    sink.deliver(events("unplugged", port="gone"))
    seen = nova.requests
    until(lambda: nova.requests > seen + 3)

    assert sink.backlog()[1]
    nova.fault = lambda batch: None
    assert sink.flush(PATIENCE)
    assert (nova.of("rebuilt"), nova.of("gone")) == (BOTH, ["unplugged"])


def test_an_event_that_comes_during_a_request_is_not_lost(nova, sink):
    nova.fault = lambda batch: nova.requests == 1 and sink.deliver(events(*BOTH))
    sink.deliver(events("plugged"))

    assert sink.flush(PATIENCE) and nova.of("p") == ["plugged", *BOTH]


def test_a_request_that_times_out_is_made_again(nova, sink):
    stuck = threading.Event()
    sink._adapter.session.timeout = 0.2
    nova.fault = lambda batch: nova.requests == 1 and stuck.wait(PATIENCE) and "drop"
    sink.deliver(events("plugged"))

    assert sink.flush(PATIENCE) and "plugged" in nova.of("p")
    stuck.set()


def test_an_expired_token_is_renewed_and_no_secret_is_logged(nova, sink, caplog):
    caplog.set_level(logging.DEBUG)
    for name in BOTH:
        sink.deliver(events(name))
        assert sink.flush(PATIENCE)
        nova.token = "the old one has expired"

    assert nova.of("p") == BOTH and "auth/tokens" in caplog.text
    assert "hunter2" not in caplog.text and "secret-token" not in caplog.text


def test_a_keystone_that_never_answers_is_given_up_on_and_asked_again(monkeypatch):
    monkeypatch.setattr("scanner.notify.nova._TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as keystone:
        url = f"http://127.0.0.1:{keystone.getsockname()[1]}/v3"
        own = session.Session(v3.Password(url, user_id="u", password="p", project_id="p"))
        with contextlib.closing(NovaSink(adapter.Adapter(own, service_type="compute"))) as sink:
            sink.deliver(events("plugged"))
            keystone.settimeout(PATIENCE)
            with keystone.accept()[0], keystone.accept()[0]:
                assert "timed out" in sink.backlog()[1] and own.timeout is None

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from scanner import ScannerError
from scanner.agent.decide import PendingEvent, State
from scanner.agent.journal import statefile
from scanner.agent.journal import store as store_module
from scanner.agent.journal.delivery import Delivery, Subscriber
from scanner.agent.journal.statefile import Cursor
from scanner.agent.journal.store import Store
from tests.helpers import PATIENCE, make_port, vm_port

PORT = vm_port(1, mtu=1450)
STATES = {
    PORT.device: State(True, PORT, 7, 7, plugged=True, attached=True, wired=PORT),
    "tap\udcff'": State(stamp=8, ifindex=8, plug_reason="added", wired=make_port(2), failed=True),
}
BOUND = vm_port(1, vif_type="bridge", bridge_name="br-provider", driver="linuxbridge")
WITH_BINDINGS = State(True, BOUND, 7, 7, wired=make_port(1, vif_type="tap"))
PLUGGED = PendingEvent("plugged", "added", PORT, 7)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a #1?%" / "state.db"


def opened(path, space="boot"):
    return contextlib.closing(Store(path, space))


def fill(path, events=1):
    with opened(path) as store:
        for device, state in STATES.items():
            store.stage(device, state, [])
        store.stage(PORT.device, STATES[PORT.device], [PLUGGED] * events)
        store.save_cursor("events", Cursor(1))
        return store.commit()


def restore(path, *dumps):
    for dump in dumps:
        run_sql(Path(__file__).with_name(dump).read_text())(path)


def test_a_file_of_format_1_opens_whole(tmp_path):
    restore(tmp_path / "db", "state_format_1.sql")

    with opened(tmp_path / "db") as store:
        (event,) = store.read(0)
        assert (store.states, store.cursors, store.head) == (STATES, {"events": Cursor(1)}, 1)
        assert (event.event, event.port_id, event.server_id) == ("plugged", PORT.id, PORT.device_id)


def test_a_file_of_format_1_may_hold_bindings_apart_from_their_ports(tmp_path):
    restore(tmp_path / "db", "state_format_1.sql", "state_format_1_bindings.sql")

    with opened(tmp_path / "db") as store:
        assert store.states == {**STATES, PORT.device: WITH_BINDINGS}


def test_what_is_committed_comes_back_and_what_is_only_staged_does_not(path):
    events = fill(path)
    with opened(path) as store:
        store.stage(PORT.device, State(), [PLUGGED])

    with opened(path) as store:
        assert (store.states, store.read(0), store.is_new) == (STATES, events, False)


def test_old_ifindexes_stay_void_if_the_agent_dies_right_after_a_reboot(path):
    fill(path)
    with opened(path, "next boot") as store:
        store.commit()

    with opened(path, "next boot") as store:
        assert store.states[PORT.device].stamp != 7 and store.states[PORT.device].plugged


def test_the_journal_is_bounded_and_a_sink_that_fell_behind_is_told(path, monkeypatch, caplog):
    monkeypatch.setattr(store_module, "JOURNAL_EVENTS", 5)
    fill(path, 4)
    fill(path, 4)
    events = []
    with opened(path) as store, contextlib.closing(Delivery(store)) as delivery:
        delivery.add(Subscriber(events.append), "events")

        assert delivery.drain(PATIENCE) and [event.seq for event in events] == [4, 5, 6, 7, 8]
        assert delivery.status()[0]["lost"] == 2 and "lost 2 events" in caplog.text


def run_sql(script):
    def harm(path):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(script)

    return harm


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.write_text("[scanner]\n" * 20), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:10000]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"x" * 4096), "is damaged"),
        (run_sql("UPDATE ports SET state = '{}'"), "is damaged"),
        (run_sql("DROP TABLE journal"), "is damaged"),
        (run_sql("PRAGMA application_id = 0"), "is another program's"),
        (run_sql("PRAGMA user_version = 2"), "has the newer format 2"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_intact(path, harm, cause):
    fill(path, 100)
    harm(path)
    before = path.read_bytes()

    for _ in range(2):  # the first refusal gives the lock back
        with pytest.raises(ScannerError, match=f"state.db {cause}"):
            Store(path, "boot")
    assert path.read_bytes() == before


def test_a_ports_binding_is_kept(path):
    with opened(path) as store:
        store.stage(PORT.device, WITH_BINDINGS, [])
        store.commit()

    with opened(path) as store:
        assert store.states == {PORT.device: WITH_BINDINGS}


@pytest.mark.parametrize("body", ["{", "[]", '{"device": "tap0"}', b"\xff\xfe\xfd", "device"])
@pytest.mark.parametrize("seq", [2, 4])
def test_a_damaged_event_is_named_and_the_others_flow(path, body, seq):
    good = {**vars(fill(path, 4)[0]), "device": 7}
    del good["seq"]
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        body = json.dumps(good) if body == "device" else body
        db.execute("UPDATE journal SET event = CAST(? AS TEXT) WHERE seq = ?", (body, seq))
    assert statefile.damaged_events(path) == [seq]

    seen = []
    with opened(path) as store, contextlib.closing(Delivery(store)) as delivery:
        delivery.add(Subscriber(lambda event: seen.append(event.seq)), "events")

        assert delivery.drain(PATIENCE) and seen == [n for n in (2, 3, 4) if n != seq]
        assert f"damaged: no sink can get event {seq}" in store.damage
        assert delivery.status()[0]["lost"] == 1
    assert statefile.damaged_events(path) == []


@pytest.mark.parametrize("deleted", ["state.db.lock", "state.db"])
def test_a_second_agent_is_kept_out_though_one_file_is_deleted(path, deleted):
    with opened(path):
        (path.parent / deleted).unlink()

        with pytest.raises(ScannerError, match="another agent is running"):
            Store(path, "boot")


def test_a_commit_waits_for_the_disk(tmp_path):
    full = 2
    with contextlib.closing(statefile.connect(tmp_path / "state.db")) as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (full,)

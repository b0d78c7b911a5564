import pytest

from scanner.notify import JsonLinesSink
from tests.helpers import make_event


def test_the_line_of_an_event():
    event = make_event("plugged", "tap\udcff\x7f", server_id="hidden")

    assert event.to_json() == (
        f'{{"seq": {event.seq}, "time": "2026-01-31T09:30:00.123456+00:00", "event": "plugged", '
        '"device": "tap\\udcff\\u007f", "ifindex": 42, "port_id": null, "reason": "added"}'
    )


@pytest.mark.parametrize(
    "rotate",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: (path.rename(f"{path}.1"), path.touch()),
    ],
    ids=["deleted", "copytruncate", "create"],
)
def test_rotation(tmp_path, rotate):
    path, event = tmp_path / "events", make_event("plugged")
    sink = JsonLinesSink(path)
    sink.deliver([make_event("unplugged")])
    rotate(path)
    sink.deliver([event])
    sink.close()

    assert path.read_text() == f"{event.to_json()}\n"


@pytest.mark.parametrize(
    ("left", "kept"), [('a\n{"seq": 7, "ti', "a\n"), ('{"s', ""), ("a note", "a note\n")]
)
def test_half_a_line_never_spoils_the_next(tmp_path, left, kept):
    path, event = tmp_path / "events", make_event("plugged")
    path.write_text(left)
    sink = JsonLinesSink(path)
    sink.deliver([event])
    sink.close()

    assert path.read_text() == f"{kept}{event.to_json()}\n"


def test_a_relative_path_names_the_same_file_after_a_chdir(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    sink, event = JsonLinesSink("events"), make_event("plugged")
    monkeypatch.chdir("elsewhere")
    sink.deliver([event])
    sink.close()

    assert (tmp_path / "events").read_text() == f"{event.to_json()}\n"

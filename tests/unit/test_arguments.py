import pytest

from scanner import DeviceScanner
from scanner.core.text import printable


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prefixes": ()}, "no prefix"),
        ({"prefixes": ""}, "cannot be empty"),
        ({"prefixes": ["é" * 8]}, "longer than a link name"),
        ({"prefixes": ["tap "]}, "holds a space"),
        ({"prefixes": b"tap"}, "is a string"),
        ({"key": "ifindex"}, '"name" or "mac"'),
        ({"receive_buffer": 0}, "receive_buffer"),
        ({"receive_buffer": 2**40}, "receive_buffer"),
        ({"netns": "no\0where"}, "does not exist"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        DeviceScanner(**arguments)


def test_untrusted_text_is_escaped():
    assert printable("é\x1b\n\x9b\u202e\udcff") == "é\\x1b\\n\\x9b\\u202e\\xff"

import zlib

import pytest

from scanner.neutron.common.fingerprint import fingerprint, logic_of

STEP = '''\
    def step(self, devices, sync=False):
        """Set them up."""
        for device in devices:
            if device.is_up and not sync:
                self.report(device, "up", tries=1)
            else:
                LOG.info("Skipping %s", device)
        return [*devices][0:]
'''


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Set them up.", "Other words."),
        ("devices:\n", "devices:  # a comment\n\n"),
        ('"up", ', "\n'up',\n"),
        ('info("Skipping %s", device)', 'warning("Not %s", device.name)'),
        ('LOG.info("Skipping %s", device)', "pass"),
        ("        return", '        LOG.debug("Done")\n        return'),
        (
            "        return",
            '        if not devices:\n            LOG.debug("None")\n        return',
        ),
    ],
)
def test_comments_layout_and_log_lines_do_not_count(old, new):
    assert old in STEP and logic_of(STEP.replace(old, new)) == logic_of(STEP)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" and ", " or "),
        ("not sync", "sync"),
        ("sync=False", "sync=True"),
        ('"up"', '"down"'),
        ("tries=1", "tries=0"),
        ('device, "up"', '"up", device'),
        ("[0:]", "[:0]"),
        ('LOG.info("Skipping %s", device)', "break"),
        ("        return", "            return"),
        (
            "        return",
            '        if self.sync():\n            LOG.debug("Done")\n        return',
        ),
        ("    def", "    @skipped\n    def"),
    ],
)
def test_any_change_to_the_logic_counts(old, new):
    assert old in STEP and logic_of(STEP.replace(old, new)) != logic_of(STEP)


def test_it_is_the_same_under_each_python():
    assert zlib.crc32(logic_of(STEP).encode()) == 2247505668


def test_a_step_without_source_is_not_known():
    class Loop:
        def step(self):
            pass

    loop = Loop()
    before, loop.step = fingerprint(loop, ["step"]), len

    assert fingerprint(loop, ["step"]) != before

"""Runs Neutron's own tests of its loop, unedited, on a loop that has our mixin."""

import importlib.util
import sys
import unittest
from types import SimpleNamespace

from neutron.tests.unit.plugins.ml2.drivers.agent import test__common_agent as theirs

from scanner.neutron import ScannerLoopMixin

if importlib.util.find_spec("neutron.conf.plugins.ml2.drivers.linuxbridge"):
    # Older releases leave this to whichever test module is loaded first.
    from neutron.conf.plugins.ml2.drivers import linuxbridge

    linuxbridge.register_linuxbridge_opts()


class Loop(ScannerLoopMixin, theirs.ca.CommonAgentLoop):
    made = 0

    def __init__(self, *args):
        super().__init__(*args)
        Loop.made += 1


# Only the tests' view of the module changes: its classes call super(Name, self).
theirs.ca = SimpleNamespace(**{**vars(theirs.ca), "CommonAgentLoop": Loop})
result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromModule(theirs))
print(f"ran {result.testsRun}, skipped {len(result.skipped)}, on the mixin {Loop.made}")
sys.exit(not result.wasSuccessful())

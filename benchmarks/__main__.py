import argparse
import importlib
import os
import platform
import sys

from scanner import ScannerError
from tests.functional.host import isolate

QUICK = ["scan", "agent", "waiting"]
UNDER_NEUTRON = ["neutron", "busy", "first_sync", "l2population", "trace", "scale", "network_node"]
UNDER_NEUTRON += ["upkeep", "load", "neutron_soak", "cloud"]
ALL = [*QUICK, "peers", "soak", *UNDER_NEUTRON]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"of {', '.join(ALL)}; default: {', '.join(QUICK)}")
in_turns = parser.add_argument_group("for those under Neutron that have rows")
in_turns.add_argument("--row", action="append", help="measure only this one; can be repeated")
in_turns.add_argument("--turns", type=int, default=3, help="for each agent; default: 3")
in_turns.add_argument("--beside", metavar="COMMIT", help="let that commit's agent take turns too")
in_turns.add_argument("--ports", type=int, default=1000, help="of a large host; default: 1000")
in_turns.add_argument("--minutes", type=float, default=60, help="of neutron_soak; default: 60")
options = parser.parse_args()
if options.ports < 5:
    parser.error("--ports must be 5 or more")
names = options.names or QUICK
if not set(ALL).issuperset(names):
    parser.error(f"the benchmarks are {', '.join(ALL)}")
if not os.access("/dev/net/tun", os.W_OK):
    sys.exit("The benchmarks need real taps: run them as root.")
try:
    isolate()
except ScannerError as error:
    sys.exit(str(error))
print(f"Python {platform.python_version()}, Linux {platform.release()}, {os.cpu_count()} cores")
for name in names:
    module = importlib.import_module(f"benchmarks.{name}")
    if rows := {row.__name__: row for row in getattr(module, "ROWS", ())}:
        if not (chosen := [rows[row] for row in rows if row in (options.row or rows)]):
            parser.error(f"the rows of {name} are {', '.join(rows)}")
        module.main(options, chosen)
    else:
        module.main()

import argparse
import importlib
import os
import platform
import sys

from scanner import ScannerError
from tests.functional.host import isolate

QUICK = ["scan", "agent", "waiting"]
ALL = [*QUICK, "peers", "neutron", "first_sync", "l2population", "cloud", "soak"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"of {', '.join(ALL)}; default: {', '.join(QUICK)}")
names = parser.parse_args().names or QUICK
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
    importlib.import_module(f"benchmarks.{name}").main()

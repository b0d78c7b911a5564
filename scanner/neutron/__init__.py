"""Mixins that put Neutron's `CommonAgentLoop` and its managers on our scan.

Where the code keeps one of the rules against harm, a comment names it in square brackets:

- host first: the host's own connection comes before any guest's.
- theirs stays: what the operator has set up or isolated is only named.
- blocks hold: what another program's rule drops is still dropped after a repair.
- as safe as before: a guest goes only onto a bridge as safe as its old one, and with its filters.
- the server's word: only what the server still knows is put back.
- only if certain: no connection or entry is taken away on a guess.
- unknown is unsafe: what cannot be read counts as open, and a failure opens nothing.
- wait for others: a repair does not come between the steps of another program.

docs/architecture.md lists where each is kept.
"""

from scanner.neutron.loop import ScannerLoopMixin
from scanner.neutron.manager import ScannerManagerMixin

__all__ = ["ScannerLoopMixin", "ScannerManagerMixin"]

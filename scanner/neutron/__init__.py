"""Mixins that put Neutron's `CommonAgentLoop` and its managers on our scan."""

from scanner.neutron.loop import ScannerLoopMixin
from scanner.neutron.manager import ScannerManagerMixin

__all__ = ["ScannerLoopMixin", "ScannerManagerMixin"]

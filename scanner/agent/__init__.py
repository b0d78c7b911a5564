"""The agent: scan, decide, wire, record, notify."""

from scanner.agent.agent import Agent
from scanner.agent.bridges import BridgeWiring
from scanner.agent.port import Port
from scanner.agent.portsfile import PortsFile
from scanner.agent.wiring import Fit, Wiring

__all__ = ["Agent", "BridgeWiring", "Fit", "Port", "PortsFile", "Wiring"]

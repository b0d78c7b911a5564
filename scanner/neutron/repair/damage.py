"""What a check has found."""

from __future__ import annotations

from typing import Any, NamedTuple

from scanner.neutron.pipeline.backlog import Step


class Damage(NamedTuple):
    subject: str  # its repairs slow down if it is damaged again and again
    what: str
    step: Step  # which puts it right
    devices: list[Any]  # empty if nothing can be done yet

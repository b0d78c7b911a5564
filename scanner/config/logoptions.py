"""oslo.log's options, and which of them are flags too. It publishes neither list."""

from __future__ import annotations

from typing import Any

from oslo_config import cfg
from oslo_log import log

LOG_OPTIONS: list[Any] = []
LOG_FLAGS: list[Any] = []


class _Recorder(cfg.ConfigOpts):  # type: ignore[misc, unused-ignore]
    def register_opts(self, opts: Any, group: Any = None) -> None:
        LOG_OPTIONS.extend(opts)

    def register_cli_opts(self, opts: Any, group: Any = None) -> None:
        LOG_OPTIONS.extend(opts)
        LOG_FLAGS.extend(opts)


log.register_options(_Recorder())

"""The sample config file, which describes every option."""

from __future__ import annotations

import textwrap

from scanner.config.options import NEED_RESTART, OPTIONS, show

_HEAD = """\
[DEFAULT]
# All of oslo.log's options work here. Logs go to stderr unless one says otherwise.
#debug = false
#log_file =

[scanner]"""
_TAIL = """
[nova]
# Setting auth_type turns on the Nova sink, which needs the "nova" extra. Leave
# it unset where a Neutron server tells Nova. These are keystoneauth's options.
#auth_type = password
#auth_url =
#username =
#password =
#user_domain_name = Default
#project_name = service
#project_domain_name = Default
#region_name =
#valid_interfaces = internal,public
"""


def sample() -> str:
    # oslo's generator words its output differently from release to release.
    lines = [_HEAD]
    for option in OPTIONS:
        text = str(option.help)
        if option.name in NEED_RESTART:
            text += " A change needs a restart."
        lines += textwrap.wrap(text, 79, initial_indent="# ", subsequent_indent="# ")
        lines += [f"#{option.name} = {show(option.default)}".rstrip(), ""]
    return "\n".join(lines) + _TAIL

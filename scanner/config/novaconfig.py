"""The Nova sink, from keystoneauth's usual options in `[nova]`."""

from __future__ import annotations

from typing import Any

from scanner.config import inifile
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.core.text import describe
from scanner.notify.nova import NovaSink

NOVA = "nova"
_SWITCHES = ("auth_type", "auth_plugin", "auth_section")


def settings(config: Config) -> dict[tuple[str, str], str]:
    """Return all that the sink depends on, to tell whether a reload changed it."""
    return {k: e.value for k, e in config.entries.items() if k[0] not in (GROUP, inifile.DEFAULT)}


def make_sink(config: Config) -> NovaSink | None:
    """Return the sink, or None if `[nova]` does not turn it on. Nothing is contacted."""
    given = {key: e for (section, key), e in config.entries.items() if section == NOVA and e.value}
    switch = next((given[key] for key in _SWITCHES if key in given), None)
    if switch is None:
        for key, entry in given.items():
            if inifile.suggestion(key, ["auth_type"], 0.85):
                raise entry.problem(f'unknown key "{key}" in [nova]; did you mean "auth_type"?')
        return None
    try:
        from keystoneauth1 import exceptions, loading
    except ImportError:
        raise switch.problem('[nova] needs keystoneauth1: install the "nova" extra') from None

    conf = config.conf
    switches = loading.get_auth_common_conf_options()
    general = [*switches, *loading.get_session_conf_options(), *loading.get_adapter_conf_options()]
    conf.register_opts(general, NOVA)
    config.check(NOVA, general)
    conf.set_default("service_type", "compute", NOVA)
    if not {"valid_interfaces", "interface"} & given.keys():
        # endpoint_type is what neutron.conf calls it.
        named = given["endpoint_type"].value.lower() if "endpoint_type" in given else None
        conf.set_default("valid_interfaces", [named] if named else ["internal", "public"], NOVA)
    try:
        section = conf[NOVA].auth_section or NOVA
        conf.register_opts(switches, section)
        config.check(section, switches)
        if not conf[section].auth_type:
            raise switch.problem(f"[{section}] has no auth_type")
        conf.set_override("auth_type", conf[section].auth_type.lower(), section)
        plugin_options: Any = loading.get_auth_plugin_conf_options(conf[section].auth_type)
        conf.register_opts(plugin_options, section)
        config.check(section, plugin_options)
        auth = loading.load_auth_from_conf_options(conf, NOVA)
        session = loading.load_session_from_conf_options(conf, NOVA, auth=auth)
        adapter = loading.load_adapter_from_conf_options(conf, NOVA, session=session)
    except (exceptions.ClientException, TypeError) as error:
        raise switch.problem(f"[nova]: {describe(error)}") from None
    return NovaSink(adapter)

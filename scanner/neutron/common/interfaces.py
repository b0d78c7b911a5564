"""What we use of Neutron's objects, as types. Neutron itself has none.

`Any` is left for what we only hand on, and for the values in the server's dicts.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from scanner.devices import LoopScanner
from scanner.netlink.monitor import InMemory
from scanner.netlink.namespace import Netns

Details = Mapping[str, Any]  # of one port, as `get_devices_details_list` gives them
Record = Mapping[str, Any]  # of one port, as `security_group_info_for_devices` gives it
Rule = Mapping[str, Any]  # of a security group
Addresses = Collection[tuple[str, object]]  # each with its MAC, if it has one
Members = Mapping[str, Addresses]  # of a remote group, by IP version
Arguments = Mapping[str, Any]  # of an RPC from the server
Scan = Mapping[str, Any]  # what `scan_devices` returns


class Segment(Protocol):
    network_type: str
    segmentation_id: int


class Manager(Protocol):
    """Any agent's."""

    def get_all_devices(self) -> set[str]: ...
    def get_devices_modified_timestamps(self, devices: set[str]) -> dict[str, Any]: ...
    def plug_interface(self, network: str, segment: Segment, device: str, owner: str) -> bool: ...
    def ensure_port_admin_state(self, device: str, is_up: bool) -> None: ...
    def setup_arp_spoofing_protection(self, device: str, details: Details) -> None: ...
    def delete_arp_spoofing_protection(self, devices: set[str]) -> None: ...
    def delete_unreferenced_arp_protection(self, current: set[str]) -> None: ...


class StockManager(Manager, Protocol):
    """Macvtap's or linuxbridge's, with our mixin."""

    device_scanner: LoopScanner
    scanner_netns: Netns | InMemory
    interface_mappings: Mapping[str, str]


class BridgeManager(StockManager, Protocol):
    """Linuxbridge's."""

    bridge_mappings: Mapping[str, str]
    local_ip: str
    local_int: str
    vxlan_mode: str
    protected: dict[str, Details]

    def get_bridge_name(self, network: str) -> str: ...
    def get_subinterface_name(self, parent: str, vlan: int) -> str: ...
    def get_vxlan_device_name(self, vni: int) -> str: ...
    def get_vxlan_group(self, vni: int) -> str: ...
    def ensure_vlan(self, parent: str, vlan: int) -> str: ...
    def ensure_vxlan(self, vni: int, mtu: int | None) -> str | None: ...
    def has_transactions(self) -> bool: ...
    def try_to_protect_all(self, ports: Collection[Details]) -> bool: ...
    def run_ebtables(self, commands: list[list[str]]) -> None: ...


class IptablesRule(Protocol):
    chain: str
    rule: str
    comment: str | None
    top: bool
    wrap: bool


class IptablesTable(Protocol):
    wrap_name: str
    rules: list[IptablesRule]
    chains: set[str]
    remove_chain: Callable[[str], None]


class Iptables(Protocol):
    wrap_name: str
    use_ipv6: bool
    iptables_apply_deferred: bool
    ipv4: dict[str, IptablesTable]
    ipv6: dict[str, IptablesTable]
    _apply: Callable[[], list[str]]  # returns the commands that it ran

    def get_rules_for_table(self, table: str) -> list[str]: ...


class Ipsets(Protocol):
    ipset_sets: dict[str, list[str]]

    def get_name(self, group: str, family: str) -> str: ...


class Conntrack(Protocol):
    filtered_ports: dict[str, Record]
    execute: Callable[..., object]
    _process: Callable[..., None]

    def get_device_zone(self, port: Record, create: bool) -> int | None: ...


class Firewall(Protocol):
    """The iptables firewall. Ports are by device, and rules and members by group."""

    iptables: Iptables
    ipset: Ipsets
    ipconntrack: Conntrack
    enable_ipset: bool
    ports: dict[str, Record]
    filtered_ports: dict[str, Record]
    unfiltered_ports: dict[str, Record]
    trusted_ports: list[str]
    sg_rules: dict[str, list[Rule]]
    sg_members: dict[str, Members]
    # The same before the update that is under way.
    pre_sg_rules: dict[str, list[Rule]]
    pre_sg_members: dict[str, Members]
    _pre_defer_filtered_ports: dict[str, Record]
    filter_defer_apply_off: Callable[[], None]
    _remove_chains_apply: Callable[[Mapping[str, Record], Mapping[str, Record]], None]

    def defer_apply(self) -> AbstractContextManager[None]: ...
    def prepare_port_filter(self, port: Record) -> None: ...
    def update_port_filter(self, port: Record) -> None: ...
    def remove_port_filter(self, port: Record) -> None: ...
    def process_trusted_ports(self, devices: list[str]) -> None: ...
    def remove_trusted_ports(self, devices: list[str]) -> None: ...
    def security_group_updated(
        self, kind: str, groups: Iterable[str], devices: Iterable[str] = ...
    ) -> None: ...
    def _remove_conntrack_entries_from_port_deleted(self, port: Record) -> None: ...
    def _get_remote_sg_ids(self, port: Record) -> Mapping[str, set[str]]: ...
    def _remove_conntrack_entries_from_sg_updates(self) -> None: ...
    def _split_sgr_by_ethertype(self, rules: list[Rule]) -> tuple[list[Rule], list[Rule]]: ...
    def _expand_sg_rule_with_remote_ips(
        self, rule: Rule, port: Record, direction: str
    ) -> Iterable[Rule]: ...
    def _convert_sg_rule_to_iptables_args(self, rule: Rule) -> list[str] | None: ...


class GroupAgent(Protocol):
    """The security group agent. Its firewall may be another one, or none."""

    firewall: Firewall
    noopfirewall_or_firewall_disabled: bool
    devices_to_refilter: set[str]

    def firewall_refresh_needed(self) -> bool: ...
    def setup_port_filters(self, new: set[str], updated: set[str]) -> None: ...
    def remove_devices_filter(self, devices: set[str]) -> None: ...
    def _update_security_group_info(
        self, rules: Mapping[str, list[Rule]], members: Mapping[str, Members]
    ) -> None: ...


class QosRule(Protocol):
    rule_type: str
    direction: str  # this and the rate are a bandwidth limit's
    max_kbps: int
    dscp_mark: int

    def should_apply_to_port(self, port: Details) -> bool: ...


class QosPolicy(Protocol):
    id: str
    rules: list[QosRule]


class QosPolicyMap(Protocol):
    known_policies: dict[str, QosPolicy]

    def get_policy(self, policy_id: str) -> QosPolicy | None: ...
    def get_port_policy(self, port: Details) -> QosPolicy | None: ...
    def get_ports(self, policy: QosPolicy) -> Iterable[Details]: ...
    def update_policy(self, policy: QosPolicy) -> None: ...
    def clean_by_port(self, port: Details) -> None: ...


class QosExtension(Protocol):
    policy_map: QosPolicyMap
    qos_driver: Any
    resource_rpc: Any
    _process_update_policy: Callable[[QosPolicy], None]

    def handle_port(self, context: object, port: Details) -> None: ...


class Extensions(Protocol):
    def names(self) -> list[str]: ...
    def __getitem__(self, name: str) -> Any: ...
    def handle_port(self, context: object, port: Details) -> None: ...
    def delete_port(self, context: object, port: Details) -> None: ...


class Server(Protocol):
    def get_devices_details_list(
        self, context: object, devices: list[str], agent: str, host: str
    ) -> list[Details]: ...
    def update_device_up(self, context: object, device: str, agent: str, host: str) -> object: ...
    def update_device_down(
        self, context: object, device: str, agent: str, host: str
    ) -> Mapping[str, object]: ...
    def update_device_list(
        self,
        context: object,
        up: list[str],
        down: list[str],
        agent: str,
        host: str,
        refresh_tunnels: bool,
    ) -> Mapping[str, list[str]]: ...


class GroupServer(Protocol):
    def security_group_info_for_devices(
        self, context: object, devices: list[str]
    ) -> Mapping[str, Any]: ...


class Endpoint(Protocol):
    """It serves the server's messages."""

    updated_devices: set[str]
    network_map: dict[str, Segment]

    def get_and_clear_updated_devices(self) -> set[str]: ...
    def add_network(self, network: str, segment: Segment) -> None: ...


class Loop(Protocol):
    """`CommonAgentLoop` with our mixin, once it has started."""

    context: object
    connection: object
    agent_id: str
    agent_type: str
    agent_binary: str
    agent_state: dict[str, dict[str, Any]]  # its "configurations"
    polling_interval: float
    fullsync: bool
    failed_report_state: bool
    iter_num: int
    network_ports: dict[str, list[Details]]
    plugin_rpc: Server
    sg_plugin_rpc: GroupServer
    sg_agent: GroupAgent
    rpc_callbacks: Endpoint
    ext_manager: Extensions
    _scanner_looks_for_damage: bool
    _scanner_repairs: bool

    @property
    def mgr(self) -> Manager: ...
    def scan_devices(self, previous: Scan | None, sync: bool) -> Scan: ...
    def process_network_devices(self, scan: Scan) -> bool: ...
    def _clean_network_ports(self, device: str) -> str | None: ...


class StockLoop(Loop, Protocol):
    """One that `takeover` has made ours."""

    @property
    def mgr(self) -> StockManager: ...

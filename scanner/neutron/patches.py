"""Everything that this package changes in another project, or reads without a public way.

It changes, for as long as the process lives:

- The classes of the stock loop and of its manager, in `takeover`. Neutron's `main()` names
  both outright, and they call `super(Name, self)`, so the names must stay as they are.
- The loop's `_report_state` and the linuxbridge manager's `_set_tap_mtu`, by overriding them.
  The first adds to the heartbeat, and the second leaves out a call that would change nothing.
- The RPC endpoint's methods, which `sleeper` wraps to wake the loop and to tell it what came.
  The sets that they fill are replaced on each read, so a set cannot signal. `forwarding` takes
  out of a message the entries that the kernel has already.
- `_delete_vif_mac_rules` of `arp_protect`, in `ebtables`, since it hangs Neutron 21.0.
- `_process` of the firewall's conntrack manager, in `conntrack`, to sift what it queues.
- `_apply` of the firewall's iptables manager, in `applies`, to see what it had to put right.
- The firewall's `filter_defer_apply_off`, in `failures`, so that a failed update's cuts are not
  lost. It then sets `_pre_defer_filtered_ports` and its like, and calls
  `_remove_conntrack_entries_from_sg_updates`.
- Its `_remove_chains_apply`, and in that call its tables' `remove_chain`, in `teardown`, for speed.
- The QoS extension's `_process_update_policy`, to hear of a policy that we are pulling, and its
  driver's `iptables_manager`, in `qos` and `marks`.
- In `launch`: `service` in the agent's module, to get at the loop before it starts; and
  `sys.argv[0]` and oslo.log's `_get_binary_name`, so that config files and the log file keep
  the stock agent's name. Without eventlet it also stops Neutron's privsep daemons, once.

For the length of one call it changes `ebtables` of `arp_protect`, to collect its commands. Other
threads still get the real function meanwhile. While a loop's own steps run, it changes that loop's
`plugin_rpc`, to learn what they fetch and report.

It does the work of the stock loop, and so writes to that loop's state:

- The loop's `fullsync`, `iter_num` and `network_ports`, the last with `_clean_network_ports`.
- The endpoint's `updated_devices`, and the security group agent's `devices_to_refilter`.
- The ipset manager's `ipset_sets`, which `writer` keeps free of duplicates.
- The trunk driver's `_trunk_by_port_id`, through its `_tapi` and the registry's `_get_manager`,
  from which `trunks` drops the ports that are not on this host.
- A gone port's record in the firewall, whose addresses `filters` takes out before its removal.

It calls or reads, in private:

- The loop's module `_common_agent`, and `NetworkSegment` in `_agent_manager_base`.
- `_update_security_group_info` of the security group agent, in `writer`, and the firewall's
  `_remove_conntrack_entries_from_port_deleted`, in `filters`.
- The firewall's `_split_sgr_by_ethertype` and `_convert_sg_rule_to_iptables_args`, in `refusals`.
- The QoS extension's `policy_map`, its lock and its `_process_update_policy`, in `qos`.
- The source of the loop's and that agent's steps, in `foreign`, to tell whether we know them.
- Each RPC listener's channel, through `_poll_style_listener`, in `rabbitmq`.
- The RPC server's first endpoint, in `extension`, as Neutron gives no other way to the loop.
"""

"""Everything that this package changes in another project, or reads without a public way.

Each change has its reason: a fault that a test shows, or a row of docs/figures.md.

To take over:

- The classes of the stock loop and of its manager, in `takeover`. Neutron's `main()` names
  both outright, and they call `super(Name, self)`, so the names must stay as they are.
- The RPC endpoint's methods, which `sleeper` wraps to wake the loop and to tell it what came.
  The sets that they fill are replaced on each read, so a set cannot signal.
- The loop's `_report_state`, by overriding it, to add to the heartbeat.
- In `launch`: `service` in the agent's module, to get at the loop before it starts; and
  `sys.argv[0]` and oslo.log's `_get_binary_name`, so that config files and the log file keep
  the stock agent's name. Without eventlet it also stops Neutron's privsep daemons, once.
- A loop's `plugin_rpc`, while its own steps run, to learn what they fetch and report.

For a fault:

- `_delete_vif_mac_rules` of `arp_protect`, in `ebtables`: it hangs Neutron 21.0.
- The pairs that `arp_protect` gets, in `linuxbridge.manager`: some spellings hang any release.
- The manager's `add_fdb_ip_entry`: a refused IPv6 neighbour ends a whole message.
- A message's forwarding entries, of which `forwarding` takes out those that the kernel has:
  Neutron deletes and adds each, and frames are lost.
- `_apply` of the firewall's iptables manager, in `applies`: it may close a hole that no look has
  seen, whose connections would live on.
- The firewall's `filter_defer_apply_off`, in `failures`: a failed update's cuts are lost. It then
  sets `_pre_defer_filtered_ports` and its like, and calls
  `_remove_conntrack_entries_from_sg_updates`.
- `execute` of the firewall's conntrack manager, in `conntrack`: a cut that fails is forgotten.
- The ipset manager's `ipset_sets`, which `writer` keeps free of duplicates: a repair would bring
  back a member that has left.
- The QoS extension's `_process_update_policy`, in `qos`: it ignores a policy that is being pulled.
- The trunk driver's `_trunk_by_port_id`, through its `_tapi` and the registry's `_get_manager`, in
  `trunks`: it binds subports that have moved away to this host.
- A gone port's record in the firewall, whose addresses `filters` takes out before its removal:
  they may be another port's by then.

For a figure:

- `ebtables` of `arp_protect`, for the length of one call and on one thread, to collect its commands
  into one transaction: the rows `burst` and `restart`.
- `_process` of the firewall's conntrack manager, in `conntrack`: the row `revocation`.
- The firewall's `_remove_chains_apply`, and in that call its tables' `remove_chain`, in `teardown`:
  the row `full_host`.
- The QoS driver's `iptables_manager`, in `marks`: the burst of 1,000 ports with limits.

It does the work of the stock loop, and so writes the loop's `fullsync`, `iter_num` and
`network_ports` (the last with `_clean_network_ports`), the endpoint's `updated_devices`, and the
security group agent's `devices_to_refilter`.

It calls or reads, in private:

- The loop's module `_common_agent`, and `NetworkSegment` in `_agent_manager_base`.
- `_update_security_group_info` of the security group agent, in `writer`, and the firewall's
  `_remove_conntrack_entries_from_port_deleted`, in `filters`.
- The firewall's `_split_sgr_by_ethertype` and `_convert_sg_rule_to_iptables_args`, in `refusals`.
- Those two and `_expand_sg_rule_with_remote_ips`, in `status.rules`, to put rules into words.
- The QoS extension's `policy_map`, its lock and its `_process_update_policy`, in `qos`.
- The source of the loop's and that agent's steps, in `foreign`, to tell whether we know them.
- Each RPC listener's channel, through `_poll_style_listener`, in `rabbitmq`.
- The RPC server's first endpoint, in `extension`, as Neutron gives no other way to the loop.
"""

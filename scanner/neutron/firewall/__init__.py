"""One update of the filters, from the server's answer to the cut; and anti-spoofing.

Neutron's firewall decides every rule. An update reads from top to bottom:

1. `filters` asks the server about some ports, and `answers` keeps the newest word on each group.
   At the `start`, every running port is asked about, since the first update drops all others.
2. `writer` hands that to Neutron's firewall, which changes its memory (sped up by `teardown`) and
   then runs `iptables-restore` and `ip6tables-restore`.
3. If that fails, `refusals` looks for a rule that iptables refuses. If there is one, it is left
   out, and the update is made once more. Otherwise the update's ports take the step FILTER again,
   every 2 s at the least, until one works (`pipeline.faults`). Neutron's memory stays as the server
   said, so a repair (`host.repairs`) may write the new rules meanwhile, and never the old ones.
   `failures` keeps the cuts that are owed until one of Neutron's own updates works.
4. Neutron cuts the connections of what was revoked, and `conntrack` leaves out those of its
   commands that match nothing.
5. `cuts` follows up what Neutron cannot know of: address pairs, ranges, holes (which `applies` may
   have noticed) and the time in which no agent ran. It writes down the `scene`, and a root process
   makes a `review` of the connections with the `judge`.

Anti-spoofing is in `ebtables` and `spoofing`. `saved` and `counters` read the kernel's tables,
`spelling` reads one rule, and `names` knows what the chains are called.
"""

"""Lists how the host differs from what is wanted, with each remedy. No I/O, clock or memory.

Every rule about what a repair may touch is here, and the comments give its number.

1. The host's own connection comes before any guest's. A link that has ever had one of the host's
   addresses or routes may be given it back at any moment, so it is the operator's.
2. What is the operator's is not touched: that, a physical link, a mapped bridge, a link on a
   master of theirs, a tap that they have isolated, and their rules and qdiscs.
3. A guest goes only onto a bridge that is as safe as the one that it lost, whoever made the new
   one, and only while its filters are whole.
4. We repair only for what the server still knows, and the newest claim to a segment wins.
5. What cannot be read is not written, and stops no other repair.

The other two are about when: `repairs` needs no server and holds up no port, and `catchup` only
reads.
"""

"""Lists how the host differs from what is wanted, with each remedy. No I/O, clock or memory.

There is one module for each area, and `tables` has four parts of its own: `chains`, `jumps`,
`blocks` and `others`.
"""

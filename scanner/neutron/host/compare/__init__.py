"""Lists how the host differs from what is wanted, with each remedy. No I/O, clock or memory.

There is one module for each area, and `tables` has four parts of its own: `chains`, `jumps`,
`blocks` and `others`.

Where the code keeps one of the rules against harm, a comment names it in square brackets, here and
in the other packages. docs/architecture.md says what each means, and lists those places.
"""

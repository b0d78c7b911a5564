"""The timings that more than one layer uses, in seconds."""

# A link that is being deleted first goes down and leaves its bridge. Whoever
# sees that waits this long for the delete before acting on it.
DELETE_GRACE = 0.1
# On a busy host it can come this much later. After that, a person has done it on purpose.
LONGEST_DELETE = 1.0

# How long a hypervisor has to attach its own tap, unless configured otherwise.
ATTACH_GRACE = 5.0

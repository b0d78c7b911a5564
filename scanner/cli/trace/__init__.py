"""`trace`, which asks the kernel what becomes of a port's real packets."""

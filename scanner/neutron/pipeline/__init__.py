"""Takes devices through Neutron's steps. `table` tells a device's life."""

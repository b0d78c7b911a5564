"""Takes devices through Neutron's steps. `batch` tells a device's life."""

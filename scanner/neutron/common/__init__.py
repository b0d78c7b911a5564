"""What every part needs: the types of Neutron's objects, calls to the server, and root."""

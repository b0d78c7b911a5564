"""The parts of Neutron that have no command of their own here."""

import sys


def make_schema(url):
    # Quicker than neutron-db-manage's migrations.
    import sqlalchemy
    from neutron.db.migration.models import head

    head.get_metadata().create_all(sqlalchemy.create_engine(url))


def serve_api(port):
    from wsgiref.simple_server import make_server

    sys.argv[1:] = []
    from neutron.wsgi.api import application

    make_server("127.0.0.1", int(port), application).serve_forever()


def macvtap_agent(*flags):
    """Neutron's own command, but for the fault that hangs it from 27 on."""
    from neutron.cmd.plugins import macvtap_neutron_agent as command

    from scanner.neutron.launch import stop_privsep

    service, launch = command.agent_main.service, command.agent_main.service.launch
    service.launch = lambda *args, **how: stop_privsep() or launch(*args, **how)
    sys.argv[:] = "neutron-macvtap-agent", *flags
    command.main()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

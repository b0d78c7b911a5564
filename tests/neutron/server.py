"""The parts of Neutron's server that have no command of their own here."""

import sys


def make_schema(url):
    # Quicker than neutron-db-manage's migrations.
    import sqlalchemy
    from neutron.db.migration.models import head

    with sqlalchemy.create_engine(url.rpartition("/")[0]).connect() as connection:
        connection.exec_driver_sql("CREATE DATABASE neutron CHARACTER SET utf8")
    head.get_metadata().create_all(sqlalchemy.create_engine(url))


def serve_api(port):
    from wsgiref.simple_server import make_server

    sys.argv[1:] = []
    from neutron.wsgi.api import application

    make_server("127.0.0.1", int(port), application).serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

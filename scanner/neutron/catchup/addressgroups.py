"""Hears of changes to address groups, of which the stock agent never learns.

The server pushes each changed group to all who subscribe, as the Open vSwitch agent does. It sends
every version of the object that an agent has reported, and Neutron's loop reports its own.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import Call, Job, Jobs
from scanner.neutron.firewall.filters import ADDRESS_GROUPS, Filters

LOG = logging.getLogger(__name__)

# Both in seconds, and only until it has subscribed.
_LOOK_EVERY = 2.0
_RETRY_EVERY = 18.0


class AddressGroups:
    """It subscribes only once a rule names a group, since that takes a connection to RabbitMQ."""

    def __init__(
        self, loop: Loop, filters: Filters, wake: Callable[[], None], clock: Clock
    ) -> None:
        self.servers: list[Any] = []  # those that listen
        self._loop = loop
        self._filters = filters
        self._wake = wake
        self._clock = clock
        self._changed: set[str] = set()
        self._is_subscribing = False
        self._stopped_with: object = None  # the loop has a new connection after each start
        self._look_at = 0.0

    def check(self, jobs: Jobs) -> None:
        """The loop calls it every few seconds at the least."""
        if changed := {self._changed.pop() for _ in range(len(self._changed))}:
            self._refresh(changed)
        if self.servers or self._is_stopped or self._clock() < self._look_at:
            return
        used = self._users()
        self._look_at = self._clock() + (_RETRY_EVERY if used else _LOOK_EVERY)
        if self._is_subscribing:  # it hangs
            self._refresh(used)
        elif used:
            jobs.start("subscribing to address groups", self._subscribe())

    def stop(self) -> Callable[[], None]:
        """Return the call that ends the subscription, and deletes its queue. It takes seconds."""
        self._stopped_with, servers = self._loop.connection, self.servers.copy()
        self.servers.clear()

        def unsubscribe() -> None:
            for server in servers:
                server.stop()
                server.wait()

        return unsubscribe

    @property
    def _is_stopped(self) -> bool:
        return self._stopped_with is self._loop.connection

    def _subscribe(self) -> Job:
        self._is_subscribing = True
        try:
            listen = partial(_listen, self._hear)
            servers = yield Call("subscribing to address groups", listen)
            self.servers += servers
            LOG.info("Subscribed to the changes of address groups")
            if self._is_stopped:
                yield Call("unsubscribing from address groups", self.stop())
        except Exception as error:
            LOG.warning("Cannot subscribe to address groups, so they are read: %s", describe(error))
        self._is_subscribing = False
        self._refresh(self._users())  # for what has changed unheard

    def _hear(self, groups: Iterable[str]) -> None:
        """Any thread."""
        self._changed.update(list(groups))
        self._wake()

    def _refresh(self, groups: Iterable[str]) -> None:
        # An update that is under way may have the old addresses, for a port that is no user yet.
        self._filters.hear("security_groups_member_updated", {"security_groups": list(groups)})
        users = self._users()
        for group in groups:
            self._filters.to_reread.update(users.get(group, ()))

    def _users(self) -> dict[str, list[str]]:
        """By address group, return the devices whose rules name it."""
        firewall, users = self._filters.firewall, dict[str, list[str]]()
        for device, port in firewall.filtered_ports.items() if firewall else ():
            for group in port.get(ADDRESS_GROUPS) or ():
                users.setdefault(group, []).append(device)
        return users


def _listen(hear: Callable[[Iterable[str]], None]) -> list[Any]:
    """Return the started RPC servers. It waits for as long as RabbitMQ is away."""
    from neutron.api.rpc.handlers import resources_rpc
    from neutron_lib import rpc

    class Endpoint:
        """Neutron's own would build an object for each address, of every group in the cloud."""

        target = resources_rpc.ResourcesPushRpcCallback.target

        def push(self, _: object, resource_list: list[Mapping[str, Any]], **__: object) -> None:
            hear(group["versioned_object.data"]["id"] for group in resource_list)

    connection = rpc.Connection()
    topic = resources_rpc.resource_type_versioned_topic("AddressGroup")
    connection.create_consumer(topic, [Endpoint()], fanout=True)
    return list(connection.consume_in_threads())

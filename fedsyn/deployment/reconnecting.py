"""Lets a killed site connect again at once, and keeps two sites with one key from both working.

Flower refuses a node that it believes online, which is for a minute after its last heartbeat, and
never delivers a message twice. Here a SuperNode names the lock that it holds. One that names the
same lock as its predecessor shows that the predecessor is dead, with whatever it had fetched.
"""

import hashlib
import socket
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

import psutil
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.supercore.constant import NodeStatus

INSTANCE = "fedsyn-instance"  # an HTTP header


def instance_of(lock: Path) -> str:
    """Identify that very file. A copy of it differs, on this machine or on another."""
    file = lock.stat()
    facts = socket.gethostname(), psutil.boot_time(), file.st_dev, file.st_ino
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@dataclass
class _Connection:
    instance: str | None  # Flower's own SuperNode names none
    request: str | None = None  # the last that it fetched
    reply: str | None = None  # to that request, and perhaps not yet uploaded whole
    lock: Lock = field(default_factory=Lock)


class Connections:
    """The SuperLink's record of who uses each node's key. `state` is Flower's LinkState."""

    def __init__(self) -> None:
        self._by_node: dict[int, _Connection] = {}

    def admit(self, state: Any, node: int, instance: str | None, call: Any) -> bool:
        """Say whether an authenticated call may go on."""
        own = self._by_node.setdefault(node, _Connection(instance))
        with own.lock:
            if isinstance(call, ActivateNodeRequest):
                is_successor = instance is not None and instance == own.instance
                if is_successor:
                    state.deactivate_node(node)
                elif state.get_node_info(node_ids=[node], statuses=[NodeStatus.ONLINE]):
                    return False
                own.instance = instance
                _withdraw(state, own)
            elif instance != own.instance:
                return False
            elif isinstance(call, PushMessagesRequest) and call.messages_list:
                own.reply = call.messages_list[0].metadata.message_id
            elif isinstance(call, PullMessagesRequest):
                if not own.reply:  # a node works on one request at a time, so it has lost this one
                    _withdraw(state, own)
                own.request = own.reply = None
        return True

    def delivered(self, node: int, request: str) -> None:
        self._by_node[node].request = request


def _withdraw(state: Any, connection: _Connection) -> None:
    """Flower then tells the ServerApp that the request is unavailable, and it is sent again."""
    if connection.request:
        state.delete_messages({connection.request})
    for message in filter(None, [connection.request, connection.reply]):
        state.object_store.delete(message)
    connection.request = connection.reply = None


def track_connections() -> None:
    """Make this process's SuperLink keep that record."""
    from fastapi import HTTPException

    auth: Any = import_module("flwr.superlink.routers.fleet.node_auth")
    handlers: Any = import_module("flwr.superlink.servicer.fleet.fleet_handlers")
    connections, authenticate, pull = Connections(), auth.authenticate_node, handlers.pull_messages

    def authenticate_and_admit(request: Any) -> None:
        authenticate(request)
        state, call = auth.get_linkstate(request), request.state.protobuf_request
        if hasattr(call, "public_key"):
            node = state.get_node_id_by_public_key(call.public_key)
        else:
            node = getattr(call, "node", call).node_id
        if node and not connections.admit(state, node, request.headers.get(INSTANCE), call):
            raise HTTPException(409, "Another site is connected with this key.")

    def pull_and_remember(request: Any, **arguments: Any) -> Any:
        response = pull(request=request, **arguments)
        for message in response.messages_list:
            connections.delivered(request.node.node_id, message.metadata.message_id)
        return response

    auth.authenticate_node, handlers.pull_messages = authenticate_and_admit, pull_and_remember

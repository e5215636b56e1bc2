"""Flower's SuperNode, changed so that it answers promptly and never waits for ever.

It holds nothing that the server cannot send again, so its answer to any trouble is to end.
Run as a program, it hands requests to Flower's SuperExec, which runs the submitted code.
"""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import httpx
from flwr.app import Error, Message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE, ErrorCode, Status
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedsyn.deployment.reconnecting import INSTANCE, instance_of
from fedsyn.deployment.site_files import AUTHORITY, FATAL, HOME, KEY, NODE_CONFIG, SECRET
from fedsyn.protocol.polling import poll_interval, retry_objects_promptly
from fedsyn.utils.files import locked
from fedsyn.utils.network import free_port

LOCK = HOME / "supernode.lock"
IDLE_POLL_SECONDS = 3  # as in Flower
TASK_POLL_SECONDS = 0.02  # of this process's own memory
TASK_START_SECONDS = 120
MAX_RECONNECT_SECONDS = 5
OFFLINE_SECONDS = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL + 10
REGISTRATION_SECONDS = 10  # a server that has just started may still be registering its sites
CRASHED = Error(ErrorCode.CLIENT_APP_CRASHED, "The site's process died. Did memory run out?")

flower: Any = import_module("flwr.supernode.start_client_internal")


class SuperNode:
    def __init__(self, server: str, port: int, announce: Callable[[], None]) -> None:
        """`announce` is called whenever a request has arrived whole."""
        self.server, self.port, self.announce = server, port, announce
        self.is_configured = False
        self._pull, self._push = flower._pull_and_store_message, flower._push_messages
        self._activate = FleetHttpClient.ActivateNode

    def run(self) -> NoReturn:
        """Take over this process."""
        flower._pull_and_store_message, flower._push_messages = self.receive, self.reply
        FleetHttpClient.ActivateNode = lambda *call: self.activate(*call)  # type: ignore[method-assign]
        retry_objects_promptly(flower)
        retries: Any = import_module("flwr.supercore.retry.http_retry")
        retries.MAX_RETRY_DELAY = MAX_RECONNECT_SECONDS
        sys.argv = [
            *("flower-supernode", "--superlink", self.server, "--root-certificates", AUTHORITY),
            *("--auth-supernode-private-key", KEY, "--node-config", str(NODE_CONFIG)),
            *("--host", "127.0.0.1", "--port", str(self.port), "--isolation", "process"),
            *("--superexec-auth-secret-file", str(SECRET)),
        ]
        status = 1
        try:
            with locked(LOCK):
                flower_supernode()
        except BaseException as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            is_stopped = isinstance(error, KeyboardInterrupt) or error.args == (0,)
            status = 1 if self.is_configured or is_stopped else FATAL
        _end("The SuperNode has ended.", status)

    def activate(self, client: Any, request: Any) -> Any:
        """Connect, and say which copy of the site this is. Give up if the server keeps refusing."""
        self.is_configured, began = True, time.monotonic()
        client._client.headers[INSTANCE] = instance_of(LOCK)
        while True:
            try:
                return self._activate(client, request)
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    _end(f"The server's certificate does not fit {AUTHORITY}: {error}", FATAL)
                raise
            except httpx.HTTPStatusError as error:
                if error.response.is_server_error:
                    raise
                reason, patience = _refusal(error.response)
                if time.monotonic() > began + patience:
                    _end(f"The server refuses this site. {reason}", FATAL)
            time.sleep(2)

    def receive(self, **arguments: Any) -> int:
        idle_since = time.monotonic()
        while (run := self._pull(**arguments)) is None:
            time.sleep(poll_interval(time.monotonic() - idle_since, IDLE_POLL_SECONDS))
        return run

    def reply(self, state: Any, object_store: Any, **arguments: Any) -> None:
        """Flower would wait for ever for a process that died, or for the rest of its reply."""
        (request,) = _messages(state, are_replies=False)
        self.announce()
        _await_task(state, request.metadata.ttl)
        replies = [reply.metadata.message_id for reply in _messages(state, are_replies=True)]
        if not (replies and all(_is_whole(object_store, reply) for reply in replies)):
            state.delete_messages(message_ids=replies)
            for message in (request.metadata.message_id, *replies):
                object_store.delete(message)
            flower._insert_message(Message(CRASHED, reply_to=request), state, object_store)
        self._push(state=state, object_store=object_store, **arguments)


def _refusal(response: httpx.Response) -> tuple[str, float]:
    """Return the reason, and for how many seconds it is worth asking again."""
    if response.status_code == httpx.codes.CONFLICT:
        return "Another site is connected with its key; stop one of the two.", OFFLINE_SECONDS
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return "This machine's clock differs from the server's; set them right.", 0
    advice = f"Put {KEY}.pub in the server's folder sites/."
    return f"It does not know the site's key. {advice}", REGISTRATION_SECONDS


def _await_task(state: Any, ttl: float) -> None:
    """Return once the request's process has ended. If it hangs, end this one."""
    began = time.monotonic()
    unfinished = [Status.PENDING, Status.STARTING, Status.RUNNING]
    ids = [task.task_id for task in state.get_tasks(statuses=unfinished)]
    while tasks := state.get_tasks(task_ids=ids, statuses=unfinished):
        has_started = tasks[0].status.status == Status.RUNNING
        allowed = ttl if has_started else min(ttl, TASK_START_SECONDS)
        if time.monotonic() > began + allowed:
            _end(f"A request has had no answer for {allowed:g} s.")
        time.sleep(TASK_POLL_SECONDS)
    if any("No heartbeat" in task.status.details for task in state.get_tasks(task_ids=ids)):
        _end("The process of a request has stopped responding.")


def _messages(state: Any, are_replies: bool) -> list[Message]:
    """Flower's own method would mark them as fetched."""
    with state.lock_msg_store:
        messages = [entry.message for entry in state.msg_store.values()]
    return [own for own in messages if bool(own.metadata.reply_to_message_id) == are_replies]


def _is_whole(object_store: Any, message: str) -> bool:
    parts = iterate_object_tree(object_store.get_object_tree(message))
    return all(object_store.get(part.object_id) for part in parts)


def _end(reason: str, status: int = 1) -> NoReturn:
    """The thread of Flower's HTTP server would keep the process alive."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(status)


def _check_alive(superexec: "subprocess.Popen[bytes]") -> None:
    if superexec.poll() is not None:
        _end("Flower's SuperExec has ended.")


def main(server: str) -> NoReturn:
    port = free_port()
    command = ["flower-superexec", "--insecure", "--runtime-api-address", f"127.0.0.1:{port}"]
    superexec = subprocess.Popen([*command, "--superexec-auth-secret-file", SECRET])
    SuperNode(server, port, partial(_check_alive, superexec)).run()


if __name__ == "__main__":
    main(sys.argv[1])

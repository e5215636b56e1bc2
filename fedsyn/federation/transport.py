"""One exchange over Flower's grid: waiting, deadlines, error replies and byte counts."""

import time
from collections.abc import Callable, Iterator, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsyn.errors import RunError
from fedsyn.federation.messages import Address, Payload, Usage, payload_bytes

MAX_IN_FLIGHT = 64  # also bounds the replies held back to keep their order
MAX_BYTES_IN_FLIGHT = 4 * 2**30
POLL_SECONDS = 0.02
NODE_TIMEOUT_SECONDS = 300


class Transport:
    """Clients are not nodes: in simulation, any node can act for any client."""

    def __init__(
        self, grid: Grid, timeout: float, name_of: Callable[[int], str], at_once: int | None = None
    ) -> None:
        self.grid = grid
        self.timeout = timeout
        self.name_of = name_of
        self.at_once = at_once
        self.bytes_up = 0
        self.bytes_down = 0

    def exchange(
        self,
        message_type: str,
        addresses: Sequence[Address],
        payload: Payload,
        while_waiting: Callable[[], None],
    ) -> Iterator[tuple[Payload, Usage]]:
        """Send `payload` to each address, and yield the replies in the same order."""
        nodes = self._nodes()
        body = payload.encode()
        action = message_type.rpartition(".")[2]
        waiting: dict[str, int] = {}  # message id to position in `addresses`
        arrived: dict[int, tuple[Payload, Usage]] = {}
        sent = 0
        # Weights come back as large as they went.
        size = sum(tensor.nbytes for tensor in payload.tensors.values())
        most = max(min(MAX_IN_FLIGHT, MAX_BYTES_IN_FLIGHT // (size or 1)), self.at_once or 2)
        for position, address in enumerate(addresses):
            deadline = time.monotonic() + self.timeout
            window = min(len(addresses), position + most)
            while position not in arrived:
                while sent < window and len(waiting) < (self.at_once or most):
                    content = RecordDict({"address": addresses[sent].encode(), "payload": body})
                    waiting[self._push(content, nodes[sent % len(nodes)], message_type)] = sent
                    sent += 1
                replies = list(self.grid.pull_messages(list(waiting)))
                for reply in replies:
                    sender = waiting.pop(reply.metadata.reply_to_message_id)
                    arrived[sender] = self._open(reply, addresses[sender].client, action)
                    deadline = time.monotonic() + self.timeout
                if not replies:
                    if time.monotonic() > deadline:
                        raise RunError(
                            f"{self.name_of(address.client)} sent no reply to `{action}` within "
                            f"{self.timeout:g} s. If it needs longer, raise clients.timeout."
                        )
                    while_waiting()
                    time.sleep(POLL_SECONDS)
            yield arrived.pop(position)

    def _push(self, content: RecordDict, node: int, message_type: str) -> str:
        # Our own deadline decides; Flower must not expire a message that is waiting its turn.
        message = Message(content, node, message_type, ttl=self.timeout * (MAX_IN_FLIGHT + 1))
        ids = list(self.grid.push_messages([message]))
        if not ids:
            raise RunError(f"Flower did not accept a message for node {node}.")
        self.bytes_down += payload_bytes(content)
        return ids[0]

    def _open(self, reply: Message, client: int, action: str) -> tuple[Payload, Usage]:
        if reply.has_error():
            raise RunError(f"{self.name_of(client)} failed in `{action}`: {_reason(reply)}")
        self.bytes_up += payload_bytes(reply.content)
        return Payload.decode(reply.content), Usage.decode(reply.content)

    def _nodes(self) -> list[int]:
        """Nodes register while the ServerApp starts, so there may be none yet."""
        deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        while not (nodes := sorted(self.grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunError(f"No node joined the federation within {NODE_TIMEOUT_SECONDS} s.")
            time.sleep(POLL_SECONDS)
        return nodes


def _reason(reply: Message) -> str:
    reason = reply.error.reason or f"Flower's error code {reply.error.code}"
    if "ActorDiedError" in reason or "OutOfMemoryError'" in reason:
        return (
            "its worker process died. If memory ran out, lower clients.batch-size or "
            "clients.at-once. Ray says: " + " ".join(reason.split())
        )
    return reason

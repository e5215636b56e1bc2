"""One exchange over Flower's grid: waiting, deadlines, error replies and byte counts."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid, http_grid

from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import DECLINED, Body, Reply, RequestBatch
from fedsyn.protocol.polling import poll_interval, retry_objects_promptly
from fedsyn.utils.errors import RunError, printable

MAX_IN_FLIGHT = 64  # also bounds the replies held back to keep their order
MAX_BYTES_IN_FLIGHT = 4 * 2**30
MAX_DELIVERIES = 3
MAX_REASON = 1000
POLL_SECONDS, SUPERLINK_POLL_SECONDS = 0.02, 0.5
NODE_TIMEOUT_SECONDS = 300
WORKER_DIED = "its worker process died"
LOST = {
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.CLIENT_APP_CRASHED,
}

retry_objects_promptly(http_grid)


def is_deployed(grid: Grid) -> bool:
    """Say whether the grid's nodes are sites, each with rows of its own."""
    return isinstance(grid, HttpGrid) or (isinstance(grid, LocalGrid) and grid.has_sites)


@dataclass(frozen=True)
class Failure:
    words: str  # the rest of a sentence that starts with who failed
    declined: bool = False
    offline: bool = False
    fatal: bool = False  # Flower never replaces a dead worker, which would fail others in turn


@dataclass(frozen=True)
class Watch:
    """The callbacks of an exchange. Each message is identified by its position."""

    failed: Callable[[int, Failure], None]  # raises, unless the exchange can do without that one
    waiting: Callable[[], None] = lambda: None
    is_needed: Callable[[int], bool] = lambda position: False  # if so, it is sent again
    validator: Callable[[Reply], str | None] = lambda reply: None


class Transport:
    def __init__(self, grid: Grid, timeout: float, at_once: int | None = None) -> None:
        self.grid = grid
        self.deployed = is_deployed(grid)
        self.has_workers = not (self.deployed or isinstance(grid, LocalGrid))
        self.timeout = timeout
        self.at_once = None if self.deployed else at_once  # sites share no machine
        self.bytes_up = 0
        self.bytes_down = 0

    def exchange(
        self, batches: Sequence[RequestBatch], watch: Watch, work: Sequence[int] = ()
    ) -> Iterator[Reply | None]:
        """Yield the replies in the order of the messages, with None for each that failed.

        Ray's workers get the messages with most `work` first, so that none is left to finish alone.
        """
        flight = _Flight(self, batches, watch)
        # Weights come back as large as they went.
        size = max((batch.size for batch in batches), default=0)
        most = max(min(MAX_IN_FLIGHT, MAX_BYTES_IN_FLIGHT // (size or 1)), self.at_once or 2)
        if work and len(batches) <= most and self.has_workers:  # every reply may be held back
            flight.unsent = deque(sorted(flight.unsent, key=lambda position: -work[position]))
        began = time.monotonic()
        for position in range(len(batches)):
            flight.renew()
            while position not in flight.arrived:
                flight.send(before=position + most, at_once=self.at_once or most)
                if not flight.collect():
                    flight.expire(position)
                    watch.waiting()
                    self.pause(time.monotonic() - began)
            yield flight.arrived.pop(position)

    def pause(self, waited: float = math.inf) -> None:
        is_remote = isinstance(self.grid, HttpGrid)
        time.sleep(poll_interval(waited, SUPERLINK_POLL_SECONDS) if is_remote else POLL_SECONDS)

    def simulated_nodes(self, count: int = 1) -> list[int]:
        """Nodes register while the ServerApp starts, so there may be too few as yet."""
        deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        while len(nodes := sorted(self.grid.get_node_ids())) < count:
            if time.monotonic() > deadline:
                raise RunError(
                    f"{len(nodes)} node(s) joined within {NODE_TIMEOUT_SECONDS} s, and the run "
                    f"needs {count}. Under `flwr run`, set num-supernodes in --federation-config."
                )
            self.pause()
        return nodes


@dataclass
class _Flight:
    """The state of one exchange that is in progress."""

    transport: Transport
    batches: Sequence[RequestBatch]
    watch: Watch
    arrived: dict[int, Reply | None] = field(default_factory=dict)
    waiting: dict[str, int] = field(default_factory=dict)  # positions by message id
    due: dict[int, float] = field(default_factory=dict)
    deliveries: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.unsent = deque(range(len(self.batches)))
        self.held: list[int] = []  # until their sites are back
        self.pool = [] if self.transport.deployed else self.transport.simulated_nodes()

    def send(self, before: int, at_once: int) -> None:
        ready, self.held = self.held, []
        while self.unsent and self.unsent[0] < before and len(self.due) < at_once:
            ready.append(self.unsent.popleft())
            self.due[ready[-1]] = time.monotonic() + self.transport.timeout
        online = set(self.transport.grid.get_node_ids()) if ready and not self.pool else set()
        for position in ready:
            node = self.batches[position].node
            if self.pool or node in online:
                self._push(position, node or self.pool[self.deliveries.total() % len(self.pool)])
            elif self.watch.is_needed(position):
                self.held.append(position)
            else:
                self._fail(position, "was offline for {}", offline=True)

    def collect(self) -> bool:
        ids = list(self.waiting)
        messages = list(self.transport.grid.pull_messages(ids)) if ids else []
        for message in messages:
            position = self.waiting.pop(message.metadata.reply_to_message_id, None)
            if position is not None:
                (self._open_error if message.has_error() else self._open)(position, message)
                self.renew()
        return bool(messages)

    def renew(self) -> None:
        """Simulated clients queue for their workers, so there the deadline is on silence."""
        if self.pool:
            self.due = dict.fromkeys(self.due, time.monotonic() + self.transport.timeout)

    def expire(self, head: int) -> None:
        late = [position for position, due in self.due.items() if due < time.monotonic()]
        for position in (p for p in late if p == head or not self.pool):
            self.waiting = {id: own for id, own in self.waiting.items() if own != position}
            self.held = [own for own in self.held if own != position]
            what = f"sent no reply to {{}} within {self.transport.timeout:g} s"
            self._fail(position, f"{what}. If it needs longer, raise clients.timeout")

    def _push(self, position: int, node: int) -> None:
        batch, transport = self.batches[position], self.transport
        # Flower must not expire a message that is waiting for a worker. A site's may lapse.
        ttl = transport.timeout * (MAX_IN_FLIGHT + 1 if self.pool else 1)
        message = Message(batch.content(), node, batch.header.kind, ttl=ttl + 1)
        self.deliveries[position] += 1
        ids = list(transport.grid.push_messages([message]))
        if ids and ids[0]:
            self.waiting[ids[0]] = position
            transport.bytes_down += batch.size
        else:
            self._lose(position, "Flower did not accept the message.")

    def _open(self, position: int, message: Message) -> None:
        try:
            reply = Reply.read(message.content)
            problem = self.watch.validator(reply)
        except Exception as error:  # a site can send anything
            problem = f"it is unreadable ({type(error).__name__})"
        if problem:
            self._fail(position, "sent a bad reply to {}", f"{problem}.")
        else:
            self.transport.bytes_up += Body.read(message.content).size
            self.arrived[position] = reply
            del self.due[position]

    def _open_error(self, position: int, message: Message) -> None:
        code, reason = message.error.code, _reason(message)
        if code in LOST:
            self._lose(position, reason)
        elif code == DECLINED:
            self._fail(position, "declined {}", reason, declined=True)
        else:
            self._fail(position, "failed in {}", reason)

    def _lose(self, position: int, reason: str) -> None:
        """Send it again. Only a site that is needed is waited for, if it is offline."""
        if not self.pool and self.deliveries[position] < MAX_DELIVERIES:
            self.held.append(position)
        else:
            self._fail(position, "failed in {}", reason)

    def _fail(self, position: int, what: str, why: str = "", **kind: bool) -> None:
        words = what.format(f"`{self.batches[position].actions}`") + (f": {why}" if why else ".")
        fatal = bool(self.pool) and why.startswith(WORKER_DIED)
        self.watch.failed(position, Failure(words, fatal=fatal, **kind))
        self.arrived[position] = None
        del self.due[position]


def _reason(reply: Message) -> str:
    reason = reply.error.reason or f"Flower's error code {reply.error.code}"
    if "ActorDiedError" in reason or "OutOfMemoryError'" in reason:
        reason = (
            f"{WORKER_DIED}. If memory ran out, lower clients.batch-size or "
            f"clients.at-once. Ray says: {reason}"
        )
    return printable(" ".join(reason.split()))[:MAX_REASON]

"""A sum of replies that the server cannot tell apart: Flower's SecAgg+, over our own exchanges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import FitIns, Parameters, bytes_to_ndarray, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server.compat.legacy_context import LegacyContext
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey

from fedsyn.protocol.local_grid import context_with
from fedsyn.protocol.masking import (
    FACTOR,
    OUT_OF_RANGE,
    RANGE,
    WHOLE_RANGE,
    as_fit_result,
    strong_masks,
)
from fedsyn.protocol.messages import (
    DRAW,
    GRIDS,
    SHARES,
    Body,
    Payload,
    Reply,
    Request,
    RequestBatch,
    action_of,
)
from fedsyn.server.progress import ProgressPhase
from fedsyn.server.summed_clients import Summed, record_summed, summed_before
from fedsyn.training.averaging import Weights
from fedsyn.utils.errors import RunError

if TYPE_CHECKING:
    from fedsyn.server.client_info import ClientInfo
    from fedsyn.server.clients import Clients
    from fedsyn.server.queries import Query

FLOWERS_WORKFLOW = "flwr.server.workflow.secure_aggregation.secaggplus_workflow"
LEVELS, MODULUS = 2**30, 2**42  # Flower rounds to int32; the sum has room for 4,095 clients
WHOLE_LEVELS, WHOLE_MODULUS = int(2 * WHOLE_RANGE), 2**50  # and this for 511


class _StartAgain(Exception):
    """Flower cannot unmask if a client left before sharing its keys. No vector has been sent."""


class SecureSum:
    """To Flower's workflow, this is both the grid and the strategy."""

    def __init__(
        self, clients: "Clients", query: "Query", factor: Callable[["ClientInfo"], float]
    ) -> None:
        self.clients, self.query, self.factor = clients, query, factor
        self.range = WHOLE_RANGE if query.shares_noise else clients.config.federation.secure_range
        self.grids: dict[str, float] = {}  # of a sum with shared noise, whose values are whole
        self.earlier: Summed | None = None
        self.draws: list[str] = []
        self.sizes = {name: math.prod(query.shapes[name]) for name in sorted(query.shapes)}
        self.counted: list[ClientInfo] = []
        self.mean: np.ndarray | None = None
        self.request = clients.next_request(action_of(query.kind))

    def over(self, members: Sequence["ClientInfo"]) -> tuple[Weights, list["ClientInfo"]]:
        """Return Σ factor × reply, and the members whose replies are in it."""
        action = action_of(self.query.kind)
        with self.clients.progress.phase(action, len(members), "clients") as phase:
            if self.query.shares_noise:
                self._keep_to_earlier_clients(members)
            while not self._attempt(self.clients.present(members), phase):
                pass
        assert self.mean is not None
        parts = torch.from_numpy(self.mean * len(self.counted)).split(list(self.sizes.values()))
        totals, shapes = dict(zip(self.sizes, parts, strict=True)), self.query.shapes
        totals |= {name: totals[name].round() * grid for name, grid in self.grids.items()}
        return {
            name: own.float().view(tuple(shapes[name])) for name, own in totals.items()
        }, self.counted

    def _keep_to_earlier_clients(self, members: Sequence["ClientInfo"]) -> None:
        """If the sum was unmasked before the run was resumed, it must be of the same clients."""
        self.earlier = summed_before(self.clients.folder.secure_sums, self.request)
        for client in self.clients.present(members) if self.earlier else ():
            if self.earlier and client.id not in self.earlier.clients:
                report = f"{client.name} was missing from this sum before the run was resumed."
                self.clients.dropouts.missing[client.id] = report

    def _record_clients(self) -> None:
        replayed = len(set(self.draws).intersection(self.earlier.draws if self.earlier else ()))
        if 0 < replayed < len(self.draws):
            raise RunError(
                "A client has lost the share of noise that it sent before the run was resumed, and "
                "a second sum would weaken the others' guarantee. Restore its state, or start a "
                "new run."
            )
        summed = Summed([client.id for client in self.counted], self.shares, self.draws)
        record_summed(self.clients.folder.secure_sums, self.request, summed)

    def _attempt(self, members: list["ClientInfo"], phase: ProgressPhase) -> bool:
        if (count := len(members)) < 2:
            raise RunError(f"Secure aggregation needs two clients in each sum, and has {count}.")
        transport, self.phase = self.clients.transport, phase
        pool = [] if transport.deployed else transport.simulated_nodes(len(self.clients.all))
        self.by_node = {client.node or pool[client.id]: client for client in members}
        threshold = self.clients.dropouts.fewest_of(count)
        self.shares = self.clients.dropouts.shares_among(count)
        if self.earlier:
            self.shares, threshold = self.earlier.shares, len(self.earlier.clients)
        if count < threshold:
            raise RunError(
                f"Only {count} of the {threshold} clients of an earlier sum are present."
            )
        context = LegacyContext(context_with({}), strategy=self)  # type: ignore[arg-type]
        context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: 1})
        context.state[MAIN_PARAMS_RECORD] = ArrayRecord()
        try:
            with strong_masks(FLOWERS_WORKFLOW) as flower:
                is_whole = self.query.shares_noise
                levels, modulus = (WHOLE_LEVELS, WHOLE_MODULUS) if is_whole else (LEVELS, MODULUS)
                ranges = {"quantization_range": levels, "modulus_range": modulus}
                flower.SecAggPlusWorkflow(
                    1.0, threshold, max_weight=1.0, clipping_range=self.range, **ranges
                )(self, context)
        except _StartAgain:
            return False
        if self.mean is None:  # Flower only logs it
            raise RunError(
                f"Secure aggregation halted: fewer than {threshold} of its {count} clients stayed "
                "to the end, so their masks cannot be removed."
            )
        # A mask that was left on is, all but surely, far beyond the range.
        if not (np.abs(self.mean) <= self.range * 1.001).all():
            raise RunError("Secure aggregation failed: a client's masks did not cancel.")
        return True

    def configure_fit(self, *_: Any) -> list[tuple[Any, FitIns]]:
        empty = FitIns(Parameters([], ""), {})
        return [(SimpleNamespace(node_id=node), empty) for node in self.by_node]

    def aggregate_fit(self, _: int, results: list[Any], failures: Any) -> tuple[None, dict]:
        (self.mean,) = parameters_to_ndarrays(results[0][1].parameters)
        return None, {}

    def send_and_receive(self, messages: list[Message], timeout: None) -> list[Message]:
        asked = {self.by_node[message.metadata.dst_node_id].id: message for message in messages}
        members = [self.clients.all[id] for id in sorted(asked)]
        records: list[Any] = [asked[client.id].content[RECORD_KEY_CONFIGS] for client in members]
        stage = records[0][Key.STAGE]
        if stage == Stage.UNMASK and self.query.shares_noise:
            self._record_clients()
        collects = stage == Stage.COLLECT_MASKED_VECTORS
        batches = [
            replace(
                batch,
                node=asked[client.id].metadata.dst_node_id,
                masking=ConfigRecord({**record, **(self._terms(client) if collects else {})}),
            )
            for client, batch, record in zip(
                members, self._batches(members, collects), records, strict=True
            )
        ]
        validator = self._expect_vector if collects else _expect_keys
        replies = list(self.clients.deliver(members, batches, self.phase.heartbeat, validator))
        if collects:
            self.counted = [client for client, _ in replies]
            self.draws = [str(reply.payload.values.get(DRAW)) for _, reply in replies]
        elif stage != Stage.UNMASK and len(replies) < len(members):
            raise _StartAgain
        return [Message(self._for_flower(c, reply), reply_to=asked[c.id]) for c, reply in replies]

    def _batches(self, members: list["ClientInfo"], collects: bool) -> list[RequestBatch]:
        clients, query = self.clients, self.query
        if collects:
            shares = {SHARES: self.shares} if query.shares_noise else {}
            payload = replace(query.payload, values=query.payload.values | shares)
            return clients.batches(query.kind, members, payload, self.request)
        headers = (replace(clients.common, kind="query.mask", client=c.id) for c in members)
        return [RequestBatch([Request(header, Body.of(Payload()))]) for header in headers]

    def _terms(self, client: "ClientInfo") -> dict[str, float]:
        return {FACTOR: self.factor(client), RANGE: self.range}

    def _expect_vector(self, reply: Reply) -> str | None:
        if reply.payload.values.get(OUT_OF_RANGE):
            return None
        found = [(part.shape, part.dtype) for part in map(bytes_to_ndarray, _masked_parts(reply))]
        expected = [((1,), np.int64), ((sum(self.sizes.values()),), np.int64)]
        shapes = {name: list(shape) for name, shape in self.query.shapes.items()}
        fits = found == expected and reply.payload.values["shapes"] == shapes
        if fits and self.query.shares_noise:
            grids = {name: float(reply.payload.values[GRIDS][name]) for name in self.sizes}
            if not all(0 < grid < math.inf for grid in grids.values()):
                return "its grid is out of range"
            self.grids = self.grids or grids
            return None if grids == self.grids else "its noise is not the others'"
        return None if fits else "what it masked has other shapes"

    def _for_flower(self, client: "ClientInfo", reply: Reply) -> RecordDict:
        if reply.payload.values.get(OUT_OF_RANGE):
            raise RunError(
                f"{client.name} has a value beyond ±{self.range:g}, which secure aggregation would "
                "clip. Raise federation.secure-range."
            )
        content = as_fit_result([])
        masked = reply.masking or ConfigRecord({Key.MASKED_PARAMETERS: _masked_parts(reply)})
        content[RECORD_KEY_CONFIGS] = masked
        return content


def _masked_parts(reply: Reply) -> list[bytes]:
    return [reply.payload.tensors[name].numpy().tobytes() for name in ("weight", "vector")]


def _expect_keys(reply: Reply) -> str | None:
    return None if reply.masking else "it holds no keys"

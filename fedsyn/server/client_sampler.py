"""A round under client-level DP, in which nothing may record who took part."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from fedsyn.privacy.client_level import PrivateMean
from fedsyn.privacy.ledger import Ledger
from fedsyn.privacy.randomness import SecureRng
from fedsyn.protocol.messages import Payload, Reply
from fedsyn.server.transport import Failure, Transport, Watch
from fedsyn.server.validation import expect_shapes
from fedsyn.training.averaging import Weights
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed

if TYPE_CHECKING:
    from fedsyn.server.clients import Clients


def mean_request(round: int) -> str:
    """Return the name of a round's release in the server's ledger."""
    return f"{round}/mean"


class PoissonClientSampler:
    """Its clients keep no state, and the traffic that is counted is that of an average round."""

    def __init__(self, clients: "Clients", weights: Weights) -> None:
        self.clients, self.weights = clients, weights
        self.config, self.progress = clients.config, clients.progress
        minimum = self.config.clients.min_replies
        self.spare = max(len(clients.active) - minimum, 0) if minimum else 0

    def mean_update(self, mechanism: PrivateMean) -> Weights:
        ledger, round = Ledger(self.clients.folder.ledger()), self.progress.round
        if self.config.dp_guarantee and self.config.dp_guarantee.reproducible:
            mechanism.rng = SecureRng(derive_seed(self.config.seed, "mean", round))
        try:
            with ledger.spending():
                if not ledger.is_used_up({"training": [mechanism.phase]}, mean_request(round)):
                    return mechanism(self.weights, self._updates)
        finally:  # a client in this process seeds the generator by its id, and checkpoints keep it
            torch.manual_seed(derive_seed(self.config.seed, "after the mean", round))
        self.progress.note(
            f"No client trained in round {round}: one that was lost and done again used up ε."
        )
        return {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}

    def _updates(self, ids: Sequence[int]) -> Iterator[Weights]:
        """These have no noise, so only the mechanism may see them."""
        clients, settings, weights = self.clients, self.config.clients, self.weights
        number = self.progress.round
        members = [clients.all[id] for id in ids if clients.all[id].takes_part_in(number)]
        uncounted = Transport(clients.transport.grid, settings.timeout, settings.at_once)
        with self.progress.phase("train", 0, "clients") as phase:
            payload = Payload({"proximal": 0.0}, weights)
            batches = clients.batches("train", members, payload, clients.next_request("train"))
            watch = Watch(self._failed, phase.watch, lambda _: not self.spare, self._validate)
            for reply in uncounted.exchange(batches, watch):
                # One without rows must not count as a short update.
                if reply and (own := reply.payload.tensors):
                    yield {name: own[name] - tensor for name, tensor in weights.items()}
        size = sum(tensor.nbytes for tensor in weights.values())
        expected = round(settings.fraction * len(clients.all) * size)
        clients.transport.bytes_up += expected
        clients.transport.bytes_down += expected

    def _failed(self, position: int, failure: Failure) -> None:
        """The divisor is fixed, so one that fails counts as one that was not sampled."""
        if failure.fatal or not self.spare:
            unnamed = re.sub(r"Site \d+: ", "", failure.words)
            raise RunError(f"A client {unnamed}")
        self.spare -= 1

    def _validate(self, reply: Reply) -> str | None:
        shapes = {name: tensor.shape for name, tensor in self.weights.items()}
        return expect_shapes(shapes)(reply) if reply.payload.tensors else None

"""What a strategy can ask of the clients sampled for a round. Each call is one exchange."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from fedsyn.data.examples import Text
from fedsyn.errors import RunError
from fedsyn.federation.messages import Payload
from fedsyn.training.averaging import Weights, weighted_sum
from fedsyn.training.objectives import Lesson, encode_lesson

if TYPE_CHECKING:
    from fedsyn.federation.clients import Client, Clients
    from fedsyn.federation.holder import Step


@dataclass(frozen=True)
class Cohort:
    """A member's share is n_k / Σn over the members. Replies come in the order of their ids."""

    clients: "Clients"
    members: list["Client"]

    def train(self, keep_optimizer: bool = False) -> None:
        """Each trains its own model on its own rows, by default with a fresh optimizer."""
        request = Payload({"keep_optimizer": keep_optimizer})
        list(self.clients.ask("train", self.members, request, self._work(), "examples"))

    def train_from(
        self, weights: Weights, proximal: float = 0.0
    ) -> Iterator[tuple[float, Weights]]:
        """Each member's share, and its weights after training on its rows from `weights`.

        (proximal / 2)·‖w − weights‖² is added to its loss.
        """
        request = Payload({"proximal": proximal}, weights)
        for client, reply in self.clients.ask(
            "train", self.members, request, self._work(), "examples"
        ):
            shapes = {name: tensor.shape for name, tensor in reply.tensors.items()}
            if shapes != {name: tensor.shape for name, tensor in weights.items()}:
                raise RunError(f"{client.name} sent the weights of another model.")
            yield self._share(client), reply.tensors

    def average_from(self, weights: Weights, proximal: float = 0.0) -> Weights:
        """The mean, by shares, of what `train_from` gives."""
        return weighted_sum(self.train_from(weights, proximal))

    def score(self, texts: Sequence[Text]) -> Iterator[tuple[float, Tensor]]:
        """Each member's share, and its logits [texts, labels]."""
        work = [len(texts)] * len(self.members)
        request = Payload({"texts": texts})
        for client, reply in self.clients.ask("query.score", self.members, request, work, "texts"):
            logits = reply.tensors["logits"]
            if logits.shape != (len(texts), self.clients.classes) or not logits.isfinite().all():
                raise RunError(f"{client.name} sent logits that are misshapen or not finite.")
            yield self._share(client), logits

    def mean_logits(self, texts: Sequence[Text]) -> Tensor:
        """Over the members, all alike whatever their shares."""
        share = 1 / len(self.members)
        return weighted_sum((share, {"": logits}) for _, logits in self.score(texts))[""]

    def distil(self, texts: Sequence[Text], objective: Lesson, passes: int) -> None:
        """Each trains on the texts, with one optimizer for all of a round's distillation."""
        values, tensors = encode_lesson(objective)
        request = Payload({"texts": texts, "lesson": values, "passes": passes}, tensors)
        work = [len(texts) * passes] * len(self.members)
        list(self.clients.ask("train.distil", self.members, request, work, "texts"))

    def run(self, step: "Step", request: Payload | None = None) -> list[tuple[float, Payload]]:
        """Each member's share, and its answer from one of the strategy's own `@client_step`s."""
        request = request or Payload()
        named = Payload({"step": step.__name__, "values": request.values}, request.tensors)
        replies = self.clients.ask("query.step", self.members, named)
        return [(self._share(client), reply) for client, reply in replies]

    def by_model(self) -> dict[str, "Cohort"]:
        models = dict.fromkeys(client.model for client in self.members)
        return {m: Cohort(self.clients, [c for c in self.members if c.model == m]) for m in models}

    def _share(self, client: "Client") -> float:
        return client.examples / self._size

    @cached_property
    def _size(self) -> int:
        return sum(member.examples for member in self.members)

    def _work(self) -> list[int]:
        settings = self.clients.config.clients
        return [settings.settings_of(c.id).examples_read(c.examples) for c in self.members]

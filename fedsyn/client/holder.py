"""A strategy's own client-side steps, and what they may see of a client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING
from uuid import uuid4

import torch
from torch import Tensor

from fedsyn.data.examples import Examples
from fedsyn.data.units import units_of
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.mechanism import Clipper, Gaussian, Share
from fedsyn.privacy.randomness import SecureRng
from fedsyn.privacy.sums import Factors, bounded_products, bounded_sum, products
from fedsyn.protocol.messages import DRAW, GRIDS, SHARES, Payload
from fedsyn.runs.budgets import shares_noise
from fedsyn.strategy import Step
from fedsyn.utils.errors import Declined, RunError

if TYPE_CHECKING:
    from fedsyn.client.handler import RequestHandler


class Holder:
    """A client, as a step sees it. A step reads the model and must not change it."""

    def __init__(self, handler: "RequestHandler", holders: int = 0) -> None:
        """With `holders`, the noise of its sums is shared among so many clients."""
        self.labels = handler.worker.task.label_names
        self._handler = handler
        self._seeds = count(handler.seed)
        self._holders = holders
        self._shares: dict[int, tuple[Tensor, Share]] = {}  # by the tensor that stands for each

    @property
    def classifier(self) -> Classifier:
        return self._handler.classifier

    @property
    def rows(self) -> Examples:
        self._refuse_if_private()
        return self._examples()

    @property
    def embeddings(self) -> Tensor:
        """Of `rows`, by the embedder beneath the run's closed-form head."""
        self._refuse_if_private()
        return self._handler.head_embeddings()

    def private_sum(
        self, vector_of: Callable[[Examples], Tensor], size: int, bound: float
    ) -> Tensor:
        """The sum over units of `vector_of(the unit's rows)`, each clipped to a norm of `bound`.

        In a private run it is charged to the ledger and has noise; the strategy's `releases` says
        how often that may happen. The vectors have `size` entries.
        """
        examples = self._examples()
        return self._sum(
            (vector_of(examples.take(unit)) for unit in units_of(examples)), size, bound
        )

    def embedded_sum(
        self, embedder: str, vector_of: Callable[[Tensor, Tensor], Tensor], size: int, bound: float
    ) -> Tensor:
        """The same, of `vector_of(the embeddings of the unit's rows, their labels)`."""

        def vectors() -> Iterator[Tensor]:
            examples, handler = self._examples(), self._handler
            embedded = handler.worker.embeddings(handler.header.client, embedder)
            labels = torch.from_numpy(examples.labels)
            for unit in map(torch.from_numpy, units_of(examples)):
                yield vector_of(embedded[unit], labels[unit])

        return self._sum(vectors(), size, bound)

    def product_sum(self, factors: Factors, releases: int) -> Tensor:
        """Σ a bᵀ over the two factors of each row's embedding and label.

        In a private run each unit's part is clipped to a norm of 1. The sum counts as that many
        `releases`, and has that much less noise.
        """
        if type(releases) is not int or releases < 1:
            raise RunError("A sum takes a whole number of releases, and at least one.")
        examples, rows = self._examples(), self._handler.head_embeddings()
        labels, persons = torch.from_numpy(examples.labels), examples.persons
        if not self._handler.worker.config.dp_guarantee:
            return products(factors, rows, labels).float()
        units = torch.arange(len(labels)) if persons is None else torch.from_numpy(persons)
        add_up = partial(bounded_products, factors, rows, labels, units)
        return self._release(add_up, products(factors, rows[:0], labels[:0]).shape, 1.0, releases)

    def shares_in(self, answer: Payload) -> Payload:
        """The step's answer, with the share for which each of its tensors stands."""
        sums = [self._shares.pop(id(tensor), None) for tensor in answer.tensors.values()]
        shares = [own[1] for own in sums if own and not own[0]._version]
        if len(shares) < len(sums):
            raise RunError(
                "Where the noise is shared, a step must answer with its private sums as they are."
            )
        named = dict(zip(answer.tensors, shares, strict=True))
        grids = {name: own.grid for name, own in named.items()}
        values = {SHARES: self._holders, GRIDS: grids, DRAW: uuid4().hex}
        return Payload(values, {name: own.multiples for name, own in named.items()})

    def _sum(self, vectors: Iterator[Tensor], size: int, bound: float) -> Tensor:
        return self._release(partial(bounded_sum, vectors, size), (size,), bound, 1)

    def _release(
        self, add_up: Callable[[Clipper], Tensor], shape: Sequence[int], norm: float, releases: int
    ) -> Tensor:
        handler, bound = self._handler, Clipper(norm)
        if not handler.worker.config.dp_guarantee:
            return add_up(bound).float()
        if handler.privacy is None:
            raise RunError("Where whole clients are protected, none may release a sum of its own.")
        phase = Phase(1.0, handler.budget().release.noise, releases)
        rng = SecureRng(next(self._seeds) if handler.privacy.reproducible else None)
        mechanism = Gaussian(bound, partial(handler.charge, kind="sum", shares=self._holders), rng)
        if handler.ledger.is_used_up({"sum": [phase]}, handler.header.request):
            # It reads no row, but the others' guarantee counts on its share of the noise.
            handler.used_up, zeros = True, torch.zeros(tuple(shape))
            mechanism, add_up = replace(mechanism, charge=lambda phase: None), lambda bound: zeros
        if not self._holders:
            return mechanism.sum(phase, add_up)
        # A share has too little noise for the step to see, or to compute with.
        stand_in = torch.full(tuple(shape), torch.nan)
        self._shares[id(stand_in)] = stand_in, mechanism.share(phase, add_up, self._holders)
        return stand_in

    def _refuse_if_private(self) -> None:
        if self._handler.worker.config.dp_guarantee:
            raise RunError("In a private run a step reaches rows only through `private_sum`.")

    def _examples(self) -> Examples:
        return self._handler.worker.examples(self._handler.header.client)


def run_step(handler: "RequestHandler", request: Payload, built_in: Mapping[str, Step]) -> Payload:
    """One of its strategy's or, in a run with a closed-form head, one that is `built_in`."""
    name, config = request.values["step"], handler.worker.config
    step = getattr(handler.worker.strategy, name, None)
    if not getattr(step, "is_client_step", False):
        step = built_in.get(name) if config.server.head == "ridge" else None
    if step is None:
        raise RunError(f"Its strategy has no @client_step named {name!r}.")
    if step is built_in.get("accuracy_alone") and not config.federation.score_sites:
        raise Declined("The run does not score its sites.")
    holders = request.values.get(SHARES, 0)
    is_allowed = type(holders) is int and 1 <= holders < config.clients.count
    if holders != 0 and not (is_allowed and shares_noise(config)):
        raise Declined("The run's terms do not allow that share of the noise.")
    answer = step(
        holder := Holder(handler, holders), Payload(request.values["values"], request.tensors)
    )
    return holder.shares_in(answer) if holders else answer

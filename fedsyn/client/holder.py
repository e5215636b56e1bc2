"""A strategy's own client-side steps, and what they may see of a client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from uuid import uuid4

import torch
from torch import Tensor

from fedsyn.client.handler import RequestHandler
from fedsyn.client.local_baseline import trained_alone, untrained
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
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined, RunError


class Holder:
    """A client, as a strategy's code at that client sees it."""

    def __init__(
        self, handler: RequestHandler, holders: int = 0, trainer: Trainer | None = None
    ) -> None:
        """The noise of its sums is shared among `holders` clients, if that is given."""
        self.id, self.seed = handler.header.client, handler.seed
        self.config, self.labels = handler.worker.config, handler.worker.task.label_names
        self.problem = handler.worker.problem
        self._handler, self._trainer = handler, trainer
        self._seeds = count(handler.seed)
        self._holders = holders
        self._shares: dict[int, tuple[Tensor, Share]] = {}  # by the tensor that stands for each

    @cached_property
    def classifier(self) -> Classifier:
        if self._trainer:
            return self._trainer.classifier
        model = self._handler.classifier
        self._handler.worker.mark(self.id, None)  # so that no change by a step outlasts it
        return model

    @property
    def trainer(self) -> Trainer:
        if not self._trainer:
            raise RunError("Only a step that `cohort.update_with` runs may change the model.")
        return self._trainer

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that it keeps. Changes last only where the model may change too."""
        return self._handler.state

    @property
    def rows(self) -> Examples:
        self._refuse_if_private()
        return self._examples()

    @property
    def embeddings(self) -> Tensor:
        """The embeddings of `rows`, by the embedder beneath the run's closed-form head."""
        self._refuse_if_private()
        return self._handler.head_embeddings()

    def new_classifier(self) -> Classifier:
        return untrained(self._handler)

    def trained_alone(self, rounds: Sequence[int], rows: Examples) -> Classifier:
        """Return a new model, trained on those rows as the strategy `local` would train it."""
        return trained_alone(self._handler, rounds, rows)

    def private_sum(
        self, vector_of: Callable[[Examples], Tensor], size: int, bound: float
    ) -> Tensor:
        """Sum `vector_of(the unit's rows)` over the units, each clipped to a norm of `bound`.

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
        """As `private_sum`, but `vector_of` takes the embeddings and labels of a unit's rows."""

        def vectors() -> Iterator[Tensor]:
            examples, handler = self._examples(), self._handler
            embedded = handler.worker.embeddings(handler.header.client, embedder)
            labels = torch.from_numpy(examples.labels)
            for unit in map(torch.from_numpy, units_of(examples)):
                yield vector_of(embedded[unit], labels[unit])

        return self._sum(vectors(), size, bound)

    def embedded_product_sum(self, embedder: str, factors: Factors) -> Tensor:
        """Sum a bᵀ over its rows, where a, b = `factors(embeddings, labels)`. It is one release."""
        embedded = self._handler.worker.embeddings(self.id, embedder)
        return self._product_sum(factors, embedded, releases=1)

    def feature_sum(self, factors: Factors) -> Tensor:
        """Sum a bᵀ over its rows, where a, b = `factors(features, labels)`. It is one release."""
        if not self._handler.worker.strategy.spec.sends_features:
            raise RunError("To use `feature_sum`, a strategy's Spec needs sends_features=True.")
        model, is_private = self.classifier, bool(self.config.dp_guarantee)
        features = model.features(self._handler.worker.tokens(self.id, model), alone=is_private)
        return self._product_sum(factors, features, releases=1)

    def product_sum(self, factors: Factors, releases: int) -> Tensor:
        """The same on `embeddings`. It counts as so many releases, and has that much less noise."""
        if type(releases) is not int or releases < 1:
            raise RunError("A sum takes a whole number of releases, and at least one.")
        return self._product_sum(factors, self._handler.head_embeddings(), releases)

    def _product_sum(self, factors: Factors, rows: Tensor, releases: int) -> Tensor:
        """In a private run, each unit's part is clipped to a norm of 1."""
        examples = self._examples()
        labels, persons = torch.from_numpy(examples.labels), examples.persons
        if not self.config.dp_guarantee:
            return products(factors, rows, labels).float()
        units = torch.arange(len(labels)) if persons is None else torch.from_numpy(persons)
        add_up = partial(bounded_products, factors, rows, labels, units)
        return self._release(add_up, products(factors, rows[:0], labels[:0]).shape, 1.0, releases)

    def shares_in(self, answer: Payload) -> Payload:
        """Replace each placeholder in a step's answer by this client's share of the noisy sum."""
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
            raise RunError("Under client-level DP, no client may release a sum of its own.")
        if handler.header.action == "distil":  # its result is not kept for a resumed run
            raise RunError("A step of `update_with` cannot spend ε; use `cohort.run` for the sum.")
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
        if self.config.dp_guarantee:
            raise RunError("In a private run a step reaches rows only through `private_sum`.")

    def _examples(self) -> Examples:
        return self._handler.worker.examples(self.id)


def update_with(handler: RequestHandler, request: Payload) -> None:
    step = _find_step(handler, request.values["step"], {})
    own = Payload(request.values["values"], request.tensors)
    handler.distil_by(lambda trainer: step(Holder(handler, trainer=trainer), own))


def _find_step(handler: RequestHandler, name: str, built_in: Mapping[str, Step]) -> Step:
    """The `built_in` steps are allowed only in a run with a closed-form head."""
    step = getattr(handler.worker.strategy, name, None)
    if not getattr(step, "is_client_step", False):
        step = built_in.get(name) if handler.worker.config.server.head == "ridge" else None
    if step is None:
        raise RunError(f"Its strategy has no @client_step named {name!r}.")
    return step


def run_step(handler: RequestHandler, request: Payload, built_in: Mapping[str, Step]) -> Payload:
    step, config = _find_step(handler, request.values["step"], built_in), handler.worker.config
    holders = request.values.get(SHARES, 0)
    is_allowed = type(holders) is int and 1 <= holders < config.clients.count
    if holders != 0 and not (is_allowed and shares_noise(config)):
        raise Declined("The run's terms do not allow that share of the noise.")
    answer = step(
        holder := Holder(handler, holders), Payload(request.values["values"], request.tensors)
    )
    return holder.shares_in(answer) if holders else answer

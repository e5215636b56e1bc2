"""A strategy's own client-side steps, and what they may see of a client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fedsyn.data.examples import Examples
from fedsyn.data.units import units_of
from fedsyn.errors import Declined, RunError
from fedsyn.federation.messages import Payload
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import SecretStream
from fedsyn.privacy.release import Factors, bounded_products, bounded_sum, noisy_sum, products

if TYPE_CHECKING:
    from fedsyn.federation.site import Site

Step = Callable[["Holder", Payload], Payload]
S = TypeVar("S", bound=Step)


def client_step(step: S) -> S:
    """Mark a function in a strategy's class as one that `Cohort.run` may have clients run."""
    step.is_client_step = True  # type: ignore[attr-defined]
    return staticmethod(step)  # type: ignore[return-value]


class Holder:
    """A client, as a step sees it. A step reads the model and must not change it."""

    def __init__(self, site: "Site") -> None:
        self.labels = site.worker.task.label_names
        self._site = site
        self._seeds = count(site.seed)

    @property
    def classifier(self) -> Classifier:
        return self._site.classifier

    @property
    def rows(self) -> Examples:
        self._refuse_if_private()
        return self._examples()

    @property
    def embeddings(self) -> Tensor:
        """Of `rows`, by the embedder beneath the run's closed-form head."""
        self._refuse_if_private()
        return self._site.head_embeddings()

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
            examples, site = self._examples(), self._site
            embedded = site.worker.embeddings(site.address.client, embedder)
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
        examples, rows = self._examples(), self._site.head_embeddings()
        labels, persons = torch.from_numpy(examples.labels), examples.persons
        if not self._site.worker.config.guarantee:
            return products(factors, rows, labels).float()
        units = torch.arange(len(labels)) if persons is None else torch.from_numpy(persons)
        exact = partial(bounded_products, factors, rows, labels, units)
        return self._release(exact, products(factors, rows[:0], labels[:0]).shape, 1.0, releases)

    def _sum(self, vectors: Iterator[Tensor], size: int, bound: float) -> Tensor:
        return self._release(partial(bounded_sum, vectors, size, bound), (size,), bound, 1)

    def _release(
        self, exact: Callable[[], Tensor], shape: Sequence[int], bound: float, releases: int
    ) -> Tensor:
        site = self._site
        if not site.worker.config.guarantee:
            return exact().float()
        if site.privacy is None:
            raise RunError("Where whole clients are protected, none may release a sum of its own.")
        phase = Phase(1.0, site.budget().release.noise, releases)
        if site.ledger.is_used_up([phase], site.address.request):
            site.used_up = True
            return torch.zeros(tuple(shape))
        secret = SecretStream(next(self._seeds) if site.privacy.reproducible else None)
        return noisy_sum(exact, bound, phase, site.charge, secret)

    def _refuse_if_private(self) -> None:
        if self._site.worker.config.guarantee:
            raise RunError("In a private run a step reaches rows only through `private_sum`.")

    def _examples(self) -> Examples:
        return self._site.worker.examples(self._site.address.client)


def run_step(site: "Site", request: Payload, built_in: Mapping[str, Step]) -> Payload:
    """One of its strategy's or, in a run with a closed-form head, one that is `built_in`."""
    name, own = request.values["step"], Payload(request.values["values"], request.tensors)
    step = getattr(site.worker.strategy, name, None)
    if step is not None and getattr(step, "is_client_step", False):
        return step(Holder(site), own)
    if name == "accuracy_alone" and not site.worker.config.federation.score_sites:
        raise Declined("The run does not score its sites.")
    if name in built_in and site.worker.config.server.head == "ridge":
        return built_in[name](Holder(site), own)
    raise RunError(f"Its strategy has no @client_step named {name!r}.")

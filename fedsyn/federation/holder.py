"""A strategy's own client-side steps, and what they may see of a client."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fedsyn.data.examples import Examples
from fedsyn.data.units import units_of
from fedsyn.errors import RunError
from fedsyn.federation.messages import Payload
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import SecretStream
from fedsyn.privacy.release import bounded_sum, noisy_sum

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
        if self._site.worker.config.guarantee:
            raise RunError("In a private run a step reaches rows only through `private_sum`.")
        return self._examples()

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

    def _sum(self, vectors: Iterator[Tensor], size: int, bound: float) -> Tensor:
        site = self._site
        if not site.worker.config.guarantee:
            return bounded_sum(vectors, size, bound)
        if site.privacy is None:
            raise RunError("Where whole clients are protected, none may release a sum of its own.")
        noise = site.budget().release.noise
        if site.ledger.is_used_up([Phase(1.0, noise, 1)], site.address.request):
            site.used_up = True
            return torch.zeros(size)
        secret = SecretStream(next(self._seeds) if site.privacy.reproducible else None)
        return noisy_sum(vectors, size, bound, noise, site.charge, secret)

    def _examples(self) -> Examples:
        return self._site.worker.examples(self._site.address.client)


def run_step(site: "Site", request: Payload) -> Payload:
    step = getattr(site.worker.strategy, request.values["step"], None)
    if step is None or not getattr(step, "is_client_step", False):
        raise RunError(f"Its strategy has no @client_step named {request.values['step']!r}.")
    return step(Holder(site), Payload(request.values["values"], request.tensors))

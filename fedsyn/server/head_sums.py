"""The server's side of the exchanges that fit a head."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedsyn.protocol.messages import Payload
from fedsyn.server.cohort import Cohort
from fedsyn.server.validation import Shapes
from fedsyn.strategy import Step
from fedsyn.utils.errors import BudgetUsedUp, RunError

LARGEST_SENT = 16  # a quarter of the default federation.secure-range
DEVIATIONS = 10  # noise stays within so many standard deviations


@dataclass(frozen=True)
class HeadSums:
    """Sums over all rows of a cohort, in float64."""

    cohort: Cohort

    @property
    def size(self) -> int:
        """The number of rows or persons, as the clients disclosed it."""
        if not (size := sum(client.examples for client in self.cohort.present)):
            raise RunError("No client sent its sums; raise clients.min-replies.")
        return size

    def tensors(self, step: Step, request: Payload, shapes: Shapes) -> dict[str, Tensor]:
        # A power of two, which changes no digit.
        largest = self.size + DEVIATIONS * self.cohort.noise_deviation(1)
        scale = 2.0 ** math.floor(math.log2(LARGEST_SENT / largest))
        scale = 1.0 if self.cohort.clients.shares_noise else scale  # whose sums have no range
        scaled = Payload(request.values | {"scale": scale}, request.tensors)
        self.cohort.clients.used_up = False
        sums = self.cohort.add_up(step, scaled, shapes)
        if self.cohort.clients.used_up:  # that client's noise would pass for its sum
            raise BudgetUsedUp(
                "Sums that were lost and made again have used up a client's ε, so the head cannot "
                "be finished. A new run would spend ε anew."
            )
        return {name: own.double() / scale for name, own in sums.items()}

    def product(
        self, step: Step, tensors: dict[str, Tensor], shape: list[int], releases: int, **values: Any
    ) -> Tensor:
        """Add up the replies of a step that returns a `product_sum`."""
        request = Payload({"releases": releases, **values}, tensors)
        return self.tensors(step, request, {"sum": shape})["sum"]

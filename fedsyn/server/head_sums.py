"""The server's side of the exchanges that fit a head."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedsyn.privacy.sizes import size_phase
from fedsyn.protocol.messages import Payload
from fedsyn.runs.budgets import budget_of
from fedsyn.server.client_info import ClientInfo
from fedsyn.server.cohort import Cohort
from fedsyn.server.validation import Shapes
from fedsyn.strategy import Step
from fedsyn.utils.errors import BudgetUsedUp, RunError

LARGEST_SENT = 16  # a quarter of the default federation.secure-range
DEVIATIONS = 10  # noise stays within so many standard deviations
LARGEST_TERM = 1e4  # that a row adds to an entry without clipping; its features have a norm near 1
LARGEST_REAL_TERM = 1e12  # a regression's values may lie far outside their range, and are squared
PUBLIC_SIZE_ERROR = 1000  # a holder may have so many times the rows of its public size

Keep = Callable[[ClientInfo, dict[str, Tensor]], None]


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

    def tensors(
        self, step: Step, request: Payload, shapes: Shapes, keep: Keep | None = None
    ) -> dict[str, Tensor]:
        """`keep` is given each client's own sums, if they are sound."""
        scale = self._scale()
        scaled = Payload(request.values | {"scale": scale}, request.tensors)
        self.cohort.clients.used_up = False

        def check(client: ClientInfo, own: dict[str, Tensor]) -> str | None:
            if not (fault := self._fault(scale, client, own)) and keep:
                keep(client, {name: tensor / scale for name, tensor in own.items()})
            return fault

        sums = self.cohort.add_up(step, scaled, shapes, check)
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

    def _scale(self) -> float:
        """Return the power of two, which changes no digit, that fits a secure sum's range."""
        clients = self.cohort.clients
        largest = self.size + DEVIATIONS * self.cohort.noise_deviation(1)
        has_range = clients.config.federation.secure_aggregation and not clients.shares_noise
        return 2.0 ** math.floor(math.log2(LARGEST_SENT / largest)) if has_range else 1.0

    def _fault(self, scale: float, client: ClientInfo, sums: dict[str, Tensor]) -> str | None:
        """Say so if a client's sums cannot be those of the rows that it declared."""
        if self.cohort.clients.config.dp_guarantee:
            fits = all(self._fits_privately(client, own.double() / scale) for own in sums.values())
        else:
            most = LARGEST_REAL_TERM if "squares" in sums else LARGEST_TERM
            fits = all(own.abs().max() <= scale * client.examples * most for own in sums.values())
        if fits and "gram" in sums:  # its last entry counts the rows
            fits = math.isclose(sums["gram"][-1].item(), scale * client.examples, rel_tol=1e-3)
        return None if fits else "its sums do not fit the size that it declared"

    def _fits_privately(self, client: ClientInfo, total: Tensor) -> bool:
        """Each unit adds a norm of at most 1, but the size and the sum both have noise."""
        clients, config = self.cohort.clients, self.cohort.clients.config
        assert config.dp_guarantee
        # The 1 is for the chance by which `data.limit` keeps rows.
        units = client.examples + DEVIATIONS * (size_phase(config.dp_guarantee).noise + 1)
        is_public = config.dp_guarantee.public_size or clients.transport.deployed  # a site's choice
        excess = total.norm().item() - units * (PUBLIC_SIZE_ERROR if is_public else 2)
        if excess <= 0:  # finding a client's noise is slow
            return True
        noise = budget_of(config, client.id, client.examples).release.noise
        return excess <= 2 * noise * (math.sqrt(total.numel()) + DEVIATIONS)

"""Finding the clients that disagree with the rest, from replies that the server sees anyway.

Honest clients with skewed labels differ a great deal, so each test asks for more than skew
explains. Finding nobody does not show that all are honest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, median_high
from typing import TYPE_CHECKING, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.problems import Problem
from fedsyn.training.averaging import Weights
from fedsyn.training.robust import distance

if TYPE_CHECKING:
    from fedsyn.server.client_info import ClientInfo

Finding = tuple[int, str]  # a client's id, and how it stands out

MIN_CLIENTS, MAX_CLIENTS = 3, 1000  # in a comparison, which takes quadratic time
MAX_LOGITS = 2**14  # that are kept of each reply
MIN_ROWS = 50  # a model of fewer rows, or a score on fewer, may point anywhere by chance
MIN_SPREAD = 0.1  # logits that vary less, as those of a client with one label, say nothing
LONG_UPDATE, LARGE_LOGITS = 5, 15  # times what the others' replies suggest
CORRELATED = 1 / 3


class Comparison(Protocol):
    """It keeps a little of each reply to one exchange."""

    def add(self, client: "ClientInfo", reply: Weights) -> None: ...

    def outliers(self) -> Iterator[Finding]: ...


@dataclass
class UpdateComparison:
    """Only lengths count, since honest updates point in opposite directions under label skew."""

    start: Weights
    is_noisy: bool
    seen: dict[int, tuple[int, float]] = field(default_factory=dict)  # sizes and lengths

    def add(self, client: "ClientInfo", reply: Weights) -> None:
        if len(self.seen) < MAX_CLIENTS:
            self.seen[client.id] = client.examples, distance(reply, self.start)

    def outliers(self) -> Iterator[Finding]:
        for id, (size, length) in self.seen.items() if len(self.seen) >= MIN_CLIENTS else ():
            others = (own for other, own in self.seen.items() if other != id)
            usual = median(theirs * self._allowance(size / rows) for rows, theirs in others)
            if length > LONG_UPDATE * usual > 0:
                yield id, "its update is far longer than theirs"

    def _allowance(self, ratio: float) -> float:
        """A larger client takes more steps, and under DP a smaller one adds more noise."""
        return max(ratio, 1 / ratio if self.is_noisy else 1)


@dataclass
class LogitComparison:
    problem: Problem
    magnitudes: dict[int, float] = field(default_factory=dict)
    directions: dict[int, Tensor] = field(default_factory=dict)

    def add(self, client: "ClientInfo", reply: Weights) -> None:
        logits = reply["logits"]
        if len(self.magnitudes) == MAX_CLIENTS or not len(logits):
            return
        logits = self.problem.canonical(logits[:: logits.numel() // MAX_LOGITS + 1])
        self.magnitudes[client.id] = _root_mean_square(logits)
        centred = logits - logits.mean(0)  # without the client's label prior
        if (
            min(client.examples, len(logits)) >= MIN_ROWS
            and _root_mean_square(centred) > MIN_SPREAD
        ):
            self.directions[client.id] = F.normalize(centred.flatten(), dim=0)

    def outliers(self) -> Iterator[Finding]:
        if len(self.magnitudes) >= MIN_CLIENTS:
            largest = LARGE_LOGITS * max(median(self.magnitudes.values()), 1)
            for id in (id for id, own in self.magnitudes.items() if own > largest):
                yield id, "its logits are far larger than theirs"
        if len(self.directions) >= MIN_CLIENTS:
            stacked = torch.stack(list(self.directions.values()))
            rows = enumerate((stacked @ stacked.T).tolist())
            usual = [median_high(row[:own] + row[own + 1 :]) for own, row in rows]
            for id in _opposed(dict(zip(self.directions, usual, strict=True))):
                yield id, "its logits rise where theirs fall"


def outliers_by_score(clients: Sequence["ClientInfo"], test_rows: int) -> Iterator[Finding]:
    """A model that learnt flipped labels ranks the test rows backwards, which skew does not."""
    trained = [c for c in clients if c.version and min(c.examples, test_rows) >= MIN_ROWS]
    correlations = {c.id: 2 * c.scores["auroc"] - 1 for c in trained if "auroc" in c.scores}
    correlations |= {c.id: c.scores["spearman"] for c in trained if "spearman" in c.scores}
    for id in _opposed(correlations):
        yield id, "its model ranks the test rows in the opposite order"


def _opposed(correlations: Mapping[int, float]) -> list[int]:
    """Return those whose correlation is clearly negative, if most have a clearly positive one."""
    agreeing = sum(own > CORRELATED for own in correlations.values())
    opposed = [id for id, own in correlations.items() if own < -CORRELATED]
    return opposed if 2 * agreeing > len(correlations) else []


def _root_mean_square(values: Tensor) -> float:
    return values.square().mean().sqrt().item()

"""Ridge regression from sufficient statistics, as in Fed3R (Fanì et al., 2024)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = [10 ** (power / 2) for power in range(-3, 7)]  # λ, for features of length about 1
INITIAL_PENALTY = 0.3
# Cross-validation takes rows to be independent, and the near-duplicates of a large file lead it to
# too small a penalty. With many rows of each label, a larger one costs next to nothing.
MIN_PENALTY_PER_ROW = 5e-5
PROBES = 64  # for Hutchinson's estimate of the degrees of freedom
BLOCK = 1024


@dataclass(frozen=True)
class Solution:
    weight: Tensor  # [targets, features]
    bias: Tensor
    penalty: float
    leverage: float  # how much of its own target a row's fitted value holds, on average
    error: float  # by generalised cross-validation
    mean: Tensor  # of each target
    deviation: Tensor  # of its fitted values


@dataclass(frozen=True)
class Sums:
    """Σ x xᵀ and Σ x yᵀ in float64, where x is a row's features followed by a 1."""

    gram: Tensor
    cross: Tensor
    squares: Tensor | None = None  # Σ y², which targets of 0 and 1 can do without

    @classmethod
    def of(cls, batches: Iterable[tuple[Tensor, Tensor]], is_real: bool = False) -> "Sums":
        """Sum over one or more batches of features and their targets."""
        gram = cross = squares = torch.zeros(())
        for features, targets in batches:
            x = F.pad(features, (0, 1), value=1.0)
            upper = torch.zeros(x.shape[1], x.shape[1])
            for start in range(0, len(upper), BLOCK):  # the blocks below mirror these
                upper[start : start + BLOCK, start:] = x[:, start : start + BLOCK].T @ x[:, start:]
            gram, cross = upper.double().add_(gram), cross + (x.T @ targets).double()
            squares = squares + targets.double().square().sum(0)
        return cls(_mirrored(gram), cross, squares if is_real else None)

    @staticmethod
    def shapes(features: int, targets: int, is_real: bool = False) -> dict[str, list[int]]:
        sums = {"gram": [(features + 1) * (features + 2) // 2], "cross": [features + 1, targets]}
        return sums | ({"squares": [targets]} if is_real else {})

    def packed(self) -> dict[str, Tensor]:
        sums = {"gram": self.gram[_triangle(len(self.gram))], "cross": self.cross}
        return sums if self.squares is None else sums | {"squares": self.squares}

    @classmethod
    def unpacked(cls, tensors: Mapping[str, Tensor]) -> "Sums":
        size = len(tensors["cross"])
        upper = torch.zeros(size, size, dtype=torch.float64)
        upper.masked_scatter_(_triangle(size), tensors["gram"].double())
        return cls(_mirrored(upper), tensors["cross"].double(), tensors.get("squares"))

    @property
    def rows(self) -> float:
        return self.gram[-1, -1].item()

    @property
    def mean(self) -> Tensor:
        return self.gram[:-1, -1] / self.rows

    def centred(self) -> tuple[Tensor, Tensor]:
        """Both sums, centred on the means of the features and of the targets."""
        gram = self.gram[:-1, :-1].addr(self.mean, self.mean, alpha=-self.rows)
        return gram, self.cross[:-1].addr(self.mean, self.cross[-1], alpha=-1)

    def solve(self, penalty: float) -> Solution:
        """Minimise the squared error plus `penalty`·‖weight‖². The bias is not penalised."""
        (gram, cross), totals, rows = self.centred(), self.cross[-1], self.rows
        gram.diagonal().add_(penalty)
        signs = torch.randint(2, (len(gram), PROBES), generator=torch.Generator().manual_seed(0))
        probes = 2.0 * signs.double() - 1
        factor, failed = torch.linalg.cholesky_ex(gram)
        solved = torch.cholesky_solve(torch.cat([cross, probes], 1), factor)
        weight, probed = solved.split([len(totals), PROBES], 1)

        freedom = 1 + len(gram) - penalty * (probes * probed).sum().item() / PROBES
        leverage = min(freedom / rows, 1 - 1 / (rows + 1))
        spread = (
            totals if self.squares is None else self.squares
        ).sum() - totals.square().sum() / rows
        residual = spread - (weight * cross).sum() - penalty * weight.square().sum()
        # The rounding of a secure sum can leave the matrix indefinite at the least penalties.
        error = math.inf if failed else residual.item() / rows / (1 - leverage) ** 2
        mean, explained = totals / rows, (weight * (cross - penalty * weight)).sum(0) / rows
        bias, deviation = mean - self.mean @ weight, explained.clamp(min=0).sqrt()
        return Solution(weight.T, bias, penalty, leverage, error, mean, deviation)

    def best(self) -> Solution:
        """Solve at the penalty where generalised cross-validation stops improving."""
        least = min(MIN_PENALTY_PER_ROW * self.rows / self.cross.shape[1], PENALTIES[-1])
        penalties = [penalty for penalty in PENALTIES if penalty >= least]
        at = cache(lambda place: self.solve(penalties[place]))
        place = sum(penalty < INITIAL_PENALTY for penalty in penalties)
        for step in (-1, 1):
            while 0 <= place + step < len(penalties) and (
                at(place + step).error < at(place).error
                or (step > 0 and at(place).error == math.inf)
            ):
                place += step
        return at(place)


def random_projection(sums: Sums, count: int, seed: int) -> Tensor:
    """A [count, width] matrix for random ReLU features of the centred, normalised embeddings.

    Half of each row's variance lies in the directions that separate the labels, which makes the
    features more useful than isotropic ones.
    """
    (gram, cross), rows = sums.centred(), sums.rows
    width, trace = len(gram), gram.trace().clamp(min=1e-6)
    covariance = gram / trace
    between = cross / sums.cross[-1].clamp(min=1).sqrt()
    shrinkage = (2.5 / width + 20 / rows) * torch.eye(width)
    directions = torch.linalg.solve(covariance + shrinkage, between)
    directions /= (directions * (covariance @ directions)).sum().sqrt().clamp(min=1e-6)
    basis = torch.cat([torch.eye(width), directions.T.float()])
    draws = torch.randn(count, len(basis), generator=torch.Generator().manual_seed(seed))
    return draws @ basis / math.sqrt(count)


def _triangle(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu_()


def _mirrored(upper: Tensor) -> Tensor:
    return upper.triu_().add_(upper.triu(1).T)

"""Temperature scaling from one sum: the factor on the logits at which confidence is accuracy."""

import torch
import torch.nn.functional as F
from torch import Tensor

FINE_FACTORS = [2 ** (power / 4) for power in range(-16, 41)]
COARSE_FACTORS = [2.0**power for power in range(-3, 4)]  # with noise, each one more costs precision
SHARPNESS = 4  # times the largest factor: there the true label's probability is 0 or 1


def left_out(logits: Tensor, labels: Tensor, leverage: float, target: float) -> Tensor:
    """About what a ridge head would give for each row, had it been solved without that row.

    `target` is the logit to which the head was asked to bring a row's label.
    """
    return (logits - leverage * target * F.one_hot(labels, logits.shape[1])) / (1 - leverage)


def overconfidence(logits: Tensor, labels: Tensor, factors: list[float]) -> Tensor:
    """[rows, factors]: the highest probability, less 1 if its label is the true one."""
    # Not by argmax, which would let the last digit of a logit change a sum by a whole row.
    right = (SHARPNESS * factors[-1] * logits).softmax(1).gather(1, labels[:, None])
    return (torch.tensor(factors)[:, None] * logits[:, None]).softmax(2).amax(2) - right


def calibrating_factor(total: Tensor, factors: list[float]) -> float:
    """Where the rows' total overconfidence, which rises with the factor but for noise, is zero."""
    total = total.double() + 0.5  # half a wrong row, so that a perfect score is not certainty
    below = int(F.pad(total.cumsum(0), (1, 0)).argmin())
    if not 0 < below < len(factors):
        return factors[0 if below == 0 else -1]
    part = (total[below - 1] / (total[below - 1] - total[below])).item()
    return factors[below - 1] * (factors[below] / factors[below - 1]) ** part

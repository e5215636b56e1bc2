"""Temperature scaling from one sum: it scales the logits until confidence equals accuracy."""

import torch
import torch.nn.functional as F
from torch import Tensor

FINE_FACTORS = [2 ** (power / 4) for power in range(-16, 41)]
COARSE_FACTORS = [2.0**power for power in range(-3, 4)]  # under DP, every extra one adds noise
SHARPNESS = 4  # at this multiple of the largest factor, the softmax acts as an argmax


def left_out(logits: Tensor, fitted: Tensor, leverage: float) -> Tensor:
    """Approximate each row's leave-one-out logits under a ridge regression on `fitted`."""
    return (logits - leverage * fitted) / (1 - leverage)


def overconfidence(logits: Tensor, labels: Tensor, factors: list[float]) -> Tensor:
    """For each row and factor, the highest probability, minus 1 if the prediction is right."""
    # An argmax would let the last digit of a logit change a sum by a whole row.
    right = (SHARPNESS * factors[-1] * logits).softmax(1).gather(1, labels[:, None])
    return (torch.tensor(factors)[:, None] * logits[:, None]).softmax(2).amax(2) - right


def calibrating_factor(total: Tensor, factors: list[float]) -> float:
    """Find the factor at which the total overconfidence, which rises with it, crosses zero."""
    total = total.double() + 0.5  # half a wrong row, so that a perfect score is not certainty
    below = int(F.pad(total.cumsum(0), (1, 0)).argmin())
    if not 0 < below < len(factors):
        return factors[0 if below == 0 else -1]
    part = (total[below - 1] / (total[below - 1] - total[below])).item()
    return factors[below - 1] * (factors[below] / factors[below - 1]) ** part

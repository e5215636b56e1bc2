"""Platt scaling of each label, and the best threshold, from one histogram of logits.

Most labels are absent from a row, and counting all of those would drown a private sum in noise.
So an absent label counts by its odds under the present logit, as in local case-control sampling
(Fithian and Hastie, 2014), and the fit makes up for that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FINE_BINS = [step / 4 for step in range(-48, 49)]  # the logits at their centres
COARSE_BINS = [float(step) for step in range(-7, 5)]  # under DP, every extra one adds noise
THRESHOLDS = [percent / 100 for percent in range(5, 61)]
PILOT_SLOPE = 1.2  # the usual rise of a logit for each standard deviation of a ridge score
PRIOR_ROWS = 2.0  # how strongly a label's fit is drawn to that of all labels, without noise
DOUBT = 200  # how strongly noise draws the threshold to its usual place
NEWTON_STEPS = 50


def pilot(prevalence: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """Guess the slopes and offsets that turn ridge scores of that mean and spread into logits."""
    slope = PILOT_SLOPE / deviation.clamp(min=1e-6)
    at_mean = prevalence.logit() - PILOT_SLOPE**2 * (0.5 - prevalence)
    return slope, at_mean - slope * prevalence


def histogram(logits: Tensor, targets: Tensor, bins: list[float]) -> Tensor:
    """Count [labels, bins, (absent, present)]. A logit is divided between its two nearest bins."""
    place = ((logits - bins[0]) / (bins[1] - bins[0])).nan_to_num().clamp(0, len(bins) - 1).T
    lower = place.floor().clamp(max=len(bins) - 2)
    counts = torch.zeros(len(place), len(bins), 2)
    for column, is_counted in enumerate((1 - targets.T, targets.T)):
        counts[..., column].scatter_add_(1, lower.long(), is_counted * (1 - place + lower))
        counts[..., column].scatter_add_(1, lower.long() + 1, is_counted * (place - lower))
    counts[..., 0] *= _absent_weights(bins)
    return counts


def platt_scaling(counts: Tensor, bins: list[float], noise: float) -> tuple[Tensor, Tensor]:
    """Return each label's slope and offset. `noise` is the standard deviation of a count."""
    unchanged, labels = torch.tensor([[1.0, 0.0]]).double(), len(counts)
    pooled = counts.sum(0, keepdim=True)
    pooled = _fit(pooled, bins, noise * labels**0.5, unchanged)
    slope, offset = _fit(counts, bins, noise, pooled.expand(labels, 2)).float().T
    return slope, offset


def best_threshold(
    counts: Tensor, bins: list[float], slope: Tensor, offset: Tensor, noise: float
) -> float:
    """Return the threshold on the scaled probabilities that gives the best micro-F1."""
    centres, weights, thresholds = (
        torch.tensor(bins),
        _absent_weights(bins),
        torch.tensor(THRESHOLDS),
    )
    present, total = counts[..., 1], counts[..., 0] / weights + counts[..., 1]
    if noise:  # which a small weight would magnify, so the fitted probabilities stand in
        p = (slope[:, None] * centres + offset[:, None]).sigmoid()
        total = counts.sum(-1) / (p + (1 - p) * weights)
    cuts = (thresholds.logit()[:, None] - offset) / slope
    above = ((centres - cuts[..., None]) / (bins[1] - bins[0]) + 0.5).clamp(0, 1)
    hits, predicted = ((above * own).sum((1, 2)).clamp(min=0) for own in (present, total))
    f1 = 2 * hits / (predicted.maximum(hits) + present.sum()).clamp(min=1)
    # Where the counts cannot tell thresholds apart, it is half the F1 (Lipton et al., 2014).
    doubt = 0.25 + DOUBT * noise * len(counts) ** 0.5 / present.sum().clamp(min=1)
    return THRESHOLDS[int((f1 - doubt * (thresholds - f1.max() / 2).square()).argmax())]


def _absent_weights(bins: list[float]) -> Tensor:
    return torch.tensor(bins).clamp(max=0).exp()


def _fit(counts: Tensor, bins: list[float], noise: float, prior: Tensor) -> Tensor:
    """Fit a logistic regression to each label's bins, by Newton's method."""
    absent, present = (counts.double() - noise).clamp(min=0).unbind(-1)
    x = F.pad(torch.tensor(bins).double()[:, None], (0, 1), value=1.0)
    sampling, strength, fit = -_absent_weights(bins).log(), PRIOR_ROWS + noise, prior.clone()
    for _ in range(NEWTON_STEPS):
        p = (fit @ x.T + sampling).sigmoid()
        gradient = (present - (absent + present) * p) @ x - strength * (fit - prior)
        curvature = torch.einsum("lb,bi,bj->lij", (absent + present) * p * (1 - p), x, x)
        step = torch.linalg.solve(curvature + strength * torch.eye(2), gradient)
        fit += step / (2 * step.norm(dim=1, keepdim=True)).clamp(min=1)
        fit[:, 0].clamp_(min=0.05)  # a label's scores keep their order
    return fit

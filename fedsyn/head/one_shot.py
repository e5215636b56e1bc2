"""A head from one set of sums, over features that no row has shaped, as in Fed3R.

Each site's sums then mean the same whoever else takes part. The price is that the head is
calibrated from the moments of its scores, where a further pass over the rows would be exact. The
constants for that were chosen on validation rows of Banking77, SST-2 and GoEmotions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.head.ridge import Solution, Sums
from fedsyn.models.sentence_classifier import Head
from fedsyn.problems import MultiLabel, Problem, Regression, SingleLabel

BIAS_FEATURE = 0.3  # under DP it is appended to the features, which then have a norm of 1
GRAM_SCALE, TARGET_SCALE = 0.6, 0.8  # a row with one label or a value in range is not clipped
PENALTY_PER_NOISE = 0.7  # in the largest eigenvalue of the Gram matrix's noise
# What the labels explain lies in strong directions, whose eigenvalue noise may hide. It is taken
# to be this share of the rows, or of the noise's largest eigenvalue if that is less.
HIDDEN_PER_ROW, HIDDEN_PER_NOISE = 0.015, 0.125
SHARPENING = 0.6  # well separated scores bear a steeper slope than their two means suggest
GAIN_PER_LOG_CLASSES, RARE_LABEL_OFFSET = 0.08, -0.25
LEAST_FIT, MOST_FIT = 1e-3, 0.95  # the bounds on an estimate of R²


def public_features(ordinary: Tensor, names: Tensor, count: int, seed: int) -> dict[str, Tensor]:
    """Return a head's first layers, from embeddings of ordinary texts and of the label names."""
    public, width = torch.cat([ordinary, names]), ordinary.shape[1]
    layers = {"centre.weight": torch.eye(width), "centre.bias": -public.mean(0)}
    if not count:
        return layers
    draws = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return layers | {"expand.weight": draws / math.sqrt(count), "expand.bias": torch.zeros(count)}


def factors(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Their product holds a row's part of both the Gram matrix and the cross sum."""
    x = F.pad(math.sqrt(1 - BIAS_FEATURE**2) * features, (0, 1), value=BIAS_FEATURE)
    return x, torch.cat([GRAM_SCALE * x, TARGET_SCALE * targets], 1)


def exact_head(layers: dict[str, Tensor], sums: Sums, problem: Problem) -> tuple[Head, float]:
    """Return the head and its penalty."""
    fit = sums.best()
    if isinstance(problem, Regression):
        return Head.of(layers).with_output(fit.weight, fit.bias), fit.penalty
    variance = fit.deviation.square()
    covariance = variance + fit.penalty * fit.weight.square().sum(1) / sums.rows
    return _calibrated(layers, fit, covariance, variance, sums.rows, problem), fit.penalty


def noisy_head(
    layers: dict[str, Tensor], total: Tensor, noise: float, size: int, problem: Problem
) -> Head:
    """`total` sums the products of `factors`, and each entry has noise of that deviation."""
    sums, width, shrunk = _unscaled(total, size), len(total) - 1, math.sqrt(1 - BIAS_FEATURE**2)
    (gram, cross), rows = sums.centred(), sums.rows
    gram_noise, cross_noise = noise / GRAM_SCALE / shrunk**2, noise / TARGET_SCALE / shrunk
    mean_noise = gram_noise * shrunk / BIAS_FEATURE / math.sqrt(2)
    least = min(cross_noise / BIAS_FEATURE / rows / 2, 0.25)
    bounds = (-1, 1) if isinstance(problem, Regression) else (least, 1 - least)
    mean = (sums.cross[-1] / rows).clamp(*bounds)
    if isinstance(problem, SingleLabel):  # over all classes, the true cross sums add up to zero
        mean = mean / mean.sum()
        cross = cross - cross.sum(1, keepdim=True) * mean
        noises = cross_noise**2 * (1 - 2 * mean + len(mean) * mean.square())
    else:
        noises = cross_noise**2 + (mean_noise * mean).square()

    values, vectors = torch.linalg.eigh(gram)
    edge = gram_noise * math.sqrt(2 * width)  # the largest eigenvalue of the noise
    penalty = 1 + PENALTY_PER_NOISE * edge
    inverse = 1 / (values.clamp(min=0) + penalty)
    weight = (vectors * inverse) @ vectors.T @ cross
    # The noise in the cross sum has shaped the weights, and so seems to agree with them.
    luck = noises * (inverse.sum() + math.sqrt(2) * inverse.norm())
    covariance = ((weight * cross).sum(0) - luck).clamp(min=0) / rows
    # Noise hides the lesser eigenvalues, but their sum follows from the features' norm of 1.
    trace = rows * (1 - sums.mean.square().sum()) + width * mean_noise**2 / rows
    spectrum = (values.clamp(min=edge).square() - edge**2).sqrt()
    hidden = (trace.clamp(rows / 4, rows) - spectrum.sum()).clamp(min=0) / width
    variance = (spectrum + hidden) @ (vectors.T @ weight).square() / rows
    variance += min(HIDDEN_PER_ROW * rows, HIDDEN_PER_NOISE * edge) * covariance * inverse.mean()
    variance += (mean_noise / rows * weight.norm(dim=0)).square()  # the error of the bias
    leverage = min(((spectrum + hidden) * inverse).sum().item() / rows, 0.5)
    bias = mean - sums.mean @ weight
    fit = Solution(weight.T, bias, penalty, leverage, math.nan, mean, variance.sqrt())
    if not isinstance(problem, Regression):
        return _calibrated(layers, fit, covariance, variance, rows, problem)
    slope = (covariance / variance.clamp(min=1e-12)).clamp(0, 2)
    return _scaled(layers, fit, slope, mean * (1 - slope))


def _unscaled(total: Tensor, size: int) -> Sums:
    width, shrunk = len(total) - 1, math.sqrt(1 - BIAS_FEATURE**2)
    scales = F.pad(torch.full([width], shrunk), (0, 1), value=BIAS_FEATURE).double()
    gram, cross = (total / scales[:, None]).split([width + 1, total.shape[1] - width - 1], 1)
    gram = gram / scales / GRAM_SCALE
    gram = (gram + gram.T) / 2
    gram[-1, -1] = gram[-1, -1].clamp(size / 2, size)  # clipping makes a row count for less
    return Sums(gram, cross / TARGET_SCALE)


def _calibrated(
    layers: dict[str, Tensor],
    fit: Solution,
    covariance: Tensor,
    variance: Tensor,
    rows: float,
    problem: Problem,
) -> Head:
    """Scale to logits, given each score's variance and its covariance with its label."""
    share, own = fit.mean.clamp(0.5 / (rows + 1), 1 - 0.5 / (rows + 1)), fit.leverage
    spread = share * (1 - share)
    # These are the moments that the scores would have on rows that were left out.
    variance = (variance - 2 * own * covariance + own**2 * spread) / (1 - own) ** 2
    covariance = (covariance - own * spread) / (1 - own)
    if isinstance(problem, MultiLabel):
        slope, explained = _regression(covariance, variance, spread)
        absent, present = share * (1 - explained), share + (1 - share) * explained
        steepness = (present.logit() - absent.logit()) / explained / (1 - explained) ** SHARPENING
        middle = (present + absent) / 2
        offset = (present.logit() + absent.logit()) / 2 - steepness * middle
        offset += steepness * (share - slope * fit.mean) + RARE_LABEL_OFFSET * (1 - 2 * share)
        # The best threshold is half the F1 (Lipton et al., 2014).
        f1 = (share * present).sum() / share.sum()
        head = _scaled(layers, fit, steepness * slope, offset)
        return head.with_threshold(round(min(0.07 + f1.item() / 2, 0.5), 2))
    slope, explained = _regression(covariance.sum(), variance.sum(), spread.sum())
    classes = (share.sum().square() / share.square().sum()).clamp(min=2)
    gap = (classes * explained / (1 - explained)).log1p()
    gap *= 1 + GAIN_PER_LOG_CLASSES * (classes / 2).log()
    factor = slope * gap / explained / (1 - explained) ** SHARPENING
    return _scaled(layers, fit, factor.expand(len(share)), torch.zeros(()))


def _regression(covariance: Tensor, variance: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope and the R² of labels on scores. Noise never reverses the scores' order."""
    variance = variance.clamp(min=1e-12)
    explained = (covariance.clamp(min=0).square() / variance / spread).clamp(LEAST_FIT, MOST_FIT)
    return (explained * spread / variance).sqrt(), explained


def _scaled(layers: dict[str, Tensor], fit: Solution, slope: Tensor, offset: Tensor) -> Head:
    return Head.of(layers).with_output(slope[:, None] * fit.weight, slope * fit.bias + offset)

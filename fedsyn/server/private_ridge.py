"""Solving for a multi-label or regression head from noisy sums.

The squared error has one Hessian for all outputs. So a noisy Gram matrix, with a penalty that
outweighs its noise, preconditions a few steps of full-batch DP gradient descent.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.head import steps
from fedsyn.models.sentence_classifier import Head
from fedsyn.server.head_sums import HeadSums
from fedsyn.server.private_head import FOR_MEAN, noisy_mean

# The budget's split, in releases of equal noise. What is left over calibrates the head.
FOR_TARGETS, FOR_GRAM, FOR_STEP, STEPS = 1, 3, 4, 3
RELEASES = FOR_MEAN + FOR_TARGETS + FOR_GRAM + FOR_STEP * STEPS
PENALTY_PER_NOISE = 1.25  # in the largest eigenvalue of the Gram matrix's noise


@dataclass(frozen=True)
class NoisyRidge:
    head: Head
    mean: Tensor  # of each target
    target_deviation: Tensor
    output_deviation: Tensor


def noisy_ridge(row_sums: HeadSums, ordinary: Tensor, outputs: int, is_real: bool) -> NoisyRidge:
    """`ordinary` holds the embeddings of public texts."""
    size, width, noise = row_sums.size, ordinary.shape[1], row_sums.cohort.noise_deviation
    centring = {"centre.weight": torch.eye(width), "centre.bias": -noisy_mean(row_sums, ordinary)}
    mean, deviation = _moments(row_sums, outputs, is_real)

    gram = row_sums.product(steps.gram_matrix, centring, [width, width], FOR_GRAM).float()
    values, vectors = torch.linalg.eigh((gram + gram.T) / 2)
    values = values.clamp(min=0)
    penalty = 1 + PENALTY_PER_NOISE * noise(FOR_GRAM) * math.sqrt(2 * width)
    inverse = (vectors / (values + penalty)) @ vectors.T

    # Clipping most residuals of labels costs less than their noise would. Values need theirs whole.
    bound = (2.0 if is_real else 0.65) * deviation.norm().item()
    weight = torch.zeros(outputs, width)
    for _ in range(STEPS):
        tensors = Head.of(centring).with_output(weight, mean).state_dict()
        total = row_sums.product(
            steps.residual_sum, tensors, [width, outputs], FOR_STEP, bound=bound
        )
        weight = weight + bound * total.float().T @ inverse
    # Noise inflates the eigenvalues, whose true sum is the number of rows.
    variances = (weight @ vectors).square() @ (values + size / width)
    variances /= (values + size / width).sum()
    return NoisyRidge(
        Head.of(centring).with_output(weight, mean), mean, deviation, variances.sqrt()
    )


def rescaled(row_sums: HeadSums, ridge: NoisyRidge, releases: int) -> Head:
    """Regress the values on the head's output, which a noisy head gets too wide or too narrow."""
    centre, target_deviation = ridge.mean, ridge.target_deviation
    weight = ridge.head.output.weight / ridge.output_deviation.clamp(min=1e-12)
    standardised = ridge.head.with_output(weight, torch.zeros(1)).state_dict()
    figures = {"mean": centre.item(), "deviation": target_deviation.item()}
    sums = row_sums.product(steps.line_sums, standardised, [2, 3], releases, **figures).float()
    # Noise draws the line towards the mean, where a regression knows nothing.
    noise = row_sums.cohort.noise_deviation(releases)
    squares = F.relu(sums.diagonal()) + 3 * noise
    slope = ((sums[0, 2] - noise) / squares[0]).clamp(0, 2)
    offset = (sums[1, 2] - slope * sums[1, 0]) / squares[1]
    return ridge.head.with_output(
        target_deviation * slope * weight, centre + target_deviation * offset
    )


def _moments(row_sums: HeadSums, outputs: int, is_real: bool) -> tuple[Tensor, Tensor]:
    """Estimate each target's mean and standard deviation. Neither goes below its noise."""
    scale = steps.moment_norm(outputs) / row_sums.size
    moments = scale * row_sums.product(steps.target_moments, {}, [outputs, 2], FOR_TARGETS).float()
    least = min(scale * row_sums.cohort.noise_deviation(FOR_TARGETS), 0.25)
    if is_real:
        mean = moments[:, 0].clamp(-1, 1)
        return mean, (moments[:, 1] - mean.square()).clamp(least, 1).sqrt()
    mean = moments.mean(1).clamp(least / 2, 1 - least / 2)
    return mean, (mean * (1 - mean)).sqrt()

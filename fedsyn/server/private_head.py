"""Solving for the closed-form head from noisy sums.

With noise, a Gram matrix is too coarse to invert: it only whitens the strongest directions, and
a few steps of full-batch DP gradient descent do the rest. Every choice here follows from public
figures: the noise, the disclosed size, and the numbers of labels and dimensions.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.head import steps
from fedsyn.models.sentence_classifier import Head
from fedsyn.server.head_sums import HeadSums

# The budget's split, in releases of equal noise. What is left over calibrates the head.
FOR_MEAN, FOR_GRAM, FOR_STEP, STEPS = 1, 2, 2, 8
LARGEST_GRAM_NOISE = 0.6  # over √width; few embedders have an eigenvalue above that
DISTANCE_SPREAD = 0.1  # by which the rows' distance may differ from the ordinary texts'
OVERSHOOT = 0.5  # a step went too far if it ends uphill by this much of its first slope
LARGEST_CALIBRATION_NOISE = 0.005  # in a mean over the rows
LEARNING_RATE, DAMPING, MOMENTUM = 250 / STEPS, 25, 0.5

# Their mean embedding is most of any text's. Taking it off first leaves less for noise to hide.
ORDINARY_TEXTS = (
    "Thanks, that was quick.",
    "How do I change the address on my account?",
    "The train was late again this morning, and nobody told us why.",
    "a slow, clever film about growing old",
    "Shares fell by three percent after the company cut its forecast for the year.",
    "The patient reports mild pain in the left knee and no fever.",
    "What is the tallest mountain in South America?",
    "I would not buy this again: the handle broke within a week.",
    "They scored twice in the second half and now lead the table.",
    "Please find the signed contract attached.",
    "lol no way, you have got to be kidding me",
    "The app crashes whenever I try to upload a photo.",
    "Parliament will vote on the new bill next month, though several ministers oppose it.",
    "Stir in the flour, and bake for forty minutes.",
    "We had a lovely stay, and the staff were very kind.",
    "The results suggest that the protein plays a part in cell growth.",
    "Can you call me back tomorrow?",
    "The tenant shall pay the rent on the first day of each month.",
    "She closed the door and walked out into the rain.",
    "Cheap flights and hotels, book now and save",
    "My order has not arrived yet.",
    "Students must hand in their essays by Friday.",
    "It is not bad, but I expected more.",
    "The band released its third album in the spring, and toured for a year afterwards.",
)


def noisy_head(row_sums: HeadSums, ordinary: Tensor, names: Tensor) -> tuple[Head, int]:
    """Return the head and the releases that it took, given embeddings of public texts."""
    head, releases = _centring(row_sums, ordinary)
    classes, width = names.shape
    # Releases that the Gram matrix did not take go to calibration if it needs them, else to a step.
    is_precise = row_sums.cohort.noise_deviation(1) / row_sums.size < LARGEST_CALIBRATION_NOISE
    count = STEPS + (releases == FOR_MEAN and is_precise)
    # In a label's mean feature, against that feature's length of 1.
    noise = (
        row_sums.cohort.noise_deviation(FOR_STEP * count)
        * math.sqrt(width)
        * classes
        / row_sums.size
    )
    rate, doubt = LEARNING_RATE / (1 + DAMPING * noise), min(noise, 1.0)

    def downhill(at: Tensor) -> Tensor:
        """Return the negative gradient of the weights, with the bias as one more column."""
        tensors = head.with_output(at[:, :-1], at[:, -1] * steps.BIAS_FEATURE).state_dict()
        total = row_sums.product(steps.gradient_sum, tensors, [width + 1, classes], FOR_STEP).T
        return (total - total.mean(0)).float() * classes / row_sums.size  # its true mean is 0

    means = downhill(torch.zeros(classes, width + 1))  # each label's features, less the others'
    # Where the noise is great, a label's name says much of what its rows cannot.
    prior = F.pad(F.normalize((names - names.mean(0)) @ head.centre.weight.T), (0, 1))
    likeness = ((means * prior).sum() / classes).clamp(min=0)
    weights = _descend(downhill, rate * doubt * STEPS * likeness * prior, means, rate, count)
    weight, bias = weights[:, :-1], weights[:, -1] * steps.BIAS_FEATURE

    # Noise adds most to the logits of the labels with the longest weights.
    lengths = weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
    weight = weight * (lengths.mean() / lengths) ** doubt
    # Logits with a spread of about 1 lie amid the temperatures that calibration tries.
    factor = (weight.square().mean() + bias.square().mean()).clamp(min=1e-12).rsqrt()
    return head.with_output(factor * weight, factor * bias), releases + FOR_STEP * count


def _descend(
    downhill: Callable[[Tensor], Tensor], weights: Tensor, slope: Tensor, rate: float, count: int
) -> Tensor:
    """Gradient descent with momentum, for `count` gradients, of which `slope` is the first."""
    velocity = slope
    for _ in range(count - 1):
        next_slope = downhill(weights + rate * velocity)
        before, after = ((own * velocity).sum().item() for own in (slope, next_slope))
        if after < -OVERSHOOT * before < 0:  # go back to where the slope was about level
            part = before / (before - after)
            weights, slope = weights + part * rate * velocity, slope.lerp(next_slope, part)
            velocity, rate = slope, part * rate
        else:
            weights, slope = weights + rate * velocity, next_slope
            velocity = MOMENTUM * velocity + slope
    return weights + rate * velocity


def _centring(row_sums: HeadSums, ordinary: Tensor) -> tuple[Head, int]:
    """Return a head that only centres, whitens and normalises, and the releases it took."""
    centre, width = noisy_mean(row_sums, ordinary), ordinary.shape[1]
    centring = {"centre.weight": torch.eye(width), "centre.bias": -centre}
    noise = (
        row_sums.cohort.noise_deviation(FOR_GRAM) * math.sqrt(2 * width) / row_sums.size
    )  # in the spectrum
    if noise * math.sqrt(width) > LARGEST_GRAM_NOISE:
        return Head.of(centring), FOR_MEAN
    gram = row_sums.product(steps.gram_matrix, centring, [width, width], FOR_GRAM).float()
    values, vectors = torch.linalg.eigh((gram + gram.T) / 2 / row_sums.size)
    floor = max(noise, 1 / width)
    whitening = (vectors * (floor / values.clamp(min=floor)).sqrt()) @ vectors.T
    whitened = {"centre.weight": whitening, "centre.bias": -whitening @ centre}
    return Head.of(whitened), FOR_MEAN + FOR_GRAM


def noisy_mean(row_sums: HeadSums, ordinary: Tensor) -> Tensor:
    """Estimate the rows' mean from its direction and distance from the public texts' mean."""
    origin, width = ordinary.mean(0), ordinary.shape[1]
    sums = row_sums.product(steps.offset_sum, {"origin": origin}, [width, 2], FOR_MEAN).float()
    direction, offset = (sums / torch.tensor(steps.OFFSET_SCALES) / row_sums.size).T
    noises = [
        row_sums.cohort.noise_deviation(FOR_MEAN) / scale / row_sums.size
        for scale in steps.OFFSET_SCALES
    ]
    power = direction.square().sum().clamp(min=1e-12)
    shrinkage = (1 - width * noises[0] ** 2 / power).clamp(min=1e-6)  # James and Stein's
    # The ordinary texts' own distance stands in, as far as noise hides that of the rows.
    usual, measured = (ordinary - origin).norm(dim=1).mean(), offset @ direction / power / shrinkage
    variance = noises[1] ** 2 / (power * shrinkage**2)
    distance = usual.lerp(measured, DISTANCE_SPREAD**2 / (DISTANCE_SPREAD**2 + variance))
    return origin + distance * shrinkage * direction

"""The head that one client would solve for from its own rows, as a baseline."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fedsyn.head import platt
from fedsyn.head.calibration import left_out
from fedsyn.head.ridge import Solution, Sums, random_projection
from fedsyn.models.sentence_classifier import Head
from fedsyn.privacy.sums import ROWS_AT_ONCE
from fedsyn.problems import MultiLabel, Problem, Regression

Rows = tuple[Tensor, Tensor]  # embeddings and labels


def score_of_own_head(
    head: Head, problem: Problem, own: Rows, scored: Rows, penalty: float | None = None
) -> float:
    """Solve on the features of `head`, by default at the best penalty, and give the main score."""
    batches = partial(batches_of, own, problem, len(head.output.bias))
    sums = Sums.of(batches(head.features), isinstance(problem, Regression))
    solution = sums.best() if penalty is None else sums.solve(penalty)
    solved = head.with_output(solution.weight, solution.bias)
    logits = torch.cat(list(map(solved, scored[0].split(ROWS_AT_ONCE))))
    if isinstance(problem, MultiLabel):
        logits, problem = _calibrated(batches(solved), solution, sums.rows, logits)
    return problem.scores(logits, scored[1].numpy())[problem.metric]


def on_own_rows(head: Head, problem: Problem, own: Rows, seed: int) -> Head:
    """Return a like head whose centre and random features owe nothing to other clients."""
    (outputs, count), width = head.output.weight.shape, own[0].shape[1]
    linear = Sums.of(batches_of(own, problem, outputs, lambda embeddings: embeddings))
    layers = {"centre.weight": torch.eye(width), "centre.bias": -linear.mean.float()}
    if hasattr(head, "expand"):
        layers["expand.weight"] = random_projection(linear, count, seed)
    return Head.of(head.state_dict() | layers)


def batches_of(
    own: Rows, problem: Problem, outputs: int, layers: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield what the layers make of the embeddings, with the targets."""
    for embeddings, labels in zip(*(part.split(ROWS_AT_ONCE) for part in own), strict=True):
        yield layers(embeddings), problem.targets(labels, outputs)


def _calibrated(
    fitted: Iterator[tuple[Tensor, Tensor]], solution: Solution, rows: float, scores: Tensor
) -> tuple[Tensor, MultiLabel]:
    """Give the baseline the same Platt scaling and threshold as the federation's head gets."""
    prevalence, bins = solution.mean.clamp(0.5 / rows, 1 - 0.5 / rows), platt.FINE_BINS
    slope, offset = platt.pilot(prevalence.float(), solution.deviation.float())
    counts = torch.zeros(())
    for own, targets in fitted:
        logits = slope * left_out(own, targets, solution.leverage) + offset
        counts = counts + platt.histogram(logits, targets, bins)
    factor, shift = platt.platt_scaling(counts, bins, noise=0.0)
    problem = MultiLabel(platt.best_threshold(counts, bins, factor, shift, noise=0.0))
    return factor * (slope * scores + offset) + shift, problem

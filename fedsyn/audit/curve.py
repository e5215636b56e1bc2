"""Compares an attack's error rates with the whole privacy curve (Nasr et al., 2023).

At δ = 1e-5, guesses that are all right prove no ε above about 8 by themselves. But the accountant
claims a δ at every ε, and those claims can be contradicted at any target.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import beta

from fedsyn.config.schema import MAX_NOISE, MIN_NOISE
from fedsyn.privacy.accounting import Phase, epsilon_of, privacy_curve

SIGNIFICANCE = 1e-3  # the bound is nearly tight, so a usual 5% would raise false alarms
FALSE_POSITIVES = (0.0, 0.003, 0.02, 0.1, 0.3)  # the rates at which it is tested
EPSILONS = np.linspace(0, 12, 61)
BISECTION_STEPS = 9


def empirical_epsilon(
    members: np.ndarray, others: np.ndarray, phases: Sequence[Phase], delta: float
) -> float:
    """The ε of `phases` at the most noise that the scores of independent canaries allow."""
    true, false = _rates(members, others)
    excess = (true[:, None] - np.exp(EPSILONS) * false[:, None]).max(0)

    def scaled(factor: float) -> list[Phase]:
        return [replace(phase, noise=phase.noise * factor) for phase in phases]

    def is_contradicted(factor: float) -> bool:
        return bool((excess > privacy_curve(scaled(factor), EPSILONS)).any())

    quietest = min(phase.noise for phase in phases)
    low, high = min(MIN_NOISE / quietest, 0.5), MAX_NOISE / quietest
    if not is_contradicted(high):
        return 0.0
    low, high = (low, 1.0) if is_contradicted(1.0) else (1.0, high)
    for _ in range(BISECTION_STEPS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_contradicted(middle) else (middle, high)
    return epsilon_of(scaled(high), delta)


def _rates(members: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clopper-Pearson bounds at several thresholds: the lowest TPR and the highest FPR."""
    ranks = np.array([int(rate * len(others)) for rate in FALSE_POSITIVES])
    hits = (members > np.sort(others)[::-1][ranks, None]).sum(1)
    risk = SIGNIFICANCE / (2 * len(ranks))
    true = np.nan_to_num(beta.ppf(risk, hits, len(members) - hits + 1))
    return true, beta.isf(risk, ranks + 1, len(others) - ranks)

"""What an attack's scores prove: the one-run bound of Steinke, Nasr and Jagielski (2023)."""

import numpy as np
from scipy.special import expit
from scipy.stats import binom, rankdata

SIGNIFICANCE = 0.05
FALSE_POSITIVES = 0.01


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest ε that so many right guesses rule out, with 95% confidence."""
    low, high = 0.0, 64.0
    for _ in range(50):
        middle = (low + high) / 2
        is_ruled_out = _p_value(middle, canaries, guesses, right, delta) < SIGNIFICANCE
        low, high = (middle, high) if is_ruled_out else (low, middle)
    return low


def right_guesses(scores: np.ndarray, included: np.ndarray, each_way: int) -> int:
    """Guess "in" for the highest scores and "out" for the lowest. Ties go by position."""
    order = np.argsort(scores, kind="stable")
    return int(included[order[-each_way:]].sum() + (~included[order[:each_way]]).sum())


def auc(members: np.ndarray, others: np.ndarray) -> float:
    """The chance that a member scores above a non-member, with half for a tie."""
    ranks = rankdata(np.concatenate([members, others]))[: len(members)]
    return float((ranks.mean() - (len(members) + 1) / 2) / len(others))


def true_positive_rate(members: np.ndarray, others: np.ndarray) -> float:
    """At the lowest threshold that lets no more than 1% of non-members through."""
    threshold = np.sort(others)[::-1][int(FALSE_POSITIVES * len(others))]
    return float((members > threshold).mean())


def _p_value(epsilon: float, canaries: int, guesses: int, right: int, delta: float) -> float:
    hits, short = binom(guesses, expit(epsilon)), np.arange(1, right + 1)
    near_misses = np.cumsum(hits.pmf(right - short)) / short
    return min(1.0, hits.sf(right - 1) + 2 * canaries * delta * near_misses.max(initial=0))

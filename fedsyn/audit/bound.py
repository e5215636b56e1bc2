"""Membership inference metrics, and the one-run bound on ε of Steinke et al. (2023)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

SIGNIFICANCE = 0.05
FALSE_POSITIVES = 0.01


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest ε that this many right guesses rule out, with 95% confidence."""

    def excess(epsilon: float) -> float:
        return _p_value(epsilon, canaries, guesses, right, delta) - SIGNIFICANCE

    return float(brentq(excess, 0, 64)) if excess(0) < 0 else 0.0


def right_guesses(scores: np.ndarray, included: np.ndarray, each_way: int) -> int:
    """Guess "in" for the highest scores and "out" for the lowest. Ties go by position."""
    order = np.argsort(scores, kind="stable")
    return int(included[order[-each_way:]].sum() + (~included[order[:each_way]]).sum())


def auc(members: np.ndarray, others: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score([1] * len(members) + [0] * len(others), [*members, *others]))


def true_positive_rate(members: np.ndarray, others: np.ndarray) -> float:
    """The true positive rate at a false positive rate of at most 1%."""
    threshold = np.sort(others)[::-1][int(FALSE_POSITIVES * len(others))]
    return float((members > threshold).mean())


def _p_value(epsilon: float, canaries: int, guesses: int, right: int, delta: float) -> float:
    hits, short = binom(guesses, expit(epsilon)), np.arange(1, right + 1)
    near_misses = np.cumsum(hits.pmf(right - short)) / short
    return min(1.0, hits.sf(right - 1) + 2 * canaries * delta * near_misses.max(initial=0))

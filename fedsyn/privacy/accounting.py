"""ε from noise and noise from ε, for Poisson-sampled Gaussian steps.

Neighbouring data sets differ by adding or removing one unit. Every figure comes from a privacy loss
distribution (PLD) that is rounded pessimistically, so it is an upper bound.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

from fedsyn.errors import InputError

MIN_NOISE, MAX_NOISE = 0.1, 10_000.0
MIN_DELTA = 1e-9  # below it, the rounding errors of many compositions can make ε too small
MAX_STEPS = 10**6  # beyond it, composing takes minutes
MAX_EPSILON = 1e6  # beyond it there is no guarantee to speak of, and no grid to find it on
FINE_GRID = 1e-4
MAX_POINTS = 100_000  # for one step's losses, and for ε
TOLERANCE = 2e-3  # how far under its target a calibrated ε may be


@dataclass(frozen=True, order=True)
class Phase:
    """`steps` steps, each taking a unit with probability `sample_rate`, and noise of σ·C."""

    sample_rate: float
    noise: float
    steps: int


def epsilon_of(phases: Iterable[Phase], delta: float) -> float:
    steps: Counter[tuple[float, float]] = Counter()
    for phase in phases:
        steps[phase.sample_rate, phase.noise] += phase.steps
    merged = tuple(sorted(Phase(*kind, count) for kind, count in steps.items() if count))
    return _epsilon(merged, delta, MAX_POINTS) if merged else 0.0


def calibrate(phases: Sequence[Phase], epsilon: float, delta: float) -> float:
    """The factor on every phase's noise at which they spend `epsilon`, or just under it."""

    def scaled(factor: float) -> tuple[Phase, ...]:
        return tuple(replace(phase, noise=phase.noise * factor) for phase in phases)

    quietest = min(phase.noise for phase in phases)
    low, high = MIN_NOISE / quietest, MAX_NOISE / quietest
    if (least := epsilon_of(scaled(high), delta)) > epsilon:
        raise InputError(
            f"ε = {epsilon:g} is out of reach: even a noise multiplier of {MAX_NOISE:g} spends "
            f"{least:.2g}. Raise ε or δ, or take fewer steps."
        )
    # A coarse grid finds the neighbourhood cheaply, and the one that we report with decides.
    rough = _solve(lambda f: _epsilon(scaled(f), delta, 3000), epsilon, 1 / quietest, low, high)
    return _solve(lambda f: epsilon_of(scaled(f), delta), epsilon, rough, low, high)


def round_up(value: float, decimals: int = 3) -> str:
    """So that an ε or a noise that is copied from the screen errs on the safe side."""
    return f"{math.ceil(round(value * 10**decimals, 6)) / 10**decimals:.{decimals}f}"


def _solve(
    spent: Callable[[float], float], target: float, guess: float, low: float, high: float
) -> float:
    """Where the falling function `spent` is at most `target`, and near it. `high` is enough."""
    floor, aim = low, math.log(target * (1 - TOLERANCE / 2))
    last: tuple[float, float] | None = None
    for _ in range(60):
        value = spent(guess)
        if value <= target and (value >= target * (1 - TOLERANCE) or guess <= floor):
            return guess
        low, high = (low, guess) if value <= target else (guess, high)
        # ε is close to a power of the noise, so follow the secant between logarithms.
        x, y = math.log(guess), math.log(min(max(value, 1e-300), MAX_EPSILON))
        slope = (y - last[1]) / (x - last[0]) if last and x != last[0] else -2.0
        last = x, y
        step = (aim - y) / slope if slope < 0 else math.copysign(1, y - aim)
        guess = max(guess * math.exp(min(max(step, -0.7), 2)), floor)
        if not (low < guess < high or guess == low == floor):
            guess = math.sqrt(low * high)
        if high / low < 1 + 1e-6:
            break
    return high


@lru_cache(maxsize=4096)
def _epsilon(phases: tuple[Phase, ...], delta: float, points: int) -> float:
    # With little noise the losses spread so widely that a fine grid would fill the memory.
    spread = max(1 / (2 * p.noise**2) + 10 / p.noise for p in phases)
    if (rough := _rough_epsilon(phases, delta)) > MAX_EPSILON:
        return math.inf
    grid = max(spread, rough) / points
    grid = max(grid, min(FINE_GRID, 10 * grid, spread / 100))
    distributions = (_distribution(phase, grid) for phase in phases)
    return float(reduce(lambda a, b: a.compose(b), distributions).get_epsilon_for_delta(delta))


@lru_cache(maxsize=256)  # a ledger asks again for every earlier phase
def _distribution(phase: Phase, grid: float) -> Any:
    return _repeated(_one_step(phase.sample_rate, phase.noise, grid), phase.steps)


@lru_cache(maxsize=64)  # building it takes far longer than composing it
def _one_step(sample_rate: float, noise: float, grid: float) -> Any:
    # A run without privacy should not wait for this import.
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        noise, sampling_prob=sample_rate, value_discretization_interval=grid
    )


def _repeated(one_step: Any, steps: int) -> Any:
    if steps < 1000:
        return one_step.self_compose(steps)
    # dp-accounting raises a small PLD's size to the power of the steps. Ten make it a large one.
    tens, rest = divmod(steps - 1, 10)
    ten = one_step.self_compose(10, tail_mass_truncation=0)
    return ten.self_compose(tens).compose(one_step.self_compose(rest + 1))


def _rough_epsilon(phases: Sequence[Phase], delta: float) -> float:
    """Only to size the grid: the mean and a few deviations of the total loss."""
    mean = sum(
        p.steps * p.sample_rate * min(p.sample_rate * math.expm1(p.noise**-2), p.noise**-2) / 2
        for p in phases
    )
    return mean + math.sqrt(4 * mean * math.log(1 / delta))

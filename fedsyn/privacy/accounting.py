"""Privacy accounting and noise calibration for the Poisson-subsampled Gaussian mechanism.

Neighbouring data sets differ by adding or removing one unit. Every figure comes from a privacy loss
distribution (PLD) that is rounded pessimistically, so it is an upper bound.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from fedsyn.config.schema import MAX_NOISE, MIN_DELTA, MIN_NOISE
from fedsyn.utils.errors import InputError

MAX_EPSILON = 1e6  # a larger ε is reported as infinite
FINE_GRID = 1e-4
MAX_POINTS, COARSE_POINTS = 100_000, 3000  # grid sizes for reporting, and for searching
KNOTS, TAIL_DELTA = 801, 1e-11  # the points on an earlier run's privacy curve, and its least δ
LARGEST_EXPONENT = 700  # beyond it, exp overflows
TOLERANCE = 2e-3  # how far under its target a calibrated ε may be


@dataclass(frozen=True, order=True)
class Phase:
    """`steps` steps, each taking a unit with probability `sample_rate`, and noise of σ·C."""

    sample_rate: float
    noise: float
    steps: int


@dataclass(frozen=True)
class EarlierRun:
    """An earlier run's ledgers. A unit was at any one holder, so the worst counts at every ε."""

    ledgers: tuple[tuple[Phase, ...], ...]

    @classmethod
    def of(cls, ledgers: Iterable[Iterable[Sequence[float]]]) -> "EarlierRun":
        """Read each holder's phases, which are lists of [sample rate, noise, steps]."""
        phases = ([Phase(rate, noise, int(steps)) for rate, noise, steps in own] for own in ledgers)
        return cls(tuple(sorted(set(map(_merged, phases)) - {()})))

    def as_lists(self) -> list[list[list[float]]]:
        return [[[p.sample_rate, p.noise, p.steps] for p in own] for own in self.ledgers]


Cost = Phase | EarlierRun


def epsilon_of(costs: Iterable[Cost], delta: float) -> float:
    return _epsilon(_parts(costs), delta, MAX_POINTS)


def calibrate(
    phases: Sequence[Phase], epsilon: float, delta: float, beside: Sequence[Cost] = ()
) -> float:
    """The factor on every phase's noise at which they spend `epsilon`, or just under it.

    The costs in `beside` count towards `epsilon` too, but their noise is not scaled.
    """

    def spent(factor: float, points: int = MAX_POINTS) -> float:
        scaled = [replace(phase, noise=phase.noise * factor) for phase in phases]
        return _epsilon(_parts([*scaled, *beside]), delta, points)

    quietest = min(phase.noise for phase in phases)
    low, high = MIN_NOISE / quietest, MAX_NOISE / quietest
    if (least := spent(high)) > epsilon:
        raise InputError(
            f"ε = {epsilon:g} is out of reach: even a noise multiplier of {MAX_NOISE:g} spends "
            f"{least:.2g}. Raise ε or δ, or take fewer steps."
        )
    # A coarse grid gives a cheap first guess, which the reporting grid then refines.
    rough = _solve(lambda factor: spent(factor, COARSE_POINTS), epsilon, 1 / quietest, low, high)
    return _solve(spent, epsilon, rough, low, high)


def privacy_curve(costs: Iterable[Cost], epsilons: np.ndarray) -> np.ndarray:
    """The δ at each of `epsilons`, which must be increasing."""
    return np.asarray(_composed(_parts(costs), COARSE_POINTS).get_delta_for_epsilon(epsilons))


def round_up(value: float, decimals: int = 3) -> str:
    """Round upwards, so that a printed ε or noise multiplier errs on the safe side."""
    return f"{math.ceil(round(value * 10**decimals, 6)) / 10**decimals:.{decimals}f}"


def _solve(
    spent: Callable[[float], float], target: float, guess: float, low: float, high: float
) -> float:
    """Find where the decreasing `spent` is just under `target`. At `high` it must be under it."""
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


def _merged(phases: Iterable[Phase]) -> tuple[Phase, ...]:
    steps: Counter[tuple[float, float]] = Counter()
    for phase in phases:
        steps[phase.sample_rate, phase.noise] += phase.steps
    return tuple(sorted(Phase(*kind, count) for kind, count in steps.items() if count))


def _parts(costs: Iterable[Cost]) -> tuple[Cost, ...]:
    """Merge the costs into as few equivalent ones as possible, in a fixed order."""
    phases: list[Phase] = []
    runs: list[EarlierRun] = []
    for cost in costs:
        if isinstance(cost, EarlierRun) and len(cost.ledgers) > 1:
            runs.append(cost)
        else:
            phases += _typical(cost)
    return (*_merged(phases), *runs)


def _typical(cost: Cost) -> Sequence[Phase]:
    return [cost] if isinstance(cost, Phase) else max(cost.ledgers, key=_mean_loss, default=())


@lru_cache(maxsize=4096)
def _epsilon(parts: tuple[Cost, ...], delta: float, points: int) -> float:
    if not parts:
        return 0.0
    if _rough_epsilon(parts, delta) > MAX_EPSILON:
        return math.inf
    return float(_composed(parts, points, delta).get_epsilon_for_delta(delta))


def _composed(parts: Sequence[Cost], points: int, delta: float = MIN_DELTA) -> Any:
    # With little noise the losses spread so widely that a fine grid would fill the memory.
    spread = max(1 / (2 * p.noise**2) + 10 / p.noise for part in parts for p in _typical(part))
    grid = max(spread, _rough_epsilon(parts, delta)) / points
    grid = max(grid, min(FINE_GRID, 10 * grid, spread / 100))
    return reduce(lambda a, b: a.compose(b), (_distribution(part, grid) for part in parts))


@lru_cache(maxsize=256)  # a ledger asks again for every earlier phase
def _distribution(part: Cost, grid: float) -> Any:
    if isinstance(part, Phase):
        return _repeated(_one_step(part.sample_rate, part.noise, grid), part.steps)
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution

    # Connect-the-dots (Doroshenko, 2022) on the highest of the holders' curves bounds them all.
    holders = _holders_distributions(part)
    reach = max(own.get_epsilon_for_delta(TAIL_DELTA) for own in holders) / grid + 1
    knots = np.unique(np.linspace(-reach, reach, KNOTS).round())
    deltas = np.max([own.get_delta_for_epsilon(knots * grid) for own in holders], 0).clip(0, 1)
    deltas = np.maximum.accumulate(deltas[::-1])[::-1]  # rounding can make δ rise
    masses = pld_pmf.create_pmf_pessimistic_connect_dots(grid, knots, deltas)
    return privacy_loss_distribution.PrivacyLossDistribution(masses.to_dense_pmf())


@lru_cache(maxsize=32)
def _holders_distributions(run: EarlierRun) -> list[Any]:
    return [_composed(own, COARSE_POINTS) for own in run.ledgers]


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


def _rough_epsilon(parts: Sequence[Cost], delta: float) -> float:
    """Estimate ε from the mean and the spread of the privacy loss, only to size the grid."""
    mean = sum(_mean_loss(_typical(part)) for part in parts)
    return mean + math.sqrt(4 * mean * math.log(1 / delta))


def _mean_loss(phases: Sequence[Phase]) -> float:
    def of_one_step(rate: float, precision: float) -> float:
        return rate * min(rate * math.expm1(min(precision, LARGEST_EXPONENT)), precision) / 2

    return sum(p.steps * of_one_step(p.sample_rate, p.noise**-2) for p in phases)

"""Proposing a sweep's next point from the trials so far, so that no sampler state is stored."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

from fedsyn.studies.space import MAX_TRIALS, Point, Range, Search, SweepSettings
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import derive_seed

RANDOM_START = 5  # trials before the Bayesian search trusts its model
DRAWS = 20  # attempts of each sampler to find an untried point

optuna.logging.set_verbosity(optuna.logging.ERROR)


def trials_of(search: Search, settings: SweepSettings) -> int:
    size = math.prod(_size(values) for values in search.space.values())
    if settings.method == "grid" and size > MAX_TRIALS:
        raise InputError(
            f"The grid has {size:,} points, and the most is {MAX_TRIALS:,}. Shrink it, or set "
            'sweep.method = "bayes".'
        )
    return int(size if settings.method == "grid" else min(size, settings.trials))


def propose(
    search: Search, method: str, seed: int, tried: Sequence[tuple[Point, float | None]]
) -> Point:
    """Return a new point. `tried` holds each earlier one's score, or None while it runs."""
    taken = [point for point, _ in tried]
    seed = derive_seed(seed, "sweep", len(tried)) % 2**32
    return next(p for p in _candidates(search, method, seed, tried) if p not in taken)


def _candidates(
    search: Search, method: str, seed: int, tried: Sequence[tuple[Point, float | None]]
) -> Iterator[Point]:
    space = {key: _in_order(values) for key, values in search.space.items()}
    lists = {key: values for key, values in space.items() if isinstance(values, list)}
    distributions = {key: _distribution(values) for key, values in space.items()}
    bayes = TPESampler(seed=seed, n_startup_trials=RANDOM_START, constant_liar=True)
    random = RandomSampler(seed)
    samplers: dict[str, list[Any]] = {"grid": [], "random": [random], "bayes": [bayes, random]}
    for sampler in samplers[method]:
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for point, score in tried:
            state = TrialState.RUNNING if score is None else TrialState.COMPLETE
            drawn = {k: lists[k].index(v) if k in lists else v for k, v in point.items()}
            study.add_trial(
                create_trial(state=state, value=score, params=drawn, distributions=distributions)
            )
        for _ in range(DRAWS):
            drawn = study.ask(distributions).params
            yield {k: lists[k][drawn[k]] if k in lists else drawn[k] for k in space}
    # The grid is also the fallback when the samplers find nothing new in a finite space.
    listed = (
        range(int(v.min), int(v.max) + 1) if isinstance(v, Range) else v
        for v in search.space.values()
    )
    yield from (dict(zip(space, values, strict=True)) for values in product(*listed))


def _size(values: list[Any] | Range) -> float:
    if isinstance(values, Range):
        return values.max - values.min + 1 if values.is_whole else math.inf
    return len(values)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _in_order(values: list[Any] | Range) -> Any:
    return sorted(values) if isinstance(values, list) and _are_numbers(values) else values


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    """Search a list by index, which for sorted numbers tells the sampler which are close."""
    if isinstance(values, Range) and values.is_whole:
        return IntDistribution(int(values.min), int(values.max), log=values.log)
    if isinstance(values, Range):
        return FloatDistribution(values.min, values.max, log=values.log)
    if _are_numbers(values):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))

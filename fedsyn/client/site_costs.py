"""The (ε, δ) that a site must reserve for a run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from fedsyn.client.site_ledger import Reservation
from fedsyn.config.schema import MIN_DELTA, Config, PrivacyConfig
from fedsyn.privacy.accounting import Phase, epsilon_of, round_up
from fedsyn.privacy.sizes import size_phase
from fedsyn.runs.budgets import budget_of, most_epsilon, releases_size, shares_noise
from fedsyn.strategy import find_strategy

ANY_SIZE = 1000  # the noise of shared sums does not depend on the size


def cost_of(run: str, config: Config, site: int, size: int) -> Reservation:
    if not (privacy := _own_guarantee(config)):
        return Reservation(run, config.strategy.name, None, None, None)
    budget, epsilon = budget_of(config, site, size), most_epsilon(config, site, size)
    cost = _guarantee(run, config.strategy.name, epsilon, privacy.delta, privacy)
    if not shares_noise(config):
        return cost
    return _with_own_noise(cost, budget.epsilon(privacy.delta, _most_shares(config)))


def least_cost(run: str, config: Config, site: int) -> Reservation:
    """The part of the cost that does not depend on the site's size."""
    if not (privacy := _own_guarantee(config)):
        return Reservation(run, config.strategy.name, None, None, None)
    for_size = size_cost(config, [size_phase(privacy)]).epsilon if releases_size(config) else 1e-9
    epsilon = privacy.epsilon or for_size
    cost = _guarantee(run, config.strategy.name, epsilon, privacy.delta, privacy)
    if not (privacy.epsilon and shares_noise(config)):
        return cost
    sums = replace(budget_of(config, site, ANY_SIZE), trainings=0)
    return _with_own_noise(cost, sums.epsilon(privacy.delta, _most_shares(config)))


def size_cost(config: Config, phases: Sequence[Phase]) -> Reservation:
    """The cost of a run that the site declines after it has drawn its noisy size."""
    assert config.dp_guarantee
    epsilon = float(round_up(epsilon_of(phases, MIN_DELTA)))
    return _guarantee(uuid4().hex, "its size alone", epsilon, MIN_DELTA, config.dp_guarantee)


def _guarantee(
    run: str, strategy: str, epsilon: float | None, delta: float, privacy: PrivacyConfig
) -> Reservation:
    return Reservation(run, strategy, epsilon, delta, privacy.unit, unit_column=privacy.unit_column)


def _own_guarantee(config: Config) -> PrivacyConfig | None:
    """Return the run's privacy settings, if the site itself adds secret noise."""
    privacy = config.dp_guarantee
    by_server = find_strategy(config.strategy.name).spec.is_client_level_dp
    return privacy if privacy and not (by_server or privacy.reproducible) else None


def _with_own_noise(cost: Reservation, own_noise: float) -> Reservation:
    """`own_noise` is the ε at the smallest share of the noise that the server can ask for."""
    alone = max(float(round_up(own_noise)), cost.epsilon or 0) if own_noise < math.inf else None
    return replace(cost, epsilon=alone, shared_epsilon=cost.epsilon)


def _most_shares(config: Config) -> int:
    return max(config.clients.count - 1, 1)

"""A client's budget, which the server's plan and the client itself both derive from the config."""

from dataclasses import replace

from fedsyn.config.schema import Config
from fedsyn.privacy.accounting import round_up
from fedsyn.privacy.budget import Budget
from fedsyn.runs.folder import Record
from fedsyn.strategy import find_strategy, strategy_settings


def budget_of(config: Config, client: int, size: int) -> Budget:
    """In a simulation, the reference's steps with the batch and the noise scaled down alike."""
    budget = _real_budget(config, client, size)
    if config.guarantee:
        return budget
    batch = min(config.clients.settings_of(client).batch_size, size)
    noise = budget.phase.noise * batch / budget.divisor
    phase = replace(budget.phase, sample_rate=batch / size, noise=noise)
    return replace(budget, phase=phase, divisor=batch)


def most_epsilon(config: Config, client: int, size: int) -> float:
    """What the whole run may cost a client: the target, or else what its noise comes to."""
    assert config.guarantee
    target, delta = config.guarantee.epsilon, config.guarantee.delta
    return target or float(round_up(budget_of(config, client, size).epsilon(delta)))


def reference_of(config: Config, client: int, size: int) -> Record:
    """The private run that a simulation imitates."""
    assert config.noise
    budget = _real_budget(config, client, size)
    return {
        "batch_size": budget.divisor,
        "noise_multiplier": budget.phase.noise,
        "steps": budget.phase.steps * budget.trainings,
        "epsilon": budget.epsilon(config.noise.delta),
        "delta": config.noise.delta,
    }


def _real_budget(config: Config, client: int, size: int) -> Budget:
    privacy, settings = config.noise, config.clients.settings_of(client)
    assert privacy, "only a run with noise has a budget"
    batch = privacy.reference_batch_size or settings.batch_size
    strategy = find_strategy(config.strategy.name)
    run = config.rounds, strategy_settings(config.strategy)
    for_head = strategy.head_releases * strategy.head_fits(config)
    uses = strategy.trainings(*run), strategy.releases(*run) + for_head
    return Budget.of(privacy, settings.model_copy(update={"batch_size": batch}), size, *uses)

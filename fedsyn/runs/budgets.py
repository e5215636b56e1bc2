"""A client's budget, which the server's plan and the client itself both derive from the config."""

from dataclasses import replace

from fedsyn.config.schema import Config
from fedsyn.privacy.accounting import epsilon_of, round_up
from fedsyn.privacy.budget import Budget, inherited
from fedsyn.privacy.sizes import size_phase
from fedsyn.runs.folder import Record
from fedsyn.strategy import find_strategy, strategy_settings


def budget_of(config: Config, client: int, size: int) -> Budget:
    """A low-batch proxy run takes the reference's steps with batch and noise scaled alike."""
    budget = _real_budget(config, client, size)
    if config.dp_guarantee:
        return budget
    batch = min(config.clients.settings_of(client).batch_size, size)
    noise = budget.phase.noise * batch / budget.expected_batch_size
    phase = replace(budget.phase, sample_rate=batch / size, noise=noise)
    return replace(budget, phase=phase, expected_batch_size=batch)


def releases_size(config: Config) -> bool:
    """Whether each client releases a noisy count of its rows or users."""
    privacy, strategy = config.dp_guarantee, find_strategy(config.strategy.name)
    if not privacy or privacy.public_partition or strategy.spec.is_client_level_dp:
        return False
    is_needed = not privacy.public_size or (config.partitions_by_hash and config.data.limit)
    return bool(is_needed) and reads_rows(config)


def reads_rows(config: Config) -> bool:
    return find_strategy(config.strategy.name).spec.uses_clients and any(_uses(config))


def shares_noise(config: Config) -> bool:
    """Whether each client adds only a share of the noise in the run's sums."""
    is_on = config.federation.secure_aggregation and config.federation.shared_noise
    can_share = find_strategy(config.strategy.name).spec.replies == "summed-with-shared-noise"
    return bool(config.dp_guarantee and is_on and can_share and _uses(config)[1])


def opening_epsilon(config: Config) -> float | None:
    """Return what earlier runs and the release of its size have cost a client."""
    if not (privacy := config.dp_guarantee):
        return None
    size = [size_phase(privacy)] * releases_size(config)
    return epsilon_of([*inherited(privacy), *size], privacy.delta)


def most_epsilon(config: Config, client: int, size: int) -> float:
    """Return the most that the run can cost a client: the target ε, or that of its noise."""
    assert config.dp_guarantee
    target, delta = config.dp_guarantee.epsilon, config.dp_guarantee.delta
    return target or float(round_up(budget_of(config, client, size).epsilon(delta)))


def reference_of(config: Config, client: int, size: int) -> Record:
    """Describe the private run that a low-batch proxy run imitates."""
    assert config.dp_noise
    budget = _real_budget(config, client, size)
    return {
        "batch_size": budget.expected_batch_size,
        "noise_multiplier": budget.phase.noise,
        "steps": budget.phase.steps * budget.trainings,
        "epsilon": budget.epsilon(config.dp_noise.delta),
        "delta": config.dp_noise.delta,
    }


def _real_budget(config: Config, client: int, size: int) -> Budget:
    privacy, settings = config.dp_noise, config.clients.settings_of(client)
    assert privacy, "only a run with noise has a budget"
    batch = privacy.reference_batch_size or settings.batch_size
    settings = settings.model_copy(update={"batch_size": batch})
    return Budget.of(
        privacy, settings, size, *_uses(config), releases_size(config), shares_noise(config)
    )


def _uses(config: Config) -> tuple[int, int]:
    """Return how many DP-SGD runs and how many noisy queries a client may answer."""
    strategy = find_strategy(config.strategy.name)
    run = config.rounds, strategy_settings(config.strategy)
    for_head = strategy.head_releases * strategy.head_fits(config)
    return strategy.trainings(*run), strategy.releases(*run) + for_head

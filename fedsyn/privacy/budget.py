"""From [privacy] and a holder's size to the rate, steps and noise of its training."""

import math
from dataclasses import dataclass, replace

from fedsyn.config.schema import ClientsConfig, PrivacyConfig
from fedsyn.errors import InputError
from fedsyn.privacy.accounting import MAX_STEPS, Phase, calibrate, epsilon_of
from fedsyn.privacy.ledger import Terms

NO_RELEASE = Phase(sample_rate=1.0, noise=1.0, steps=0)


@dataclass(frozen=True)
class Budget:
    phase: Phase  # of one training
    divisor: int  # the expected batch size. The real one is private
    trainings: int
    release: Phase = NO_RELEASE  # all of its private sums

    @classmethod
    def of(
        cls,
        privacy: PrivacyConfig,
        settings: ClientsConfig,
        size: int,
        trainings: int,
        releases: int = 0,
    ) -> "Budget":
        """For a holder of `size` units that trains, and releases a sum, at most so often."""
        divisor = min(settings.batch_size, size)
        rate, steps = divisor / size, math.ceil(settings.epochs * size / divisor)
        if steps * trainings > MAX_STEPS:
            raise InputError(f"Over {MAX_STEPS:,} private steps; raise clients.batch-size.")
        whole, release = with_noise(
            privacy, Phase(rate, 1.0, steps * trainings), replace(NO_RELEASE, steps=releases)
        )
        return cls(replace(whole, steps=steps), divisor, trainings, release)

    def epsilon(self, delta: float) -> float:
        return epsilon_of([*[self.phase] * self.trainings, self.release], delta)


def with_noise(privacy: PrivacyConfig, *phases: Phase) -> list[Phase]:
    """The phases at the config's noise or, for a target, at noises that share it about equally."""
    target, delta = privacy.epsilon, privacy.delta
    if privacy.noise_multiplier:
        noisy = [replace(phase, noise=privacy.noise_multiplier) for phase in phases]
        if (spent := epsilon_of(noisy, delta)) == math.inf:
            raise InputError("privacy.noise-multiplier is too small for any ε; raise it.")
        if target and spent > target:
            raise InputError(
                f"privacy.noise-multiplier would spend ε = {spent:.3g}, past privacy.epsilon. "
                "Raise one of them, or leave one out."
            )
        return noisy
    assert target, "a private config has one or the other"
    alone = [replace(p, noise=calibrate([p], target, delta)) if p.steps else p for p in phases]
    taken = [phase for phase in alone if phase.steps]
    factor = calibrate(taken, target, delta) if len(taken) > 1 else 1.0
    return [replace(phase, noise=phase.noise * factor) for phase in alone]


def terms_of(privacy: PrivacyConfig, unit: str) -> Terms:
    return Terms(unit, privacy.delta, privacy.epsilon, privacy.reproducible)

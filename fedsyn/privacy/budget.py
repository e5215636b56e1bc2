"""From [privacy] and a holder's size to the rate, steps and noise of its training."""

import math
from dataclasses import dataclass, replace

from fedsyn.config.schema import ClientsConfig, PrivacyConfig
from fedsyn.errors import InputError
from fedsyn.privacy.accounting import MAX_STEPS, Phase, calibrate, epsilon_of
from fedsyn.privacy.ledger import Terms


@dataclass(frozen=True)
class Budget:
    phase: Phase  # of one training
    divisor: int  # the expected batch size. The real one is private
    trainings: int

    @classmethod
    def of(
        cls, privacy: PrivacyConfig, settings: ClientsConfig, size: int, trainings: int
    ) -> "Budget":
        """For a holder of `size` units that is asked to train at most `trainings` times."""
        divisor = min(settings.batch_size, size)
        rate, steps = divisor / size, math.ceil(settings.epochs * size / divisor)
        if steps * trainings > MAX_STEPS:
            raise InputError(f"Over {MAX_STEPS:,} private steps; raise clients.batch-size.")
        whole = Phase(rate, privacy.noise_multiplier or 1.0, steps * trainings)
        if privacy.noise_multiplier is None:
            assert privacy.epsilon, "a private config has one or the other"
            whole = replace(whole, noise=calibrate([whole], privacy.epsilon, privacy.delta))
        elif (spent := epsilon_of([whole], privacy.delta)) == math.inf:
            raise InputError("privacy.noise-multiplier is too small for any ε; raise it.")
        elif privacy.epsilon and spent > privacy.epsilon:
            raise InputError(
                f"privacy.noise-multiplier would spend ε = {spent:.3g} at a client of size "
                f"{size:,}, past privacy.epsilon. Raise one of them, or leave one out."
            )
        return cls(replace(whole, steps=steps), divisor, trainings)

    def epsilon(self, delta: float) -> float:
        return epsilon_of([self.phase] * self.trainings, delta)


def terms_of(privacy: PrivacyConfig) -> Terms:
    return Terms(privacy.unit, privacy.delta, privacy.epsilon, privacy.reproducible)

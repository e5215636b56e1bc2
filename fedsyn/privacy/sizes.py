"""A holder's number of units, released with noise so that the guarantee covers it.

The size sets the sampling rate, the steps and the noise. The exact one would tell any two
neighbouring data sets apart.
"""

from functools import cache

import torch

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.accounting import Phase, calibrate
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import SecureRng

# Ten times the noise of one query at the whole ε, which raises all other noise by 0.5%.
NOISE_FACTOR = 10
MULTIPLIER_FACTOR = 20  # multiplies the noise multiplier in a run without a target ε
USUAL_DELTA = 1e-5  # the run's own δ may depend on the size


def size_phase(privacy: PrivacyConfig) -> Phase:
    if privacy.epsilon:
        return Phase(1.0, _noise_at(privacy.epsilon), 1)
    assert privacy.noise_multiplier, "a private config has one or the other"
    return Phase(1.0, MULTIPLIER_FACTOR * privacy.noise_multiplier, 1)


def noisy_size(units: int, privacy: PrivacyConfig, seed: int) -> tuple[int, list[Phase]]:
    """Return the size and its cost, which must be in the ledger before the size is sent."""
    cost: list[Phase] = []
    mechanism = Gaussian(
        Clipper(1.0), cost.append, SecureRng(seed if privacy.reproducible else None)
    )
    size = mechanism.sum(size_phase(privacy), lambda _: torch.tensor([units], dtype=torch.float64))
    return max(round(size.item()), 1), cost


@cache
def _noise_at(epsilon: float) -> float:
    return float(f"{NOISE_FACTOR * calibrate([Phase(1.0, 1.0, 1)], epsilon, USUAL_DELTA):.2g}")

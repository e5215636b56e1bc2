"""The accounting behind `fedsyn epsilon`."""

import math
from dataclasses import replace
from typing import Any

from fedsyn.config.schema import MAX_NOISE, MAX_STEPS, MIN_DELTA, MIN_NOISE
from fedsyn.privacy.accounting import Phase, calibrate, epsilon_of, round_up
from fedsyn.utils.errors import InputError


def answer(
    rate: float, delta: float, written: list[str], target: float | None, steps: int | None
) -> dict[str, Any]:
    if not 0 < rate <= 1:
        raise InputError("--sample-rate (batch size ÷ data size) must be above 0, and at most 1.")
    if not MIN_DELTA <= delta < 1:
        raise InputError(f"--delta must be at least {MIN_DELTA:g}, and below 1.")
    if bool(written) == (steps is not None) or (target is None and not written):
        raise InputError("Give --phase SIGMA:STEPS for an ε, or --epsilon and --steps for a noise.")
    phases = [_phase(rate, text) for text in written or [f"1:{steps}"]]
    if target is not None:
        if not 0 < target < math.inf:
            raise InputError("--epsilon must be a number above 0.")
        factor = calibrate(phases, target, delta)
        phases = [replace(phase, noise=phase.noise * factor) for phase in phases]
    if (spent := epsilon_of(phases, delta)) == math.inf:
        raise InputError("That is too little noise for any ε; raise it, or take fewer steps.")
    return {
        "epsilon": spent,
        "delta": delta,
        "noise_multiplier": phases[0].noise,
        "phases": [[phase.noise, phase.steps] for phase in phases],
    }


def describe(facts: dict[str, Any]) -> str:
    phases = ", ".join(
        f"{steps:,} steps at σ = {round_up(noise, 4)}" for noise, steps in facts["phases"]
    )
    return f"ε = {round_up(facts['epsilon'])} at δ = {facts['delta']:g}, for {phases}"


def _phase(rate: float, text: str) -> Phase:
    noise, _, steps = text.partition(":")
    try:
        phase = Phase(rate, float(noise), int(steps))
    except ValueError:
        raise InputError(f"--phase {text!r} is not SIGMA:STEPS, as in 1.1:2000.") from None
    if not MIN_NOISE <= phase.noise <= MAX_NOISE:
        raise InputError(f"A noise multiplier must be from {MIN_NOISE:g} to {MAX_NOISE:g}.")
    if not 1 <= phase.steps <= MAX_STEPS:
        raise InputError(f"The number of steps must be from 1 to {MAX_STEPS:,}.")
    return phase

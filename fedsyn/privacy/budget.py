"""The sample rate, steps and noise of a data holder, derived from [privacy] and its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fedsyn.config.schema import MAX_STEPS, ClientsConfig, PrivacyConfig
from fedsyn.privacy.accounting import Cost, EarlierRun, Phase, calibrate, epsilon_of
from fedsyn.privacy.ledger import Terms
from fedsyn.privacy.sizes import size_phase
from fedsyn.utils.errors import InputError

NO_RELEASE = Phase(sample_rate=1.0, noise=1.0, steps=0)
MAX_NOISES = 200  # each has a privacy loss distribution of its own


@dataclass(frozen=True)
class Budget:
    phase: Phase  # one DP-SGD run, at the first epoch's noise
    expected_batch_size: int  # the real batch size is private
    trainings: int  # the number of DP-SGD runs
    release: Phase = NO_RELEASE  # all of its noisy queries
    decay: float = 0.0  # in epoch e of the run, the noise is divided by e to this power
    epochs: int = 1  # per DP-SGD run
    beside: tuple[Cost, ...] = ()  # its noisy size, and the runs that its models come from

    @classmethod
    def of(
        cls,
        privacy: PrivacyConfig,
        settings: ClientsConfig,
        size: int,
        trainings: int,
        releases: int = 0,
        releases_size: bool = False,
        shares_noise: bool = False,
    ) -> "Budget":
        """Plan at most `trainings` DP-SGD runs and `releases` noisy queries on `size` units."""
        expected_batch_size = min(settings.batch_size, size)
        steps = settings.steps or math.ceil(settings.epochs * size / expected_batch_size)
        if steps * trainings > MAX_STEPS:
            raise InputError(f"DP-SGD needs over {MAX_STEPS:,} steps; raise clients.batch-size.")
        if privacy.noise_decay and settings.stages * trainings > MAX_NOISES:
            raise InputError(f"Noise can decay over {MAX_NOISES} epochs at most; take fewer.")
        phase = Phase(expected_batch_size / size, 1.0, steps)
        release = replace(NO_RELEASE, steps=releases)
        beside: tuple[Cost, ...] = (*inherited(privacy), *[size_phase(privacy)] * releases_size)
        decay, epochs = privacy.noise_decay, settings.stages
        draft = cls(phase, expected_batch_size, trainings, release, decay, epochs, beside)
        if shares_noise and releases and not privacy.noise_multiplier:
            noise, release_noise = _common_noises(privacy, draft)
        else:
            shares = [1.0, privacy.release_share]
            noise, release_noise = noises_for(
                privacy, draft.all_phases(), [release], shares=shares, beside=beside
            )
        return replace(
            draft, phase=replace(phase, noise=noise), release=replace(release, noise=release_noise)
        )

    def phases(self, training: int) -> list[Phase]:
        """The phases of one DP-SGD run. Runs are numbered from 1."""
        if not self.decay:
            return [self.phase]
        ends = [self.phase.steps * epoch // self.epochs for epoch in range(self.epochs + 1)]
        return [
            Phase(self.phase.sample_rate, self.phase.noise * epoch**-self.decay, end - start)
            for epoch, (start, end) in enumerate(pairwise(ends), (training - 1) * self.epochs + 1)
        ]

    def all_phases(self) -> list[Phase]:
        if not self.decay:
            return [replace(self.phase, steps=self.phase.steps * self.trainings)]
        return [phase for number in range(self.trainings) for phase in self.phases(number + 1)]

    def epsilon(self, delta: float, holders: int = 1) -> float:
        """If `holders` share the noise of the sums, only this holder's own share counts."""
        release = replace(self.release, noise=self.release.noise / math.sqrt(holders))
        return epsilon_of([*self.all_phases(), release, *self.beside], delta)


def noises_for(
    privacy: PrivacyConfig,
    *mechanisms: Sequence[Phase],
    shares: Sequence[float] = (1.0,),
    beside: Sequence[Cost] = (),
) -> list[float]:
    """Each mechanism's noise factor: the config's, or calibrated so that together they spend ε.

    A mechanism's noise is divided by its entry in `shares`.
    """
    target, delta = privacy.epsilon, privacy.delta

    def together(factors: Sequence[float]) -> list[Phase]:
        pairs = zip(mechanisms, factors, strict=True)
        return [replace(p, noise=p.noise * factor) for own, factor in pairs for p in own if p.steps]

    if privacy.noise_multiplier:
        given = [privacy.noise_multiplier / share for share in shares]
        if (spent := epsilon_of([*together(given), *beside], delta)) == math.inf:
            raise InputError("privacy.noise-multiplier is too small for any ε; raise it.")
        if target and spent > target:
            raise InputError(
                f"privacy.noise-multiplier would spend ε = {spent:.3g}, past privacy.epsilon. "
                "Raise one of them, or leave one out."
            )
        return given
    assert target, "a private config has one or the other"
    used = [any(phase.steps for phase in own) for own in mechanisms]
    alone = [
        calibrate(own, target, delta, beside) / share if is_used else 1.0
        for own, share, is_used in zip(mechanisms, shares, used, strict=True)
    ]
    factor = calibrate(together(alone), target, delta, beside) if sum(used) > 1 else 1.0
    return [noise * factor for noise in alone]


def terms_of(privacy: PrivacyConfig, unit: str) -> Terms:
    return Terms(unit, privacy.delta, privacy.epsilon, privacy.reproducible, privacy.inherited)


def inherited(privacy: PrivacyConfig) -> list[EarlierRun]:
    return list(map(EarlierRun.of, privacy.inherited))


def _common_noises(privacy: PrivacyConfig, draft: Budget) -> tuple[float, float]:
    """The noise of training and of the sums. Shares add up only if all holders use the latter."""
    target, delta, training = privacy.epsilon, privacy.delta, draft.all_phases()
    assert target, "a private config has a target or a noise multiplier"
    common = calibrate([draft.release], target, delta, [*inherited(privacy), size_phase(privacy)])
    if not draft.trainings:
        return 1.0, common
    common *= math.hypot(1, 1 / privacy.release_share)
    sums = replace(draft.release, noise=common)
    return calibrate(training, target, delta, [*draft.beside, sums]), common

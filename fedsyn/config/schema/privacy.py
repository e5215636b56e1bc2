"""[privacy] and [audit]."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsyn.config.schema.base import Count, Name, NonNegativeInt, Settings, Share

MIN_NOISE, MAX_NOISE = 0.1, 10_000.0
MIN_DELTA = 1e-9  # below it, the rounding errors of many compositions can make ε too small
MAX_STEPS = 10**6  # beyond it, composing takes minutes

Repeats = Annotated[int, Field(ge=1, le=10_000)]


class PrivacyConfig(Settings):
    """These keys set [differential privacy](privacy.md)."""

    SITUATIONAL = (
        "delta",
        "max_grad_norm",
        "public_partition",
        "inherited",
        "inherited_conditions",
    )

    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    """This is the whole run's ε. `inf` switches privacy off."""
    delta: Annotated[float, Field(ge=MIN_DELTA, lt=1)] = 1e-5
    """This is the guarantee's δ."""
    noise_multiplier: Annotated[float, Field(ge=MIN_NOISE, le=MAX_NOISE)] | None = None
    """This fixes DP-SGD's noise σ, and `epsilon` is then only a limit."""
    max_grad_norm: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Each unit's gradient is clipped to this norm, C."""
    clipping: Literal["clip", "normalize"] = "clip"
    """`clip` scales a gradient g by min(1, C/‖g‖), and `normalize` by C/(‖g‖ + C/100)."""
    noise_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """In epoch e, σ is divided by e to this power, for up to 200 epochs."""
    projection: Share | None = None
    """Each step keeps this fraction of each tensor's coordinates."""
    release_share: Share = 1.0
    """Lower values give noisy sums more noise, and leave more of ε to training."""
    reference_batch_size: Count | None = None
    """This makes the run a low-batch proxy, without privacy, for one of this batch size."""
    physical_batch_size: Count = 128
    """This many rows are in memory at once, without changing the step."""
    gradients: Literal["norms", "per-example", "one-at-a-time"] = "norms"
    """Clipping uses ghost clipping (`norms`, the fastest), `per-example` gradients, or microbatches
    of one (`one-at-a-time`). They differ only by rounding."""
    unit_column: Name | None = None
    """This column names each row's person, which gives user-level DP."""
    public_size: Count | None = None
    """This public number of units replaces every client's noisy size."""
    public_partition: bool = False
    """If true, sizes are exact and the partition is public. **ε then covers each client's rows,
    but not how the file was partitioned.**"""
    public_start: bool = False
    """This declares that the initial models never trained on the run's rows."""
    inherited: list[list[list[list[float]]]] = []
    """Here fedsyn records the initial models' ledgers."""
    inherited_conditions: list[str] = []
    """Here it records their guarantees' conditions."""
    reproducible: bool = False
    """If true, noise and batches derive from `seed`. **This protects nobody.**"""

    @model_validator(mode="before")
    @classmethod
    def _infinite_is_unset(cls, table: Any) -> Any:
        if not (isinstance(table, dict) and table.get("epsilon") == math.inf):
            return table
        if table.keys() & {"noise-multiplier", "noise_multiplier"}:
            raise ValueError("epsilon = inf means no privacy, but noise-multiplier asks for it")
        return table | {"epsilon": None}

    @field_validator("inherited")
    @classmethod
    def _holds_phases(cls, runs: list[Any]) -> list[Any]:
        for rate, noise, steps in (phase for run in runs for ledger in run for phase in ledger):
            if not (0 < rate <= 1 and noise > 0 and 1 <= steps <= MAX_STEPS):
                raise ValueError("each phase is a sample rate, a noise multiplier and its steps")
        return runs

    @property
    def is_switched_off(self) -> bool:
        """Whether the user wrote `epsilon = inf`, as opposed to forgetting ε."""
        return "epsilon" in self.model_fields_set and not (self.epsilon or self.noise_multiplier)

    @property
    def unit(self) -> str:
        return "person" if self.unit_column else "example"


class AuditConfig(Settings):
    """These keys set up `fedsyn audit`."""

    canaries: Annotated[int, Field(ge=2, le=10**6)] = 1000
    """This many rows, at most half of all, are mislabelled to serve as canaries."""
    guesses: Count = 50
    """The attack guesses "in" for this many canaries and "out" for as many. Trying several values
    voids the confidence level."""
    client: NonNegativeInt | None = None
    """This client trains on a random half of the canaries. Unset, it is the largest."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5
    """The audit of a run without privacy uses this δ."""
    repeats: Annotated[list[Repeats], Field(max_length=10)] | None = None
    """To audit a fine-tuned generator, secrets are planted in this many rows each. Unset, it is
    `[1, 10, 100]`."""

    @model_validator(mode="after")
    def _guesses_each_canary_once(self) -> Self:
        if 2 * self.guesses > self.canaries:
            raise ValueError(
                "guesses are both in and out, so lower them to half of canaries at most"
            )
        return self

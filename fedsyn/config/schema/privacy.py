"""[privacy] and [audit]."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from fedsyn.config.schema.base import (
    Count,
    Name,
    NonNegativeInt,
    Settings,
    Share,
)

MIN_NOISE, MAX_NOISE = 0.1, 10_000.0
MIN_DELTA = 1e-9  # below it, the rounding errors of many compositions can make ε too small
MAX_STEPS = 10**6  # beyond it, composing takes minutes


class PrivacyConfig(Settings):
    """[Differential privacy](privacy.md)."""

    SITUATIONAL = (
        "delta",
        "max_grad_norm",
        "public_partition",
        "inherited",
        "inherited_conditions",
    )

    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    """The target for the whole run, or `inf` for no privacy."""
    delta: Annotated[float, Field(ge=MIN_DELTA, lt=1)] = 1e-5
    """δ, which must be below one over the number of units."""
    noise_multiplier: Annotated[float, Field(ge=MIN_NOISE, le=MAX_NOISE)] | None = None
    """σ. Unset: from `epsilon`, which beside it is only a limit."""
    max_grad_norm: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """C, the bound on a unit's gradient."""
    clipping: Literal["clip", "normalize"] = "clip"
    """Scale a gradient by min(1, C/‖g‖), or by C/(‖g‖ + C/100)."""
    noise_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """In epoch e of the run, σ is divided by e to this power; for up to 200 epochs, or rounds with
    `clients.steps`."""
    projection: Share | None = None
    """The share of each tensor's coordinates that a step keeps."""
    release_share: Share = 1.0
    """A smaller one gives noisy sums that much more noise, and leaves more of ε to training."""
    reference_batch_size: Count | None = None
    """Makes the run [a simulation](centralized.md#tan) of one with that batch size, **without any
    guarantee**."""
    physical_batch_size: Count = 128
    """Rows in memory at once; it does not change the step."""
    gradients: Literal["norms", "per-example", "one-at-a-time"] = "norms"
    """How they are bounded. The sums are the same but for rounding, and `norms` is quickest."""
    unit_column: Name | None = None
    """The column that says whose each row is."""
    public_size: Count | None = None
    """[Stands for every client's size](privacy.md#the-guarantee); in persons, if they are the
    unit."""
    public_partition: bool = False
    """Treats as public which client holds how many rows: sizes are exact, and the partition is that
    of a run without privacy. **ε is then not for each row of the file**, and the result says so."""
    public_start: bool = False
    """Declares that [the saved models that the run starts from](privacy.md#several-runs) have
    learnt from none of its rows."""
    inherited: list[list[list[list[float]]]] = []
    """Written by fedsyn: the ledgers of the earlier runs that those models come from."""
    inherited_conditions: list[str] = []
    """Written by fedsyn: the conditions on which the guarantees of those runs hold."""
    reproducible: bool = False
    """Derive noise and batches from `seed`, for experiments on public data. **This protects
    nobody**, and the result says so."""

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
        """By `epsilon = inf`, as opposed to an ε that was forgotten."""
        return "epsilon" in self.model_fields_set and not (self.epsilon or self.noise_multiplier)

    @property
    def unit(self) -> str:
        return "person" if self.unit_column else "example"


class AuditConfig(Settings):
    """[What `fedsyn audit` plants and guesses](audit.md)."""

    canaries: Annotated[int, Field(ge=2, le=10**6)] = 1000
    """Rows taken from all clients and given a wrong label; at most half of the rows."""
    guesses: Count = 50
    """Each way. Fix it beforehand: trying several voids the confidence."""
    client: NonNegativeInt | None = None
    """Gets each canary by a fair coin. Unset: the largest."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5
    """For a run without privacy."""

    @model_validator(mode="after")
    def _guesses_each_canary_once(self) -> Self:
        if 2 * self.guesses > self.canaries:
            raise ValueError("guesses are made each way, so make them half of canaries at most")
        return self

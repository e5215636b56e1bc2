"""The [sweep] table of a config: what to search, and how."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsyn.config.load import PER_STRATEGY, SWEEP, config_of, overridden
from fedsyn.config.schema import (
    MAIN_METRICS,
    METHODS_DATA_KEYS,
    METRICS,
    Config,
    Count,
    Names,
    Settings,
    Tuning,
)
from fedsyn.config.tables import TomlTable
from fedsyn.config.validate import validate
from fedsyn.runs.scores import ranking_metric
from fedsyn.strategy import strategy_settings
from fedsyn.utils.errors import InputError, suggest

MAX_TRIALS = 1000
CLIENT_MEANS = [f"client_{metric}_mean" for metric in MAIN_METRICS.values()]
# Trials that differed in these would not be scored on the same rows, or under the same guarantee.
FIXED = (
    *("seed", "strategy.name", "data.", "partition.", "clients.count"),
    *("privacy.epsilon", "privacy.delta", "privacy.noise-multiplier", "privacy.unit-column"),
    "privacy.reproducible",
)

Point = dict[str, Any]  # a value for each key of a space


class Range(Settings):
    """A range holds integers if both of its ends are integers."""

    min: int | float
    max: int | float
    log: bool = False

    @model_validator(mode="after")
    def _holds_values(self) -> Self:
        if self.min >= self.max or (self.log and self.min <= 0):
            raise ValueError("min must be below max and, with log = true, above zero")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.min, int) and isinstance(self.max, int)

    def __contains__(self, value: object) -> bool:
        is_drawn = isinstance(value, int) or not self.is_whole
        return is_drawn and isinstance(value, int | float) and self.min <= value <= self.max


class SweepSettings(Settings):
    method: Literal["grid", "random", "bayes"] = "bayes"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 20  # per search; a grid ignores it
    seeds: Count = 1
    # Unset, `read_sweep` makes it the task's main metric.
    metric: Literal[*METRICS, *CLIENT_MEANS] = "accuracy"  # type: ignore[valid-type]
    strategies: Names | None = None
    tunings: Annotated[list[Tuning], Field(min_length=1)] | None = None
    space: dict[str, Any]


@dataclass(frozen=True)
class Search:
    """The search for one strategy and one fine-tuning method, which has its own winner."""

    strategy: str
    tuning: str  # if empty, the config's method is used
    table: TomlTable
    space: dict[str, list[Any] | Range]

    @property
    def name(self) -> str:
        return f"{self.strategy} with {self.tuning}" if self.tuning else self.strategy

    @property
    def fixed(self) -> Point:
        tuning = {"clients.tuning": self.tuning} if self.tuning else {}
        return {"strategy.name": self.strategy, **tuning, "data.score-on": "validation"}

    def config(self, point: Point) -> Config:
        given = {**self.fixed, **point, "tracking.report": False}
        return config_of(overridden(self.table, [nested(*item) for item in given.items()]))

    def holds(self, point: Point) -> bool:
        return point.keys() == self.space.keys() and all(point[k] in self.space[k] for k in point)

    def extremes(self) -> Iterator[Point]:
        """Yield points that together cover each listed value and both ends of each range."""
        ends = {k: [v.min, v.max] if isinstance(v, Range) else v for k, v in self.space.items()}
        for index in range(max(map(len, ends.values()), default=1)):
            yield {key: values[min(index, len(values) - 1)] for key, values in ends.items()}


def read_sweep(table: TomlTable) -> tuple[SweepSettings, list[Search]]:
    if SWEEP not in table:
        raise InputError(
            "That config has nothing to search. Add [sweep.space], with a line such as "
            "clients.learning-rate = [1e-4, 1e-3]."
        )
    settings = validate(SweepSettings, table[SWEEP], "sweep.")
    strategies = settings.strategies or [config_of(table).strategy.name]
    shared = dict(settings.space)
    own = shared.pop(PER_STRATEGY, {})
    for name in own if isinstance(own, dict) else [own]:
        if name not in strategies:
            raise InputError(
                f"sweep.space.{PER_STRATEGY} names {name!r}, which sweep.strategies does not. "
                + suggest(str(name), strategies)
            )
    searches = []
    for strategy in dict.fromkeys(strategies):
        axes = dict(_axes(shared, strategy)) | dict(_axes(own.get(strategy, {}), strategy))
        for tuning in dict.fromkeys(settings.tunings or ()) or [""]:
            searches.append(Search(strategy, tuning, table, axes))
            _check(searches[-1], settings)
    if not any(search.space for search in searches):
        raise InputError("sweep.space has no key that these strategies read; add one.")
    problem = searches[0].config(next(searches[0].extremes())).data.problem
    asked = settings.metric if "metric" in settings.model_fields_set else None
    metric = ranking_metric([problem], asked, "sweep.metric")
    return settings.model_copy(update={"metric": metric}), searches


def nested(key: str, value: Any) -> TomlTable:
    """Turn a dotted key into nested tables. A plug-in's name may itself contain dots."""
    first, _, rest = key.partition(".")
    if first == "strategy" and ":" in rest:
        module, _, tail = rest.partition(":")
        attribute, _, rest = tail.partition(".")
        return {first: {f"{module}:{attribute}": nested(rest, value)}}
    return {first: nested(rest, value) if rest else value}


def _axes(table: Any, strategy: str, prefix: str = "") -> Iterator[tuple[str, list[Any] | Range]]:
    key = prefix.removesuffix(".")
    if isinstance(table, list) and table:
        yield key, [value for place, value in enumerate(table) if value not in table[:place]]
    elif not isinstance(table, dict):
        raise InputError(
            f"sweep.space.{key} should list values, or give a range such as "
            "{ min = 1e-4, max = 1e-2, log = true }."
        )
    elif table.keys() & {"min", "max"}:
        yield key, validate(Range, table, f"sweep.space.{prefix}")
    else:
        for name, inner in table.items():
            is_own = f"{prefix}{name}.".startswith((f"strategy.{strategy}.", "strategy.name."))
            if is_own or not f"{prefix}{name}".startswith("strategy."):
                yield from _axes(inner, strategy, f"{prefix}{name}.")


def _check(search: Search, settings: SweepSettings) -> None:
    for key, values in search.space.items():
        if key.startswith(FIXED) and key not in METHODS_DATA_KEYS:
            raise InputError(f"Trials cannot differ in {key}; take it out of sweep.space.")
        if search.tuning and (not key.startswith("clients.") or key == "clients.tuning"):
            raise InputError(
                f"With sweep.tunings, the space takes only other keys of [clients], not {key}."
            )
        if settings.method == "grid" and isinstance(values, Range):
            raise InputError(f"A grid cannot search the range of {key}; list its values.")
    for point in search.extremes():
        strategy_settings(search.config(point).strategy)

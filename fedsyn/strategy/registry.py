"""Finding a strategy by its name, and validating its settings."""

from importlib import import_module

from fedsyn.config.schema import Config, Settings, StrategyConfig
from fedsyn.config.validate import validate
from fedsyn.strategy.base import Strategy
from fedsyn.utils.errors import InputError, listing, suggest
from fedsyn.utils.plugins import load_plugin

FLOWERS = "flwr.serverapp.strategy"
# A plug-in that sets one of these would run as another strategy if they were ignored.
FORMER_FLAGS = (
    *("uses_clients", "trains_clients", "uses_global_model", "uses_generator", "trains_generator"),
    *("continues_texts", "pools_rows", "tunes_generator", "takes_public_texts"),
    *("protects_whole_clients", "asks_for_weights", "needs_only_sums"),
)


def builtin_strategies() -> dict[str, str]:
    """Each built-in strategy's `module:Class`, by name."""
    return import_module("strategies").BUILT_IN


def find_strategy(name: str) -> type[Strategy]:
    """`name` is a built-in strategy's, or `package.module:Class`."""
    path = builtin_strategies().get(name, name)
    if ":" not in path:
        raise InputError(
            f"There is no strategy {name!r}. {suggest(name, builtin_strategies())} "
            "Name one of your own as package.module:Class."
        )
    found = load_plugin(path, "strategy")
    if isinstance(found, type) and issubclass(found, Strategy):
        if flags := [flag for flag in FORMER_FLAGS if hasattr(found, flag)]:
            raise InputError(
                f"{name} sets {listing(flags)}, which `spec = Spec(...)` has replaced. "
                "CHANGELOG.md gives the value for each."
            )
        return found
    if isinstance(found, type) and issubclass(found, import_module(FLOWERS).Strategy):
        return import_module("strategies.flower").adapt(found)
    raise InputError(
        f"{name!r} is not a strategy; derive it from fedsyn.Strategy, or from one in {FLOWERS}."
    )


def with_strategy_settings(config: Config) -> Config:
    """With every key of the chosen strategy written out, those of later releases included."""
    name = config.strategy.name
    tables = {**config.strategy.tables, name: strategy_settings(config.strategy).as_table()}
    return config.model_copy(update={"strategy": StrategyConfig(name=name, **tables)})


def strategy_settings(config: StrategyConfig) -> Settings:
    """The chosen strategy's settings. The other built-in ones' tables are checked too."""
    chosen = find_strategy(config.name)
    for name, table in config.tables.items():
        if name in builtin_strategies():
            validate(find_strategy(name).settings_class, table, f"strategy.{name}.")
        elif ":" not in name:
            keys = [f"{config.name}.{f.alias}" for f in chosen.settings_class.model_fields.values()]
            known = [f"strategy.{key}" for key in ("name", *builtin_strategies(), *keys)]
            misplaced = f"strategy.{config.name}.{name}"
            hint = suggest(misplaced if misplaced in known else f"strategy.{name}", known)
            raise InputError(f"Unknown key 'strategy.{name}'. {hint}")
    table = config.tables.get(config.name, {})
    return validate(chosen.settings_class, table, f"strategy.{config.name}.")

"""The reference of all keys, generated from the settings classes: `fedsyn keys`, docs/keys.md."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedsyn.config.schema import Config, Settings, TrainingConfig
from fedsyn.config.tables import spell
from fedsyn.strategy import builtin_strategies, find_strategy

INTRODUCTION = """# Every key

`fedsyn keys` prints this page. Defaults are in parentheses. A default marked † changes with the
data, the model or the privacy settings, and a run's `config.toml` records the value that it used.
[Configuration](configuration.md) explains files and overrides."""
SHARED, ADVANCED = "[clients] and [server]", "Advanced"
# These keys are listed outside their own table, under the given heading.
MOVED = {
    "[strategy.dp-synthetic-text]": [
        *("data.attributes", "generator.from-run", "generator.tuning-length"),
        *("generator.control-code", "generator.guidance", "generator.token-bias"),
    ],
    ADVANCED: [
        *("data.workers", "evaluation.batch-size", "generator.max-replaced", "generator.outage"),
        *("generator.start-timeout", "privacy.gradients", "privacy.release-share"),
        *("privacy.noise-decay", "privacy.projection", "privacy.reference-batch-size"),
        *("privacy.inherited", "privacy.inherited-conditions"),
    ],
}


def reference() -> str:
    sections: dict[str, dict[str, str]] = defaultdict(dict)
    introductions = {
        SHARED: inspect.getdoc(TrainingConfig),
        ADVANCED: "Few runs need to set these.",
    }
    first_users: dict[str, str] = {}  # by entry, since several strategies share some keys
    for table, settings in _tables():
        own = f"[{table}]" if table else "Top level"
        introductions[own] = inspect.getdoc(settings) if table in Config.model_fields else None
        for name, field in settings.model_fields.items():
            key = f"{table}.{field.alias}"
            if _table_in(field):
                continue
            is_shared = issubclass(settings, TrainingConfig) and name in TrainingConfig.model_fields
            heading = next((h for h in MOVED if key in MOVED[h]), SHARED if is_shared else own)
            shown = str(field.alias) if heading in (own, SHARED) else key
            if shown not in sections[heading] or name in settings.SITUATIONAL:
                entry = _entry(shown, field, name in settings.SITUATIONAL)
                if table.startswith("strategy.") and first_users.setdefault(entry, table) != table:
                    first = first_users[entry].removeprefix("strategy.")
                    entry = f"{entry.partition(': ')[0]}: This is as under `{first}`."
                sections[heading][shown] = entry
    parts = [INTRODUCTION]
    for heading in sorted(sections, key=lambda h: (h == ADVANCED, h.startswith("[strategy."))):
        entries = "\n".join(sections[heading].values())
        parts += filter(None, [f"## {heading}", introductions[heading], entries])
    return "\n\n".join(parts) + "\n"


def _tables() -> Iterator[tuple[str, type[Settings]]]:
    yield "", Config
    yield from ((name, own) for name, f in Config.model_fields.items() if (own := _table_in(f)))
    for name in builtin_strategies():
        yield f"strategy.{name}", find_strategy(name).settings_class


def _table_in(field: FieldInfo) -> type[Settings] | None:
    is_list = get_origin(field.annotation) is list
    options: Any = [] if is_list else get_args(field.annotation) or [field.annotation]
    return next((o for o in options if type(o) is type(Settings) and issubclass(o, Settings)), None)


def _entry(key: str, field: FieldInfo, is_situational: bool) -> str:
    text, value = " ".join((field.description or "").split()), field.default
    options = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if any(f"`{option}`" not in text for option in options):
        text += f" The choices are {', '.join(f'`{option}`' for option in options)}."
    if isinstance(value, list):
        value = [getattr(item, "name", item) for item in value]
    default = ("" if value in (None, [], {}) else spell(value)) + "†" * is_situational
    return f"- `{key}`{f' ({default})' if default else ''}: {text}"

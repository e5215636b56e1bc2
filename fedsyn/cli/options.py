"""The arguments and options that several commands take."""

from enum import StrEnum
from typing import Annotated

import typer

from fedsyn.config.schema import METRICS

ConfigArgument = Annotated[
    str, typer.Argument(help="A TOML file, or a shipped config such as quickstart or cpu/sst2.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as rounds=2."),
]
ClientOption = Annotated[
    int | None, typer.Option(help="Use this client's model instead of the global one.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TextOption = Annotated[
    list[str] | None,
    typer.Option(help="The file's text column, if it differs from the run's. Twice for pairs."),
]


class Engine(StrEnum):
    ray = "ray"
    local = "local"


EngineOption = Annotated[
    Engine, typer.Option(help="ray: Flower's simulation. local: a run is one process.")
]
JobsOption = Annotated[
    int | None,
    typer.Option(min=1, help="Runs at a time. By default one per GPU, or what the cores allow."),
]
Metric = StrEnum("Metric", list(METRICS))  # type: ignore[misc]
MetricOption = Annotated[Metric, typer.Option(help="The score that ranks the runs.")]

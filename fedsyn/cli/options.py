"""The arguments and options that several groups of commands take."""

from enum import StrEnum
from typing import Annotated

import typer

ConfigArgument = Annotated[
    str, typer.Argument(help="A TOML file, or a shipped config such as quickstart or cpu/sst2.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as rounds=2."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Engine(StrEnum):
    ray = "ray"
    local = "local"


EngineOption = Annotated[
    Engine, typer.Option(help="ray: Flower's simulation. local: a run is one process.")
]

"""The commands that start or report on many runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli.options import ConfigArgument, Engine, EngineOption, Overrides
from fedsyn.config.load import load_folder, load_table
from fedsyn.config.schema import METRICS

app = typer.Typer()

JobsOption = Annotated[
    int | None,
    typer.Option(min=1, help="Runs at a time. By default one per GPU, or what the cores allow."),
]
Metric = StrEnum("Metric", list(METRICS))  # type: ignore[misc]
MetricOption = Annotated[
    Metric | None,
    typer.Option(help="The score that ranks the runs. By default, the task's main one."),
]


@app.command()
def batch(
    configs: Annotated[
        str, typer.Argument(help="A folder of TOML files, or a shipped one such as fedstg.")
    ],
    out: Annotated[Path, typer.Option(help="Gets a run folder for each config.")],
    overrides: Overrides = None,
    engine: EngineOption = Engine.ray,
) -> None:
    """Run every config in a folder. Run it again to resume those that have not completed."""
    loaded = load_folder(configs, overrides or [])
    from fedsyn.studies.batch import run_batch

    run_batch(loaded, out, engine.value)


@app.command()
def compare(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(help="Gets the runs, the report, its tables and figures.")],
    overrides: Overrides = None,
    strategies: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="By default, the config's.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the config's seed up.")] = 3,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,...", help="Such as partition.alpha=1,0.1. May be repeated."),
    ] = None,
    jobs: JobsOption = None,
    engine: EngineOption = Engine.local,
    metric: MetricOption = None,
) -> None:
    """Run strategies × settings × seeds and report. Run it again to do only what has changed."""
    from fedsyn.studies.grid import load_grid

    configs = load_grid(config, overrides or [], strategies, vary or [], seeds)
    from fedsyn.studies.compare import compare as run_comparison

    run_comparison(configs, seeds, out, engine.value, jobs, metric and metric.value)


@app.command()
def sweep(
    config: Annotated[
        str, typer.Argument(metavar="SWEEP", help="A config with [sweep], such as sweeps/peft.")
    ],
    out: Annotated[Path, typer.Option(help="Gets the runs, trials.csv and winners.toml.")],
    overrides: Overrides = None,
    jobs: JobsOption = None,
    engine: EngineOption = Engine.local,
    export_only: Annotated[
        bool, typer.Option("--export-only", help="Only write the Weights & Biases sweep files.")
    ] = False,
) -> None:
    """Search for the best settings on validation rows. Run it again to resume."""
    table = load_table(config, overrides or [])
    from fedsyn.studies.sweep import Sweep

    if export_only:
        Sweep(table, out).export()
    else:
        Sweep(table, out).run(engine.value, jobs)


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, folders of runs, or comparisons.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="By default the one DIR, or with several, ./report.")
    ] = None,
    metric: MetricOption = None,
) -> None:
    """Write report.html, with its tables as CSV, Markdown and LaTeX and figures as PNG and PDF."""
    from fedsyn.report.export import write_report

    print(write_report(folders, out, metric and metric.value))

"""The `fedsyn` command. Heavy imports wait inside the commands that need them."""

import io
import json
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli import site
from fedsyn.errors import InputError, RunError
from fedsyn.network import NO_TELEMETRY

app = typer.Typer(
    help="Federated learning on text, through logits on synthetic text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(site.app, name="site")

ConfigArgument = Annotated[
    str, typer.Argument(help="A TOML file, or a shipped config such as quickstart or cpu/sst2.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as rounds=2."),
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


@app.command()
def run(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. By default, a new one under runs/.")
    ] = None,
    engine: Annotated[
        Engine | None,
        typer.Option(help="ray (the default): Flower's simulation. local: a run is one process."),
    ] = None,
    federation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run on the sites of this deployment.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or in the folder CONFIG.")
    ] = False,
) -> None:
    """Run an experiment and write its run folder."""
    from fedsyn.config.load import load_config

    if federation and engine:
        raise InputError("--engine is for simulations; leave it out with --federation.")
    if resume and os.path.isfile(saved := Path(config, "config.toml")):  # noqa: PTH113
        config, out = str(saved), out or saved.parent
    loaded = load_config(config, overrides or [])
    if federation:
        from fedsyn.deployment.submitting import submit

        submit(loaded, federation, out, resume)
        return
    from fedsyn.runs.start import start

    start(loaded, out, (engine or Engine.ray).value, resume)


@app.command()
def audit(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(help="Gets the run, and audit.json.")],
    overrides: Overrides = None,
    engine: EngineOption = Engine.local,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Run once with canaries planted, attack the result, and show how low ε cannot be."""
    from fedsyn.config.load import load_config

    loaded = load_config(config, overrides or [])
    from fedsyn.audit.attacks import audit as run_audit

    print(run_audit(loaded, out, engine.value, resume))


@app.command()
def deploy(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    sites: Annotated[int, typer.Option(help="How many.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The server's, as the sites reach it.")
    ] = "127.0.0.1:8000",
    name: Annotated[str, typer.Option(help="For --federation.")] = "sites",
    max_epsilon: Annotated[float | None, typer.Option(help="Each site's limit at first.")] = None,
    max_delta: Annotated[float | None, typer.Option(help="Likewise.")] = None,
) -> None:
    """Write a deployment: certificates, keys, and a folder for the server and for each site."""
    from fedsyn.deployment.writing import Deployment

    Deployment(sites, address, name, max_epsilon, max_delta).write(
        out := out.expanduser().resolve()
    )
    print(
        f"Wrote {out}. Start server/start.sh on the server. Hand each site its folder, which holds "
        "its private key; there, edit site.toml, run `fedsyn site check`, and start start.sh."
    )


@app.command()
def serve(folder: Annotated[Path, typer.Argument(help="A deployment's server folder.")]) -> None:
    """Run a deployment's SuperLink, with TLS, for the sites whose keys it has."""
    from fedsyn.deployment.serving import serve as serve_sites

    serve_sites(folder)


@app.command()
def batch(
    configs: Annotated[
        str, typer.Argument(help="A folder of TOML files, or a shipped one such as fedstg.")
    ],
    out: Annotated[Path, typer.Option(help="Gets a run folder for each config.")],
    overrides: Overrides = None,
    engine: EngineOption = Engine.ray,
) -> None:
    """Run every config in a folder. Run it again to do those that have not completed."""
    from fedsyn.config.load import load_folder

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
) -> None:
    """Run strategies × settings × seeds and report. Run it again to do only what has changed."""
    from fedsyn.studies.grid import load_grid

    configs = load_grid(config, overrides or [], strategies, vary or [], seeds)
    from fedsyn.studies.compare import compare as run_comparison

    run_comparison(configs, seeds, out, engine.value, jobs)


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
    from fedsyn.config.load import load_table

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
) -> None:
    """Write report.html, with its tables as CSV, Markdown and LaTeX and figures as PNG and PDF."""
    from fedsyn.report.writing import write_report

    print(write_report(folders, out))


@app.command()
def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Validate a config, read its data, and show the partition and the cost. Trains nothing."""
    from fedsyn.config.load import load_config

    loaded = load_config(config, overrides or [])
    from fedsyn.runs import declared

    if facts := declared.overview(loaded):
        print(json.dumps(facts, indent=2) if as_json else declared.describe(facts))
        return
    from fedsyn.runs.overview import describe, overview
    from fedsyn.runs.plan import Plan

    plan = Plan.draft(loaded)
    print(json.dumps(overview(plan), indent=2) if as_json else describe(plan))


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    file: Annotated[
        Path, typer.Argument(help="A CSV, TSV, JSONL or Parquet file, or a folder of images.")
    ],
    client: Annotated[
        int | None, typer.Option(help="Use this client's model instead of the global one.")
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="The file's text column, if named unlike the run's. Twice for pairs."),
    ] = None,
) -> None:
    """Print a file's rows as CSV, with a prediction and class probabilities."""
    from fedsyn.runs.folder import RunFolder
    from fedsyn.runs.predict import predict as write_predictions

    for note in write_predictions(RunFolder(run), file, sys.stdout, client, text):
        print(f"Note: {note}", file=sys.stderr)


@app.command()
def epsilon(
    sample_rate: Annotated[float, typer.Option(help="Each unit's chance of being in a batch.")],
    delta: Annotated[float, typer.Option(help="δ.")] = 1e-5,
    phase: Annotated[
        list[str] | None,
        typer.Option(metavar="SIGMA:STEPS", help="Steps at a noise multiplier. May be repeated."),
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            "--epsilon",
            help="Find the noise for this ε: of --steps, or of the phases scaled alike.",
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="With --epsilon, in place of phases.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """The ε of DP-SGD with Poisson sampling, or the noise that reaches an ε."""
    from fedsyn.cli.epsilon import answer, describe

    facts = answer(sample_rate, delta, phase or [], target, steps)
    print(json.dumps(facts) if as_json else describe(facts))


@app.command()
def strategies() -> None:
    """List the built-in strategies and their settings."""
    from fedsyn.strategy import builtin_strategies, find_strategy

    for name in builtin_strategies():
        strategy = find_strategy(name)
        print(f"{name:<19}{(strategy.__doc__ or '').splitlines()[0]}")
        for field in strategy.settings_class.model_fields.values():
            default = "(unset)" if field.default is None else f"= {field.default}"
            print(f"{'':<21}strategy.{name}.{field.alias} {default}")


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # users' texts do not follow the locale
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

"""The `fedsyn` command. Each command imports its heavy modules only once it needs them."""

import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli import deployment, onboarding, site, studies
from fedsyn.cli.options import ConfigArgument, Engine, EngineOption, JsonOption, Overrides
from fedsyn.config.load import extending, load_config
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.importing import heavy_imports
from fedsyn.utils.network import NO_TELEMETRY

app = typer.Typer(
    help="Private federated learning on text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.registered_commands += onboarding.app.registered_commands  # so that --help lists them first
app.add_typer(studies.app)
app.add_typer(deployment.app)
app.add_typer(site.app, name="site")

ClientOption = Annotated[
    int | None, typer.Option(help="Use this client's model instead of the global one.")
]
TextOption = Annotated[
    list[str] | None,
    typer.Option(help="The file's text column, if it differs from the run's. Twice for pairs."),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(help="The file's text encoding, such as cp1251. Unset, it is detected."),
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
    extend: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Go on from this completed run, in a new run folder."),
    ] = None,
) -> None:
    """Run an experiment and write its run folder."""
    if federation and engine:
        raise InputError("--engine is for simulations; leave it out with --federation.")
    if resume and os.path.isfile(saved := Path(config, "config.toml")):  # noqa: PTH113
        config, out = str(saved), out or saved.parent
    loaded = load_config(config, overrides or [])
    loaded = loaded if extend is None else extending(loaded, extend)
    if federation:
        from fedsyn.deployment.submitting import submit

        submit(loaded, federation, out, resume)
        return
    with heavy_imports():
        from fedsyn.launch.start import start

    start(loaded, out, (engine or Engine.ray).value, resume)


@app.command()
def audit(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(help="The folder for the run and its audit.json.")],
    overrides: Overrides = None,
    engine: EngineOption = Engine.local,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Run once with canaries planted, attack the result, and give a lower bound on ε."""
    loaded = load_config(config, overrides or [])
    from fedsyn.audit.attacks import audit as run_audit

    print(run_audit(loaded, out, engine.value, resume))


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    file: Annotated[Path, typer.Argument(help="A file of texts, or a folder of images.")],
    client: ClientOption = None,
    text: TextOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Print a file's rows as CSV, with a prediction and each label's probability."""
    from fedsyn.runs.folder import RunFolder
    from fedsyn.runs.predict import predict as write_predictions

    for note in write_predictions(RunFolder(run), file, sys.stdout, client, text, encoding):
        print(f"Note: {note}", file=sys.stderr)


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    file: Annotated[Path, typer.Argument(help="A file of labelled texts.")],
    client: ClientOption = None,
    text: TextOption = None,
    label: Annotated[
        list[str] | None,
        typer.Option(help="Its label column, if not the run's. Repeat it for 0/1 columns."),
    ] = None,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a run's model on new labelled rows."""
    from fedsyn.runs import evaluate as scoring
    from fedsyn.runs.folder import RunFolder

    facts = scoring.evaluate(RunFolder(run), file, client, text, label, encoding)
    print(json.dumps(facts, indent=2) if as_json else scoring.describe(facts))


@app.command()
def generate(
    run: Annotated[Path, typer.Argument(help="The folder of a run that tuned its generator.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Such as generator.temperature=1.0 or generator.backend=vllm.",
        ),
    ] = None,
    count: Annotated[int, typer.Option(help="The number of texts.")] = 100,
    out: Annotated[
        Path | None, typer.Option(help="A new .csv or .jsonl file. By default, CSV is printed.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="Only this label. Repeat it for equal shares of some.")
    ] = None,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="All labels in equal shares, not in the run's.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="By default, a new one each time.")] = None,
) -> None:
    """Write more labelled texts with a run's tuned generator. Reads no row and spends no ε."""
    from fedsyn.runs.folder import RunFolder
    from fedsyn.runs.generate import Generation
    from fedsyn.utils.row_writer import CsvWriter

    folder = RunFolder(Path(os.path.expanduser(run)))  # noqa: PTH111
    generation = Generation(folder, count, label or [], balanced, seed, overrides or [])
    if out is None:
        generation.write(CsvWriter())
        return
    with generation.file(out) as add:
        written = generation.write(add)
    print(f"Wrote {written:,} texts to {out}.")


@app.command()
def epsilon(
    sample_rate: Annotated[float, typer.Option(help="Each unit's chance of being in a batch.")],
    delta: Annotated[float, typer.Option(help="The δ of the guarantee.")] = 1e-5,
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
    as_json: JsonOption = False,
) -> None:
    """Compute the ε of DP-SGD with Poisson sampling, or the noise multiplier for a target ε."""
    from fedsyn.cli.epsilon import answer, describe

    facts = answer(sample_rate, delta, phase or [], target, steps)
    print(json.dumps(facts) if as_json else describe(facts))


@app.command()
def strategies() -> None:
    """List the built-in strategies and their settings."""
    from fedsyn.strategy import builtin_strategies, find_strategy

    for name in builtin_strategies():
        strategy = find_strategy(name)
        print(f"{name:<20} {(strategy.__doc__ or '').splitlines()[0]}")
        for field in strategy.settings_class.model_fields.values():
            default = "(unset)" if field.default is None else f"= {field.default}"
            print(f"{'':<23}strategy.{name}.{field.alias} {default}")


@app.command()
def keys() -> None:
    """List every key of a config, with its default and its meaning."""
    from fedsyn.onboarding.reference import reference

    print(reference(), end="")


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

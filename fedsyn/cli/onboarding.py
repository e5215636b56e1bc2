"""The commands that come before a run: `init`, `preview` and `check`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli.options import ConfigArgument, JsonOption, Overrides
from fedsyn.config.load import load_config

app = typer.Typer()


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Labelled texts: CSV, TSV, xlsx, JSONL or Parquet.")],
    about: Annotated[
        str | None, typer.Option(help='What the texts are, such as "support tickets of a shop".')
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="The text column, if not guessed. Twice for pairs.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="The label column, if not guessed.")] = None,
    test: Annotated[Path | None, typer.Option(help="A file of public test rows.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Make the run private, at this ε.")] = None,
    strategy: Annotated[
        str | None, typer.Option(help="A built-in strategy. By default, the best for the file.")
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(help="A few public texts for a generator to imitate.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The config to write.")] = Path("fedsyn.toml"),
) -> None:
    """Write a config for your own file, and say what was guessed."""
    from fedsyn.onboarding.drafting import Wishes, initialise

    wishes = Wishes(about, strategy, epsilon, test, examples)
    print(initialise(file, out, text or [], label, wishes))


@app.command()
def preview(
    config: ConfigArgument,
    overrides: Overrides = None,
    texts: Annotated[int, typer.Option(min=1, max=1000, help="Texts for each label.")] = 4,
    label: Annotated[list[str] | None, typer.Option(help="Only this label. Repeatable.")] = None,
) -> None:
    """Show what the generator writes for each label. Reads no row and spends no ε."""
    loaded = load_config(config, overrides or [])
    from fedsyn.onboarding.preview import preview as texts_by_label

    print(texts_by_label(loaded, texts, label or []))


@app.command()
def check(config: ConfigArgument, overrides: Overrides = None, as_json: JsonOption = False) -> None:
    """Validate a config, read its data, and show the partition and the cost. Trains nothing."""
    loaded = load_config(config, overrides or [])
    from fedsyn.onboarding.check import describe, facts_of

    facts = facts_of(loaded)
    print(json.dumps(facts, indent=2) if as_json else describe(loaded, facts))

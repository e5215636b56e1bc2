"""The commands that come before a run: `init`, `preview` and `check`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli.options import ConfigArgument, JsonOption, Overrides
from fedsyn.config.load import load_config

app = typer.Typer()


class Problem(Enum):
    single_label = "single-label"
    multi_label = "multi-label"
    regression = "regression"


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="A file or a folder of labelled texts.")],
    about: Annotated[
        str | None, typer.Option(help='What the texts are, such as "support tickets of a shop".')
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="The text column, if not guessed. Twice for pairs.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(help="The label column, if not guessed. Repeat it for 0/1 columns."),
    ] = None,
    problem: Annotated[
        Problem | None, typer.Option(help="What a row's label cell holds, if not guessed.")
    ] = None,
    label_separator: Annotated[
        str | None, typer.Option(help="What stands between several labels in a cell.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", help="A label, to be taken as it is spelt. Give each of them."),
    ] = None,
    unlabelled: Annotated[
        list[str] | None, typer.Option(help="A label that marks a row to skip. Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The file's encoding, such as cp1251, if not detected.")
    ] = None,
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
    from fedsyn.onboarding.initialising import initialise
    from fedsyn.onboarding.wishes import Wishes

    wishes = Wishes(
        text=text or [],
        label=label or [],
        problem=problem and problem.value,
        separator=label_separator,
        classes=classes or [],
        unlabelled=unlabelled or [],
        encoding=encoding,
        about=about,
        strategy=strategy,
        epsilon=epsilon,
        test=test and test.expanduser(),
        examples=examples and examples.expanduser(),
    )
    print(initialise(file.expanduser(), out.expanduser(), wishes))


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
    from fedsyn.onboarding.check import facts_of
    from fedsyn.onboarding.check_text import describe

    facts = facts_of(loaded)
    print(json.dumps(facts, indent=2) if as_json else describe(loaded, facts))

"""`fedsyn init`: write a draft as a short config, and tell the user what was guessed."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedsyn.config.tables import TomlTable, spell
from fedsyn.data.cells import by_position
from fedsyn.data.labels import is_number
from fedsyn.onboarding import recipes
from fedsyn.onboarding.drafting import Draft
from fedsyn.onboarding.wishes import Wishes, with_options
from fedsyn.utils.errors import InputError, listing, printable
from fedsyn.utils.files import write_text

TABLES = (
    *("strategy", "data", "partition", "clients", "server", "generator", "prompt"),
    *("privacy", "evaluation"),
)
REMARKS = {
    "data.encoding": "correct it if the texts or the labels look garbled",
    "data.unlabelled": "rows labelled so are skipped",
    "data.range": "it is public, so give the ends of the scale, and not those of your rows",
    "data.max-length": "in tokens; a longer text is read whole, in windows of this length",
    "partition.alpha": "lower values make the simulated clients more non-IID",
    "clients.head": "fine-tuning starts from the closed-form head",
    "clients.class-weights": "since some labels are rare",
    "generator.model": "a larger one writes better texts",
    "prompt.user": "prompts are public, so never quote a row in them",
    "prompt.labels": "these words replace {label}",
    "privacy.epsilon": "this file is public, so list only labels whose existence is no secret",
}
WITHOUT_PRIVACY = (
    "# There is no privacy guarantee. `fedsyn init --epsilon 8` writes a config with one."
)


def initialise(file: Path, out: Path, wishes: Wishes) -> str:
    """Write the config, and return what to tell the user."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is left as it is; name another --out.")
    if wishes.epsilon is not None and not 0 < wishes.epsilon < math.inf:
        raise InputError("--epsilon must be a number above 0; leave it out for no privacy.")
    if wishes.strategy:
        recipes.check_strategy(wishes.strategy, wishes.is_private)
    try:
        draft = Draft(file, out, wishes)
    except InputError as error:
        raise InputError(with_options(str(error))) from None
    try:
        write_text(out, "\n".join(_lines(draft)) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}); name another --out.") from None
    return "\n".join(map(printable, _summary(draft)))


def _lines(draft: Draft) -> Iterator[str]:
    table, is_private = draft.table, draft.wishes.is_private
    yield "# Written by `fedsyn init`. `fedsyn keys` lists every setting, and `fedsyn check`"
    yield "# shows those that follow from your rows."
    if draft.models.note:
        yield "# The models are multilingual, since the texts are not all in English."
    yield from [f"rounds = {table['rounds']}"] if "rounds" in table else []
    column = spell(draft.guess.clients or "site")
    asides = {"partition": f"# column = {column}  # makes each value of a column a client"}
    if draft.has_own_test and is_private:
        asides["data"] = "# public-test = true  # if the test split is public; or give data.test"
    elif not draft.has_public_test:
        why = "without it, a tenth of the rows is held out"
        if is_private:
            why = "a private run needs one, of public rows"
        asides["data"] = f'# test = "test.csv"  # {why}'
    if draft.task.person_columns:
        person = spell(draft.task.person_columns[0])
        asides["privacy"] = f"# unit-column = {person}  # protects each person's rows together"
    for name in filter(table.__contains__, TABLES):
        yield from _table(name, table[name], asides.get(name))
    yield from [] if is_private else ["", WITHOUT_PRIVACY]


def _table(name: str, table: TomlTable, aside: str | None = None) -> Iterator[str]:
    def remarked(line: str, key: str) -> str:
        return f"{line}  # {REMARKS[key]}" if key in REMARKS else line

    yield from ["", remarked(f"[{name}]", name)]
    for key, value in table.items():
        if not isinstance(value, dict):
            plain = key if key.replace("-", "").isalnum() and key.isascii() else spell(key)
            yield remarked(f"{plain} = {spell(value)}", f"{name}.{key}")
    yield from filter(None, [aside])
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _table(f"{name}.{key}", value)


def _summary(draft: Draft) -> list[str]:
    def choice(names: Sequence[str], others: Sequence[str], option: str) -> str:
        hint = f" (not {listing(map(repr, others), most=4)}; {option} chooses)"
        shown = " and ".join(map(repr, names)) if len(names) < 3 else listing(map(repr, names))
        return shown + (hint if others else "")

    guess, task, config = draft.guess, draft.task, shlex.quote(str(draft.out))
    labels = (f"{y} {n:,}" for y, n in zip(task.label_names, draft.counts, strict=True))
    first = f"fedsyn {'preview' if draft.has_prompt else 'check'} {config}"
    if draft.wishes.is_private and not draft.has_public_test:
        first = f"set data.{'public-test' if draft.has_own_test else 'test'} in it"
    return [
        f"Text      {choice(guess.text, guess.other_texts, '--text')}",
        f"Label     {choice(guess.label, guess.other_labels, '--label')}",
        f"Problem   {_problem(draft)}",
        f"Rows      {draft.rows:,}" + ("" if task.bounds else f": {listing(labels, most=12)}"),
        f"Strategy  {draft.strategy}: {draft.reason}",
        *(f"Note      {note}" for note in [*_notes_on_file(draft), *_notes_on_config(draft)]),
        "",
        f"Wrote {draft.out}. Next: {first}, then fedsyn run {config}",
    ]


def _problem(draft: Draft) -> str:
    task, separator = draft.task, draft.labelling.separator
    if task.bounds:
        return "regression, with a range from {:g} to {:g}".format(*draft.table["data"]["range"])
    if task.problem == "multi-label":
        return "multi-label: several labels to a row" + f", split at {separator!r}" * bool(
            separator
        )
    are_numbers = len(task.label_names) > 3 and all(map(is_number, task.label_names))
    return "single-label" + " (--problem regression takes the numbers as values)" * are_numbers


def _notes_on_file(draft: Draft) -> Iterator[str]:
    guess, labelling = draft.guess, draft.labelling
    yield from draft.task.notes
    if by_position(guess.label):
        yield "The file seems to have no header, so its columns go by their numbers."
    if guess.other_texts and not draft.wishes.text:
        yield (
            f"The text in {listing(map(repr, guess.other_texts))} is not read. To read two "
            "columns, name each with --text; a row that lacks either is then skipped."
        )
    if labelling.unlabelled_rows:
        yield (
            f"{labelling.unlabelled_rows:,} row(s) labelled "
            f"{listing(map(repr, labelling.unlabelled))} are skipped as unlabelled. If that is a "
            "label, take it out of data.unlabelled, and list it in data.labels."
        )
    if draft.has_own_test and draft.rows > len(guess.table.rows):
        yield f"The test set is the source's own, of {len(draft.task.test):,} rows."
    yield from filter(None, [draft.models.note])


def _notes_on_config(draft: Draft) -> Iterator[str]:
    guess, task, wishes = draft.guess, draft.task, draft.wishes
    if draft.rare:
        yield (
            f"The config is public, so it does not name the rare label(s) {listing(draft.rare)}."
            " With privacy.epsilon, list them in data.labels if their existence is no secret, "
            "or else remove their rows."
        )
    if task.bounds and wishes.is_private:
        source = "the test rows" if wishes.test else "the private rows, without their extremes"
        yield f"data.range is public, and was rounded from {source}. Set it to your scale's ends."
    if task.person_columns:
        yield (
            f"If {task.person_columns[0]!r} names persons, set privacy.unit-column to it "
            "for user-level DP. Otherwise ε is for each row, and not for each person."
        )
    if guess.clients:
        listed = ", and list its values in partition.values" * wishes.is_private
        yield f"If {guess.clients!r} names your clients, set partition.column to it{listed}."
    if draft.has_prompt and all(map(is_number, task.label_names)):
        yield "The labels are numbers. Say what each means under [prompt.labels]."
    if draft.has_prompt and not wishes.about:
        yield 'Describe the texts in [prompt], or with --about "support tickets".'

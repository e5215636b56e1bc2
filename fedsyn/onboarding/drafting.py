"""`fedsyn init`: a short config for a user's file. It lists the file's labels, but no row."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsyn.config.schema import DataConfig
from fedsyn.config.tables import TomlTable, merge, spell
from fedsyn.config.validate import validate
from fedsyn.data.cells import by_position
from fedsyn.data.labels import is_number
from fedsyn.data.readers import read_table
from fedsyn.data.tasks import load_task
from fedsyn.onboarding import recipes
from fedsyn.onboarding.guessing import Guess, guess_columns
from fedsyn.utils.errors import InputError, listing, printable
from fedsyn.utils.files import write_text

CLIENTS, ROWS_PER_CLIENT = 4, 16  # a small file gets fewer clients
FEW, FEW_IF_PRIVATE = 5, 20  # the name of a label with fewer rows could reveal one of them
USUAL_ROWS = 8000  # assumed for a private file, whose size must not shape the config
RARE = 0.2  # a label is rare below this fraction of the largest class
EXAMPLES, EXAMPLE_WORDS = 20, 40

TABLES = (
    *("strategy", "data", "partition", "clients", "server", "generator", "prompt"),
    *("privacy", "evaluation"),
)
REMARKS = {
    "data.max-length": "in tokens; `fedsyn check` says how many texts are truncated",
    "partition.alpha": "lower values make the simulated clients more non-IID",
    "clients.head": "fine-tuning starts from the closed-form head",
    "clients.class-weights": "since some labels are rare",
    "generator.model": "a larger one writes better texts",
    "prompt.user": "prompts are public, so never quote a row in them",
    "prompt.labels": "these words replace {label}",
    "privacy.epsilon": "data.labels is public, so list only labels whose existence is no secret",
}
WITHOUT_PRIVACY = (
    "# There is no privacy guarantee. `fedsyn init --epsilon 8` writes a config with one."
)


@dataclass(frozen=True)
class Wishes:
    """The options that the user gave to `init`."""

    about: str | None = None
    strategy: str | None = None
    epsilon: float | None = None
    test: Path | None = None
    examples: Path | None = None


def initialise(
    file: Path, out: Path, text: Sequence[str], label: str | None, wishes: Wishes
) -> str:
    """Write the config, and return what to tell the user."""
    file, out = file.expanduser(), out.expanduser()
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is left as it is; name another --out.")
    if wishes.epsilon is not None and not 0 < wishes.epsilon < math.inf:
        raise InputError("--epsilon must be a number above 0; leave it out for no privacy.")
    if wishes.strategy:
        recipes.check_strategy(wishes.strategy, wishes.epsilon is not None)
    draft = _Draft(out, file, guess_columns(file, text, label), wishes)
    try:
        write_text(out, "\n".join(draft.lines()) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}); name another --out.") from None
    return "\n".join(map(printable, draft.summary()))


class _Draft:
    def __init__(self, out: Path, file: Path, guess: Guess, wishes: Wishes) -> None:
        self.out, self.file, self.guess, self.wishes = out, file, guess, wishes
        data = {"train": file, "text": guess.text, "label": guess.label}
        test = {"test": wishes.test.expanduser()} if wishes.test else {}
        self.task = task = load_task(validate(DataConfig, data | test, "data."), 0)
        labels = [task.train.labels] + ([] if wishes.test else [task.test.labels])
        self.counts = np.bincount(np.concatenate(labels), minlength=len(task.label_names))
        self.is_private = wishes.epsilon is not None
        self.rows = USUAL_ROWS if self.is_private else int(self.counts.sum())
        in_test = np.isin(np.arange(len(self.counts)), task.test.labels) & bool(wishes.test)
        is_rare = (self.counts < (FEW_IF_PRIVATE if self.is_private else FEW)) & ~in_test
        self.rare = [name for name, own in zip(task.label_names, is_rare, strict=True) if own]
        classes = len(self.counts) - len(self.rare)
        situation = recipes.Situation(self.rows, classes, len(guess.text) == 2, self.is_private)
        chosen = recipes.choose_strategy(situation)
        self.strategy, self.reason = (wishes.strategy, "as asked") if wishes.strategy else chosen
        self.has_prompt = self.strategy in recipes.WITH_PROMPTS
        if wishes.examples and not self.has_prompt:
            raise InputError(
                f"--examples steers a generator, and {self.strategy} prompts none. Leave it out, "
                "or add --strategy fedstg-plus."
            )
        self.table = merge(self._own(), recipes.recipe(self.strategy, situation))

    def lines(self) -> Iterator[str]:
        yield "# Written by `fedsyn init`. `fedsyn keys` lists every setting, and `fedsyn check`"
        yield "# shows those that follow from your rows."
        yield from [f"rounds = {self.table['rounds']}"] if "rounds" in self.table else []
        column = spell(self.guess.clients or "site")
        asides = {"partition": f"# column = {column}  # makes each value of a column a client"}
        if not self.wishes.test:
            why = "without it, a tenth of the rows is held out"
            if self.is_private:
                why = "a private run needs one, of public rows"
            asides["data"] = f'# test = "test.csv"  # {why}'
        if self.task.person_columns:
            person = spell(self.task.person_columns[0])
            asides["privacy"] = f"# unit-column = {person}  # protects each person's rows together"
        for name in filter(self.table.__contains__, TABLES):
            yield from _table(name, self.table[name], asides.get(name))
        yield from [] if self.is_private else ["", WITHOUT_PRIVACY]

    def summary(self) -> list[str]:
        def choice(names: Sequence[str], others: Sequence[str], option: str) -> str:
            hint = f" (not {listing(map(repr, others), most=4)}; {option} chooses)"
            return " and ".join(map(repr, names)) + (hint if others else "")

        guess, config = self.guess, shlex.quote(str(self.out))
        labels = (f"{y} {n:,}" for y, n in zip(self.task.label_names, self.counts, strict=True))
        first = f"fedsyn {'preview' if self.has_prompt else 'check'} {config}"
        first = "set data.test in it" if self.is_private and not self.wishes.test else first
        return [
            f"Text      {choice(guess.text, guess.other_texts, '--text')}",
            f"Label     {choice([guess.label], guess.other_labels, '--label')}",
            f"Rows      {self.counts.sum():,}: {listing(labels, most=12)}",
            f"Strategy  {self.strategy}: {self.reason}",
            *(f"Note      {note}" for note in self._notes()),
            "",
            f"Wrote {self.out}. Next: {first}, then fedsyn run {config}",
        ]

    def _own(self) -> TomlTable:
        """Build the settings that follow from the file, whatever the strategy."""
        guess, counts, names = self.guess, self.counts, self.task.label_names
        # In a private run, nothing in the config may follow from how common a label is.
        is_skewed = counts.min() < RARE * counts.max() and not self.is_private
        if is_skewed and len(names) == 2:  # F1 and AUPRC are those of the second label
            names = [names[place] for place in np.argsort(-counts, kind="stable")]
        files = {"train": self.file} | ({"test": self.wishes.test} if self.wishes.test else {})
        text = guess.text if len(guess.text) > 1 else guess.text[0]
        table: TomlTable = {
            "strategy": {"name": self.strategy},
            "data": {key: _seen_from(self.out, own) for key, own in files.items()},
            "partition": {"alpha": 10.0},
            "clients": {"count": min(CLIENTS, max(self.rows // ROWS_PER_CLIENT, 1))},
        }
        table["data"] |= {"text": text, "label": guess.label}
        # Without privacy a run reads the labels itself. With it, the user must add the rare ones.
        names = [name for name in names if name not in self.rare]
        if len(names) > 1 and (self.is_private or not self.rare):
            table["data"]["labels"] = names
        if is_skewed and self.strategy not in recipes.WITHOUT_LOSSES:
            table["clients"]["class-weights"] = "balanced"
        if self.is_private:
            table["privacy"] = {"epsilon": self.wishes.epsilon}
        return table | ({"prompt": self._prompt(names)} if self.has_prompt else {})

    def _prompt(self, names: Sequence[str]) -> TomlTable:
        """Announce the texts in the reply, which a small model follows better than a request."""
        about = " ".join((self.wishes.about or "short texts").split()).rstrip(".").replace("{", "(")
        is_pair, examples = len(self.guess.text) == 2, self._examples()
        start = "\n" if is_pair else '\n- "' if examples else '\n1. "'
        lead = f"Here are some {'more ' * bool(examples)}{about} about {{label}}:\n{start}"
        return {
            "system": "",
            "user": f"Give examples of {about}, on the subject of {{label}}.",
            "lead": lead,
            "openings": [""],
            **({"examples": examples} if examples else {}),
            "labels": {name: name.replace("_", " ") for name in names},
        }

    def _examples(self) -> list[str]:
        if not (file := self.wishes.examples):
            return []
        table = read_table(file.expanduser(), self.guess.text)
        texts = [own for own in zip(*map(table.column, self.guess.text), strict=True) if all(own)]
        if not texts:
            raise InputError(f"{file} has no row with a text.")
        own = [*self.task.train.texts, *self.task.test.texts]
        if shared := len(set(texts).intersection(own)):
            raise InputError(
                f"{shared:,} text(s) of {file} are also training or test rows. Examples go into "
                "the config, which is public, so give only others."
            )
        return [" ".join(" | ".join(text).split()[:EXAMPLE_WORDS]) for text in texts[:EXAMPLES]]

    def _notes(self) -> Iterator[str]:
        guess, names = self.guess, self.task.label_names
        yield from self.task.notes
        if by_position([guess.label]):
            yield "The file seems to have no header, so its columns go by their numbers."
        if self.rare:
            yield (
                f"The config is public, so it does not name the rare label(s) {listing(self.rare)}."
                " With privacy.epsilon, list them in data.labels if their existence is no secret, "
                "or else remove their rows."
            )
        if self.task.person_columns:
            yield (
                f"If {self.task.person_columns[0]!r} names persons, set privacy.unit-column to it "
                "for user-level DP. Otherwise ε is for each row, and not for each person."
            )
        if guess.clients:
            listed = ", and list its values in partition.values" * self.is_private
            yield f"If {guess.clients!r} names your clients, set partition.column to it{listed}."
        if self.has_prompt and all(map(is_number, names)):
            yield "The labels are numbers. Say what each means under [prompt.labels]."
        if self.has_prompt and not self.wishes.about:
            yield 'Describe the texts in [prompt], or with --about "support tickets".'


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


def _seen_from(config: Path, file: Path) -> str:
    """Give the path relative to the config if it is beneath it, so that both can be moved."""
    folder, file = config.resolve().parent, file.expanduser().resolve()
    return str(file.relative_to(folder) if file.is_relative_to(folder) else file)

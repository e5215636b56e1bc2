"""The settings that `fedsyn init` drafts for a file. They list its labels, but follow no row."""

from pathlib import Path

import numpy as np

from fedsyn.config.schema import DataConfig
from fedsyn.config.tables import TomlTable, merge
from fedsyn.config.validate import validate
from fedsyn.data.labels import label_key
from fedsyn.data.patterns import MARKERS, UNLABELLED
from fedsyn.data.readers import has_own_test
from fedsyn.data.tasks import load_task
from fedsyn.onboarding import recipes
from fedsyn.onboarding.guessing import guess_columns
from fedsyn.onboarding.labelling import guess_labelling, round_range
from fedsyn.onboarding.languages import models_for
from fedsyn.onboarding.prompting import draft_prompt
from fedsyn.onboarding.wishes import Wishes
from fedsyn.utils.errors import InputError

CLIENTS, ROWS_PER_CLIENT = 4, 16  # a small file gets fewer clients
FEW, FEW_IF_PRIVATE = 5, 20  # the name of a label with fewer rows could reveal one of them
USUAL_ROWS = 8000  # assumed for a private file, whose size must not shape the config
RARE = 0.2  # a label is rare below this fraction of the largest class


class Draft:
    """What is known of a file, and the config, `table`, that follows from it."""

    def __init__(self, file: Path, out: Path, wishes: Wishes) -> None:
        self.file, self.out, self.wishes = file, out, wishes
        self.guess = guess = guess_columns(file, wishes)
        self.labelling = guess_labelling(guess.table, guess.label, wishes)
        files = {"train": file} | ({"test": wishes.test} if wishes.test else {})
        self.task = task = load_task(validate(DataConfig, files | self._reading(), "data."), 0)
        self.has_own_test = not wishes.test and has_own_test(file)
        # The test split of a private file is private too, until the user says otherwise.
        self.has_public_test = bool(wishes.test) or (self.has_own_test and not wishes.is_private)
        sets = [task.train] if wishes.test else [task.train, task.test]
        self.counts = np.sum([own.label_counts(len(task.label_names)) for own in sets], 0)
        self.rows = sum(map(len, sets))
        self.rare = self._rare_labels()
        self.models = models_for(task.test.texts if wishes.test else task.train.texts)
        self.situation = recipes.Situation(
            USUAL_ROWS if wishes.is_private else self.rows,
            len(task.label_names) - len(self.rare),
            len(guess.text) == 2,
            wishes.is_private,
            guess.has_title,
            self.models,
        )
        self.strategy, self.reason = self._strategy()
        self.has_prompt = self.strategy in recipes.WITH_PROMPTS
        if wishes.examples and not self.has_prompt:
            raise InputError(
                f"--examples steers a generator, and {self.strategy} prompts none. Leave it out, "
                "or add --strategy fedstg-plus."
            )
        self.table = merge(self._own(files), recipes.recipe(self.strategy, self.situation))

    def _reading(self) -> TomlTable:
        """Give the keys of [data] that say how the file is read."""
        guess, encoding = self.guess, self.guess.table.encoding
        text, label = (own if len(own) > 1 else own[0] for own in (guess.text, guess.label))
        table: TomlTable = {"encoding": encoding} if encoding else {}
        return table | {"text": text, "label": label} | self.labelling.as_table()

    def _strategy(self) -> tuple[str, str]:
        if not (name := self.wishes.strategy):
            return recipes.choose_strategy(self.situation)
        recipes.check_problem(name, self.task.problem)
        return name, "as asked"

    def _rare_labels(self) -> list[str]:
        """List the labels whose names must stay out of the config."""
        task, is_private = self.task, self.wishes.is_private
        are_public = self.wishes.classes or len(self.guess.label) > 1 or task.bounds
        if are_public or (self.labelling.labels and not is_private):
            return []
        in_test = (task.test.label_counts(len(self.counts)) > 0) & self.has_public_test
        is_rare = (self.counts < (FEW_IF_PRIVATE if is_private else FEW)) & ~in_test
        return [name for name, own in zip(task.label_names, is_rare, strict=True) if own]

    def _own(self, files: dict[str, Path]) -> TomlTable:
        """Build the settings that follow from the file, whatever the strategy."""
        counts, names, wishes = self.counts, self.task.label_names, self.wishes
        # In a private run, nothing in the config may follow from how common a label is.
        may_weigh = self.task.problem == "single-label" and not wishes.is_private
        is_skewed = may_weigh and counts.min() < RARE * counts.max()
        if is_skewed and len(names) == 2 and not wishes.classes:
            # F1 and AUPRC are those of the second label.
            names = [names[place] for place in np.argsort(-counts, kind="stable")]
        names = [name for name in names if name not in self.rare]
        data: TomlTable = {key: _seen_from(self.out, own) for key, own in files.items()}
        data |= {key: own for key, own in self._reading().items() if key != "labels"}
        clients = min(CLIENTS, max(self.situation.rows // ROWS_PER_CLIENT, 1))
        table: TomlTable = {
            "strategy": {"name": self.strategy},
            "data": data | self._targets(names),
            "partition": {"alpha": 10.0},
            "clients": {"count": clients},
        }
        if is_skewed and self.strategy not in recipes.WITHOUT_LOSSES:
            table["clients"]["class-weights"] = "balanced"
        if wishes.is_private:
            table["privacy"] = {"epsilon": wishes.epsilon}
            table["data"] |= self._usual_markers()
        if self.has_prompt:
            table["prompt"] = draft_prompt(self.task, names, self.models, wishes)
        return table

    def _targets(self, names: list[str]) -> TomlTable:
        if self.task.bounds:
            return {"range": self._range()}
        # Without privacy a run reads the labels itself. With it, the user must add the rare ones.
        is_listed = len(names) > 1 and (self.wishes.is_private or not self.rare)
        return {"labels": names} if is_listed and len(self.guess.label) == 1 else {}

    def _range(self) -> list[float]:
        """The range is public, so it must not show the extremes of a private file."""
        train, test = self.task.train.labels, self.task.test.labels
        if not self.wishes.is_private:
            return round_range(np.concatenate([train, test]))
        if self.has_public_test:
            return round_range(test)
        return round_range(np.concatenate([train, test]), without_ends=FEW_IF_PRIVATE)

    def _usual_markers(self) -> TomlTable:
        """List every usual marker, so that the config does not tell which of them a row has."""
        if self.wishes.unlabelled:
            return {}
        found = set(map(label_key, self.labelling.unlabelled))
        usual = [*MARKERS, *([] if self.task.bounds else [UNLABELLED])]
        classes = {label_key(name) for name in self.task.label_names if name not in self.rare}
        others = found - {*usual} if self.labelling.unlabelled_rows >= FEW_IF_PRIVATE else set()
        return {"unlabelled": [own for own in usual if own not in classes] + sorted(others)}


def _seen_from(config: Path, file: Path) -> str:
    """Give the path relative to the config if it is beneath it, so that both can be moved."""
    if not file.exists():
        return str(file)  # a name on the hub
    folder, file = config.resolve().parent, file.resolve()
    return str(file.relative_to(folder) if file.is_relative_to(folder) else file)

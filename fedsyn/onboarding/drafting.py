"""`fedsyn init`: a short config for a user's file. It holds the file's labels, and no row."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedsyn.config.schema import DataConfig
from fedsyn.config.tables import spell
from fedsyn.config.validate import validate
from fedsyn.data.examples import Task
from fedsyn.data.labels import is_number
from fedsyn.data.tasks import load_task
from fedsyn.errors import InputError, listing, printable
from fedsyn.files import write_text
from fedsyn.onboarding.guessing import Guess, guess_columns

CLIENTS, BATCH = 4, 16
STEPS = 60  # that a client should take in a round, if its rows allow
FEW = 5
RARE = 0.2  # a label with fewer rows than this share of the commonest's

TEMPLATE = """\
# Written by `fedsyn init`, for a few cores and no GPU. `fedsyn keys` lists every setting.
rounds = 2

[strategy]
name = "fedstg-plus"
fedstg-plus = {{ splices = 0, final-splices = 3000, client-texts = 1000 }}

[data]
train = {train}
text = {text}
label = {label}
labels = {labels}
max-length = 128  # tokens; `fedsyn check` says how many texts that cuts
# test = "test.csv"  # without it, a tenth of the rows is held out

[partition]
alpha = 10.0  # how the rows are dealt to simulated clients: lower is more skewed
# column = {column}  # or a client for each value of a column

[clients]
count = {clients}
models = ["sentence-transformers/all-MiniLM-L6-v2"]
epochs = {epochs}
learning-rate = 1e-4
{weights}
[server]
model = "sentence-transformers/all-MiniLM-L6-v2"
learning-rate = 2e-4

[generator]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a larger one writes better texts
texts-per-round = {texts}
max-new-tokens = 32

# Prompts are public, so never quote a row here. `fedsyn preview` shows what they give.
[prompt]
system = {system}
user = {user}

[prompt.labels]  # what stands for {{label}}
{meanings}

# Without this there is no privacy guarantee. It needs data.test, and larger batches and rates.
# It treats data.labels as public, so list there only labels whose existence is no secret.
# [privacy]
# epsilon = 8.0
"""


def initialise(
    file: Path, out: Path, about: str | None, text: Sequence[str], label: str | None
) -> str:
    """Write the config, and return what to tell the user."""
    file, out = file.expanduser(), out.expanduser()
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is left as it is; name another --out.")
    guess = guess_columns(file, text, label)
    data = {"train": file, "text": guess.text, "label": guess.label}
    task = load_task(validate(DataConfig, data, "data."), seed=0)
    counts = np.bincount(np.concatenate([task.train.labels, task.test.labels]))
    try:
        write_text(out, _config(_seen_from(out, file), guess, task, counts, about))
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}); name another --out.") from None
    return "\n".join(map(printable, _account(out, guess, task, counts, about)))


def _seen_from(config: Path, file: Path) -> str:
    """Relative if they can be moved together."""
    folder, file = config.resolve().parent, file.resolve()
    return str(file.relative_to(folder) if file.is_relative_to(folder) else file)


def _config(train: str, guess: Guess, task: Task, counts: np.ndarray, about: str | None) -> str:
    clients, names = min(CLIENTS, max(len(task.train) // BATCH, 1)), task.label_names
    is_skewed = counts.min() < RARE * counts.max()
    if is_skewed and len(names) == 2:  # F1 and AUPRC are those of the second label
        names = [names[place] for place in np.argsort(-counts, kind="stable")]
    subject = " ".join((about or "short everyday texts").split()).rstrip(".").replace("{", "(")
    what = "one pair of sentences" if len(guess.text) == 2 else "one sentence"
    meanings = (f"{spell(name)} = {spell(name.replace('_', ' '))}" for name in names)
    weights = 'class-weights = "balanced"  # since some labels are rare\n'
    return TEMPLATE.format(
        train=spell(train),
        text=spell(guess.text if len(guess.text) > 1 else guess.text[0]),
        label=spell(guess.label),
        labels=spell(names),
        column=spell(guess.clients or "site"),
        clients=clients,
        epochs=min(math.ceil(STEPS * BATCH * clients / len(task.train)), 10),
        weights=weights if is_skewed else "",
        texts=min(max(32 * len(names), 192), 2048),
        system=spell(f"You write realistic examples of this: {subject}."),
        user=spell(f"Write {what} from a typical example. Its category is: {{label}}."),
        meanings="\n".join(meanings),
    )


def _account(
    out: Path, guess: Guess, task: Task, counts: np.ndarray, about: str | None
) -> list[str]:
    def choice(names: Sequence[str], others: Sequence[str], option: str) -> str:
        hint = f" (not {listing(map(repr, others), most=4)}; {option} chooses)" if others else ""
        return " and ".join(map(repr, names)) + hint

    labels = (f"{name} {count:,}" for name, count in zip(task.label_names, counts, strict=True))
    notes = list(task.notes)
    if not guess.has_header:
        notes.append("The file seems to have no header, so its columns go by their numbers.")
    if few := [name for name, count in zip(task.label_names, counts, strict=True) if count < FEW]:
        notes.append(f"The config lists {listing(few)}, which under {FEW} rows have. It is public.")
    if guess.clients:
        notes.append(f"If {guess.clients!r} names your clients, set partition.column to it.")
    if all(map(is_number, task.label_names)):
        notes.append("The labels are numbers. Say what each means under [prompt.labels].")
    if not about:
        notes.append('Describe the texts in prompt.system, or with --about "support tickets".')
    config = shlex.quote(str(out))
    return [
        f"Text      {choice(guess.text, guess.other_texts, '--text')}",
        f"Label     {choice([guess.label], guess.other_labels, '--label')}",
        f"Rows      {counts.sum():,}: {listing(labels, most=12)}",
        *(f"Note      {note}" for note in notes),
        "",
        f"Wrote {out}. Next: fedsyn preview {config}, then fedsyn run {config}",
    ]

"""From [data] to a task: its label names, training rows and test sets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsyn.config.schema import NO_ROWS, DataConfig, PartitionConfig
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.examples import NO_EXAMPLES, VALIDATION, Examples, Task, Text
from fedsyn.data.hashing import hashed_split
from fedsyn.data.images.builtin import BUILTIN_IMAGES
from fedsyn.data.images.tasks import has_images, read_image_task
from fedsyn.data.labels import label_key
from fedsyn.data.overlap import without_public_rows
from fedsyn.data.readers import read_table
from fedsyn.data.rows import AT_LINE, UNLABELLED, Rows
from fedsyn.data.sources import read_tables
from fedsyn.data.splits import split_phrases, stratified_split, subsample
from fedsyn.data.units import numbered, owners_in, person_columns, person_numbers
from fedsyn.utils.errors import InputError, listing, suggest

DEFAULT_TEXT = ["text"]


def load_task(
    data: DataConfig,
    seed: int,
    unit_column: str | None = None,
    partition: PartitionConfig | None = None,
    by_hash: bool = False,
) -> Task:
    """Load a task. Private rows are split `by_hash`, and limited once their noisy size is known."""
    if partition and partition.column and (data.sites or has_images(data)):
        raise InputError("partition.column needs one file of texts; leave it out.")
    if not (data.name or data.is_own):
        raise InputError(f"data: {NO_ROWS}. Only a run with --federation needs neither.")
    if data.sites:
        task = _read_sites(data, unit_column, by_hash)
    elif not has_images(data):
        task = read_text_task(data, unit_column, partition, by_hash)
    elif unit_column:
        raise InputError("Images have no column that names a person; leave out unit-column.")
    else:
        task = read_image_task(data, by_content=by_hash)
    train, tests, notes = task.train, dict(task.tests), list(task.notes)
    if by_hash:
        train, shared_rows = without_public_rows(train, public_texts(data, task), data.public_test)
        notes += shared_rows
    left_out = [note.partition(AT_LINE)[0].removesuffix(".") + "." for note in notes]

    def split(rows: Examples, fraction: float, key: str) -> tuple[Examples, Examples]:
        if by_hash:
            return hashed_split(rows, fraction, key)
        has_phrases = task.builtin in BUILTINS and BUILTINS[task.builtin].has_phrases
        if key == VALIDATION and has_phrases and rows.persons is None:
            return split_phrases(rows, fraction, seed)
        is_fixed = key == "test" and data.test_seed is not None
        return stratified_split(rows, fraction, data.test_seed or 0 if is_fixed else seed, key)

    is_cut = (VALIDATION if data.score_on == "validation" else "") not in tests
    if "" not in tests:
        train, tests[""] = split(train, data.test_fraction, "test")
    if data.score_on == "validation":  # the test rows are then unused
        if VALIDATION not in tests:
            train, tests[VALIDATION] = split(train, data.validation_fraction, VALIDATION)
        if shared := len(set(tests[VALIDATION].texts).intersection(tests[""].texts)):
            notes.append(f"{shared:,} validation texts are also test texts, which biases scores.")
        tests = {"": tests[VALIDATION]}
    train = train if by_hash else subsample(train, data.limit, seed)
    tests = {suffix: subsample(test, data.test_limit, seed) for suffix, test in tests.items()}
    seen = set(train.texts)
    if repeated := sum(text in seen for text in tests[""].texts):
        notes.append(
            f"{repeated:,} of {len(tests['']):,} {data.score_on} texts are also training texts."
        )
    notes += _notes_on_labels(task.label_names, train, tests[""])
    return replace(task, train=train, tests=tests, notes=notes, left_out=left_out, is_cut=is_cut)


def task_without_rows(data: DataConfig) -> Task:
    """Build a text task's columns and labels from the config alone, without opening a file."""
    builtin = BUILTINS.get(data.name or "")
    labels = list(data.public_labels or (builtin.labels if builtin else []))
    text = data.text or (builtin.text if builtin else DEFAULT_TEXT)
    is_builtin = builtin and (text, set(labels)) == (builtin.text, set(builtin.labels))
    task = Task(data.name if is_builtin else None, text, labels, NO_EXAMPLES, {"": NO_EXAMPLES}, [])
    return replace(task, problem=data.problem, bounds=data.bounds)


def public_texts(data: DataConfig, task: Task) -> dict[str, list[Text]]:
    """Return the texts that the run treats as public, by the config key of their file."""
    texts = {f"data.{suffix or 'test'}": rows.texts for suffix, rows in task.tests.items()}
    if data.public and not task.format:
        texts["data.public"] = load_public_texts(data.public, task.text_columns, [])[0]
    return texts


def _read_sites(data: DataConfig, unit_column: str | None, private: bool) -> Task:
    """Concatenate the sites' files. A person's name means the same person in all of them."""
    alone = (data.model_copy(update={"train": file}) for file in data.sites or ())
    tasks = [read_text_task(own, unit_column, private=private) for own in alone]
    parts = [task.train for task in tasks]
    attributes = [part.attributes for part in parts if part.attributes is not None]
    train = Examples(
        [text for part in parts for text in part.texts],
        np.concatenate([part.labels for part in parts]),
        attributes=np.concatenate(attributes) if attributes else None,
        sites=np.repeat(np.arange(len(parts)), list(map(len, parts))),
        strata=None if parts[0].strata is None else np.concatenate([p.classes for p in parts]),
    )
    if unit_column:
        names, persons = numbered([own.names[p] for own in parts for p in np.array(own.persons)])
        train = replace(train, persons=persons, names=names)
    notes = list(dict.fromkeys(note for task in tasks for note in task.notes))
    return replace(tasks[0], train=train, notes=notes)


def read_text_task(
    data: DataConfig,
    unit_column: str | None,
    partition: PartitionConfig | None = None,
    private: bool = False,
) -> Task:
    """Read every row and the given test sets, without splitting or subsampling."""
    builtin = BUILTINS.get(data.name or "")
    if not (builtin or (data.train and data.name in (None, *BUILTIN_IMAGES))):
        raise InputError(
            f"data.name is {data.name!r}, which is not a built-in task. "
            f"{suggest(str(data.name), [*BUILTINS, *BUILTIN_IMAGES])} "
            "For a file of your own, set data.train."
        )
    text = data.text or (builtin.text if builtin else DEFAULT_TEXT)
    if both := set(text).intersection(labels := data.label_columns):
        raise InputError(f"The column {both.pop()!r} is both data.text and data.label; change one.")
    columns = [*text, *labels, *data.attributes]
    train_table, test_tables = read_tables(data, builtin, columns, private)
    notes: list[str] = []
    rows = Rows.of(train_table, text, data, notes)
    builtin = builtin if data.problem == "single-label" else None

    # Any file might have a `text` column and labels 0 and 1, so those alone identify no task.
    if builtin and not (text == builtin.text and rows.fit(builtin.labels, text != DEFAULT_TEXT)):
        builtin = None  # other columns or other labels make it a task of its own
    names = data.labels or (builtin.labels if builtin else rows.label_names())
    if builtin and set(names) != set(builtin.labels):
        builtin = None
    if builtin and data.train:
        notes.append(
            f"{data.train} is read as {builtin.name}, with its prompt and its labels "
            f"({listing(names)}). If it is another task, set data.labels."
        )

    # Numbers can stand for names only if someone has said in which order the names come.
    by_number = bool(data.labels or builtin or rows.stored_names)
    if {*labels, *text} & data.attributes.keys():
        raise InputError("data.attributes names the label or a text column; list only others.")

    bounds = rows.bounds()
    train = rows.examples(names, by_number, bounds)
    if unit_column:
        people, persons = person_numbers(train_table, rows.kept, unit_column, test_tables.values())
        train = replace(train, persons=persons, names=people)
    holders: list[str] = []
    if partition and partition.column:
        holders, owners = owners_in(train_table, rows.kept, partition, train.persons)
        train = replace(train, owners=owners)
    tests = {
        key: Rows.of(own, text, data, notes).examples(names, by_number, bounds)
        for key, own in test_tables.items()
    }
    name, persons_in = builtin.name if builtin else None, person_columns(train_table, text + labels)
    task = Task(name, text, list(names), train, tests, notes, tuple(holders))
    return replace(task, person_columns=persons_in, problem=data.problem, bounds=bounds)


def labels_in(files: Sequence[Path], data: DataConfig) -> list[str]:
    """List the labels in the files. One is enough, since a site may hold a single class."""
    text = data.text or DEFAULT_TEXT
    tables = (read_table(file, text + data.label_columns, data.encoding) for file in files)
    rows = (Rows.of(table, text, data, []) for table in tables)
    spelt = sorted({label for own in rows for labels in own.labels for label in labels})
    return list({label_key(name): name for name in spelt}.values())


def load_public_texts(
    file: Path, columns: Sequence[str], tests: Sequence[Text]
) -> tuple[list[Text], list[str]]:
    """Read the unlabelled texts of `data.public`, and return them with notes on the file."""
    table = read_table(file, columns)
    rows = list(zip(*map(table.column, columns), strict=True))
    if not (texts := [text for text in rows if all(text)]):
        raise InputError(f"{file} has no row with a text.")
    notes = list(table.notes)
    if len(texts) < len(rows):
        notes.append(f"{file}: skipped {len(rows) - len(texts):,} row(s) without a text.")
    if shared := len(set(texts).intersection(tests)):
        notes.append(f"{shared:,} test texts are also in {file}, which inflates the scores.")
    return texts, notes


def _notes_on_labels(names: Sequence[str], train: Examples, test: Examples) -> list[str]:
    notes = []
    if UNLABELLED in names and len(names) > 2:
        notes.append(
            "The label -1 counts as a class. If it means unlabelled, set data.unlabelled = [-1]."
        )
    for rows, words in ((train, "No training row has"), (test, "No scored row has")):
        counts = rows.label_counts(len(names))
        if absent := [name for name, count in zip(names, counts, strict=True) if not count]:
            only = ", so they are all of one class" * (
                len(absent) == len(names) - 1 and rows.strata is None
            )
            notes.append(f"{words} the label(s) {listing(absent)}{only}.")
    if train.labels.ndim == 2 and (empty := np.count_nonzero(~train.labels.any(1))):
        notes.append(
            f"{empty:,} training row(s) have none of the labels, and are learnt as such. If they "
            'are only unlabelled, set data.unlabelled = [""].'
        )
    return notes

"""The tables that [data] names: which source, split and encoding each comes from."""

from pathlib import Path

from fedsyn.config.schema import DataConfig
from fedsyn.data import folders
from fedsyn.data.builtin import Builtin
from fedsyn.data.decoding import UTF8, codec_name
from fedsyn.data.delimited import unquoted
from fedsyn.data.examples import VALIDATION
from fedsyn.data.readers import Splits, collect, open_splits, read_held_out
from fedsyn.data.table import MissingColumn, Table, fold
from fedsyn.utils.errors import InputError

_HIDDEN = {"", "-1", "[]"}  # benchmarks put these in place of their test labels
_WIDE = ("utf-16", "utf-32")  # the first bytes of a file tell these


def read_tables(
    data: DataConfig, builtin: Builtin | None, columns: list[str], private: bool
) -> tuple[Table, dict[str, Table]]:
    """Return the training table, and the held-out ones by their metrics' suffix."""

    def held_out(path: Path, split: str) -> Table:
        return read_held_out(path, columns, data.encoding, split)

    tests = {"": held_out(data.test, folders.TEST)} if data.test else {}
    validates = data.score_on == "validation"
    if validates and data.validation:
        tests[VALIDATION] = held_out(data.validation, folders.VALIDATION)
    if not data.train:
        assert builtin, "the config demands a name or a file"
        train = builtin.read("train")
        own = {} if data.test else {key: builtin.read(s) for key, s in builtin.tests.items()}
        return train, own | tests

    splits = open_splits(data.train, columns, data.encoding)
    train = collect(splits.pop(folders.TRAIN)(), columns)
    if not data.test and (test := _own_test(splits, data, columns, train.notes)):
        tests = {"": test} | tests
    if validates and not data.validation and folders.VALIDATION in splits:
        tests[VALIDATION] = collect(splits[folders.VALIDATION](), columns)
    if private:
        _check_nothing_guessed(train, data.encoding)
    return unquoted(train) if private else train, tests


def _own_test(
    splits: Splits, data: DataConfig, columns: list[str], notes: list[str]
) -> Table | None:
    """Take the test split from `splits` or, if it is absent or unlabelled, the validation split."""
    if read := splits.pop(folders.TEST, None):
        try:
            test = collect(read(), columns)
        except MissingColumn as error:
            if error.column not in data.label_columns:
                raise
        else:
            label = data.label_columns[0]
            if fold(label) in map(fold, test.columns) and set(test.column(label)) - _HIDDEN:
                return test
        notes.append(f"{data.train}: its test split has no labels, and is not used.")
    if read := splits.pop(folders.VALIDATION, None):
        notes.append(f"{data.train}: its validation split is the test set.")
        return collect(read(), columns)
    return None


def _check_nothing_guessed(table: Table, declared: str | None) -> None:
    """A guess would let one private row change how the others are read."""
    if table.guessed_quotes:
        raise InputError(
            f"{table.source} seems to have single quotes, which a private run does not guess from "
            "its rows. Put them around the header's names too, or save it with double quotes."
        )
    expected = codec_name(declared or UTF8)
    if table.encoding not in (None, expected) and not str(table.encoding).startswith(_WIDE):
        raise InputError(
            f"{table.source} is not in {expected}, and a private run does not guess an encoding "
            f"from its rows. It looks like {table.encoding}; if so, set data.encoding = "
            f'"{table.encoding}".'
        )

"""A run's synthetic data set, and what a later run needs in order to continue from it."""

from collections.abc import Sequence
from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.config.tables import without
from fedsyn.runs.defaults import inheriting
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.runs.identity import relevant_settings
from fedsyn.utils.errors import InputError
from fedsyn.utils.spreadsheets import write_csv


def continuing(config: Config, earlier: RunFolder) -> Config:
    """A run that inherits an earlier one's ε must have the same rows and the same terms."""
    stored, free = earlier.read_config(), {"data": {"max-length": True, "test-limit": True}}
    before, now = (
        without(relevant_settings(c), free) for c in (stored, inheriting(config, stored))
    )
    for table in ("data", "privacy", "seed"):  # the seed may decide which rows are for testing
        if before[table] != now[table]:
            raise InputError(
                f"{earlier.path} had another `{table}`. Run its own config.toml, and change only "
                "what the later stages read."
            )
    return config.model_copy(update={"privacy": stored.privacy})


def write_synthetic_set(
    folder: RunFolder, rows: Sequence[Record], config: Config, epsilon: float | None
) -> None:
    """Each row states its guarantee, so that none is passed on without it."""
    terms = guarantee_record(config, [epsilon])
    spent = {"epsilon": terms["epsilon"], "guarantee": in_words(terms)}
    write_csv(folder.path / "synthetic.csv", [row | spent for row in rows])


def ledger_of(run: RunFolder) -> Path:
    """Return the data holder's ledger or, if that run continued another, its copy of it."""
    return run.ledger(0) if run.ledger(0).exists() else run.ledger()

"""A run's synthetic data set, and what a later run needs in order to continue from it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from fedsyn.config.schema import ClientModel, Config
from fedsyn.config.tables import without
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.defaults import inheriting
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.runs.identity import relevant_settings
from fedsyn.runs.provenance import earlier_runs, provenance_of, related_runs
from fedsyn.strategy import with_changes
from fedsyn.utils.errors import InputError
from fedsyn.utils.spreadsheets import write_csv


def continuing(config: Config, earlier: RunFolder) -> Config:
    """A run that inherits an earlier one's ε must have the same rows and the same terms."""
    if earlier.read_result().get("deployed"):
        raise InputError(
            f"The ledgers of {earlier.path} are at its sites, so no run can take them over. Write "
            "more texts with `fedsyn generate`, or give generator.from-run to fedstg-plus."
        )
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
    *before_it, _ = provenance_of(earlier)  # this refuses ledgers that are not whole
    counted = {run["run"] for run in before_it}
    related = related_runs(stored, earlier_runs([config.server.model]))
    if stored.dp_guarantee and any(run["run"] not in counted for run in related):
        raise InputError(
            f"server.model, {config.server.model!r}, may have learnt from the same rows in a run "
            f"that the ε of {earlier.path} does not include. Name a pretrained model, or give "
            "generator.from-run to zero-shot, which counts both runs."
        )
    # The earlier run decides how its generator is prompted, and what that has learnt before.
    generator = {"model": stored.generator.model, "control_code": stored.generator.control_code}
    models = [ClientModel(name=stored.generator.model)]
    return with_changes(
        config, privacy=stored.privacy, generator=generator, clients={"models": models}
    )


def write_synthetic_set(
    folder: RunFolder, rows: Sequence[Record], config: Config, epsilon: float | None
) -> None:
    """Each row states its guarantee, so that none is passed on without it."""
    terms = guarantee_record(config, [epsilon])
    spent = {"epsilon": terms["epsilon"], "guarantee": in_words(terms)}
    write_csv(folder.path / "synthetic.csv", [row | spent for row in rows])


def ledger_of(run: RunFolder) -> Path:
    """Return the ledger that has spent the most."""
    return max(_ledgers(run), key=lambda file: Ledger(file).epsilon())


def copy_ledgers(earlier: RunFolder, folder: RunFolder) -> None:
    """The costliest gives the run's ε. With further runs another may be, so all are kept."""
    shutil.copyfile(ledger_of(earlier), folder.ledger())
    for file in files if len(files := _ledgers(earlier)) > 1 else ():
        copy = folder.path / file.relative_to(earlier.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _ledgers(run: RunFolder) -> list[Path]:
    """A run that continued another has copies of that one's."""
    return sorted(run.path.glob("clients/*/ledger.json")) or [run.ledger()]

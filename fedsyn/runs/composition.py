"""The total ε that several runs on one private file spend."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from fedsyn.config.schema import Config
from fedsyn.privacy.accounting import EarlierRun, Phase, calibrate, epsilon_of, round_up
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.provenance import provenance_of
from fedsyn.utils.errors import InputError

T = TypeVar("T")


def foreseen_total(configs: Iterable[Config]) -> Iterator[str]:
    """Estimate the total in advance, taking each run as one Gaussian mechanism at its target."""
    for source, own in _by_source((config, config) for config in configs):
        guarantees = [config.dp_guarantee for config in own]
        targets = [(g.epsilon, g.delta) for g in guarantees if g and g.epsilon]
        if not all(guarantees) or len({g.unit_column for g in guarantees if g}) > 1:
            yield _voided(source, len(own))
        elif len(targets) < len(own):
            yield f"The {len(own)} runs on {source} add up; their total ε follows at the end."
        else:
            phases = [Phase(1.0, calibrate([Phase(1.0, 1.0, 1)], *target), 1) for target in targets]
            total = epsilon_of(phases, delta := max(delta for _, delta in targets))
            yield (
                f"The {len(own)} runs on {source} will together spend about ε = {total:.1f} at "
                f"δ = {delta:g}."
            )


def spent_total(folders: Iterable[RunFolder]) -> Iterator[str]:
    """Compute the total from the runs' ledgers, whether the runs have completed or not."""
    started = (folder for folder in dict.fromkeys(folders) if folder.has_result())
    for source, own in _by_source((folder.read_config(), folder) for folder in started):
        try:
            chains = [provenance_of(folder) for folder in own]
        except InputError as error:  # A lost ledger must not cost the user the whole report.
            yield f"The total ε of the {len(own)} runs on {source} is unknown. {error}"
            continue
        units = {None if chain[-1]["reproducible"] else chain[-1]["unit"] for chain in chains}
        columns = {chain[-1]["unit_column"] for chain in chains} - {None}
        if None in units or len(units) > 1 or len(columns) > 1:
            yield _voided(source, len(own))
            continue
        privacies = [privacy for folder in own if (privacy := folder.read_config().dp_guarantee)]
        inherited = [ledgers for privacy in privacies for ledgers in privacy.inherited]
        counted = [r for c in chains for r in c if r is c[-1] or r["ledgers"] in inherited]
        runs = {run["run"]: EarlierRun.of(run["ledgers"]) for run in counted}.values()
        delta = max(privacy.delta for privacy in privacies)
        yield (
            f"The {len(own)} runs on {source} have together spent ε = "
            f"{round_up(epsilon_of(runs, delta), 2)} at δ = {delta:g}, per {units.pop()}. That is "
            "the guarantee for this report, and for a model that is chosen by it."
        )


def attempts_in(folder: Path) -> list[RunFolder]:
    """Return all runs in the folder, since those that were set aside have spent ε too."""
    return [RunFolder(file.parent) for file in sorted(folder.glob("*/result.json"))]


def _by_source(runs: Iterable[tuple[Config, T]]) -> Iterator[tuple[str, Sequence[T]]]:
    """Group the runs by the user's file, if several have read it and one is private."""
    groups: dict[Path, list[tuple[Config, T]]] = defaultdict(list)
    for config, run in runs:
        data = config.data
        if data.is_own:
            for source in data.sites or [data.train or Path(str(data.name))]:
                groups[source].append((config, run))
    for source, own in groups.items():
        if len(own) > 1 and any(config.dp_guarantee for config, _ in own):
            yield source.name, [run for _, run in own]


def _voided(source: str, count: int) -> str:
    return (
        f"The {count} runs on {source} do not all protect the same unit, or some protect none. "
        "Together they have no guarantee, so do not publish them together."
    )

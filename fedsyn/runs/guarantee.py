"""What a private run promises, and the configs for which it could not keep the promise."""

from collections.abc import Iterable

from fedsyn.config.schema import Config
from fedsyn.errors import InputError
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record


def check_public_inputs(config: Config) -> None:
    """The label set and the test rows are outside ε, so neither may come from private rows."""
    data = config.data
    if not (config.guarantee and data.train):
        return
    if not data.labels:
        raise InputError(
            "A private run cannot read the label set from private rows. List every label in "
            "data.labels."
        )
    if data.test in (None, data.train) and not data.public_test:
        raise InputError(
            "Test scores are outside ε, so a private run cannot take its test rows from "
            "data.train unasked. Give public rows in data.test, or set data.public-test = true."
        )


def caveats(config: Config, largest_size: int) -> list[str]:
    privacy, data, notes = config.guarantee, config.data, []
    if privacy is None:
        return []
    if privacy.delta * largest_size >= 1:
        notes.append(
            f"δ = {privacy.delta:g} is not below one in {largest_size:,}, the largest client's "
            "size, as is customary. Consider a smaller privacy.delta."
        )
    is_dealt = config.clients.count > 1
    if data.train and (is_dealt or data.limit or _splits_own_file(config)):
        notes.append(
            "ε protects each client's rows as they were dealt. Which rows of the file go where is "
            "simulated from the seed, and is outside ε."
        )
    if data.train and is_dealt and config.partition.kind != "iid" and not privacy.public_size:
        notes.append(
            "With the seed, the sizes of a Dirichlet partition give away how often each label "
            'occurs. To prevent that, set privacy.public-size or partition.kind = "iid".'
        )
    return notes


def guarantee_record(config: Config, spent: Iterable[float | None]) -> Record:
    """The fields of result.json. `spent` is each client's ε so far."""
    privacy = config.guarantee
    if privacy is None:
        return {"epsilon": None, "delta": None, "privacy_unit": None}
    return {
        "epsilon": max(filter(None, spent), default=0.0),
        "delta": privacy.delta,
        "privacy_unit": privacy.unit,
        "privacy": {
            "accountant": "pld",
            "sizes_disclosed": privacy.public_size is None or _splits_own_file(config),
            "reproducible": privacy.reproducible,
        },
    }


def in_words(record: Record) -> str:
    """The guarantee of a result, or of a plan's overview."""
    if record["epsilon"] is None:
        return "no guarantee"
    epsilon, delta, unit = (record[key] for key in ("epsilon", "delta", "privacy_unit"))
    words = f"ε = {round_up(epsilon)} at δ = {delta:g}, per {unit}"
    if record["privacy"]["reproducible"]:
        return f"{words}, in name only: the noise follows from the seed, and protects nobody"
    return f"{words}; sizes are disclosed" if record["privacy"]["sizes_disclosed"] else words


def _splits_own_file(config: Config) -> bool:
    """Then the number of test rows gives away that of the others."""
    return config.data.train is not None and config.data.test in (None, config.data.train)

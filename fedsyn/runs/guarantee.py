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
    if not (data.test or data.public_test):
        raise InputError(
            "Test scores are outside ε, so a private run cannot take its test rows from "
            "data.train unasked. Give public rows in data.test, or set data.public-test = true."
        )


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
            "sizes_disclosed": privacy.public_size is None,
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

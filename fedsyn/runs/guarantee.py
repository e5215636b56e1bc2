"""What a private run promises, and the configs for which it could not keep the promise."""

from collections.abc import Iterable

from fedsyn.config.schema import Config, PrivacyConfig
from fedsyn.errors import InputError
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record
from fedsyn.strategy import find_strategy


def check_public_inputs(config: Config) -> None:
    """The label set and the test rows are outside ε, so neither may come from private rows."""
    data = config.data
    if not (config.guarantee and data.is_own):
        return
    if data.test in (data.sites or ()):
        raise InputError("Test scores are outside ε, so data.test cannot be a site's file.")
    if data.public and data.public in (data.train, *(data.sites or ())):
        raise InputError("data.public is sent to every client, so it cannot be the private file.")
    if not data.labels:
        raise InputError(
            "A private run cannot read the label set from private rows. List every label in "
            "data.labels."
        )
    if _tests_on_own_file(config) and not data.public_test:
        raise InputError(
            "Test scores are outside ε, so a private run cannot take its test rows from "
            "data.train unasked. Give public rows in data.test, or set data.public-test = true."
        )
    measured = not (data.channels and data.image_size)
    if measured and _tests_on_own_file(config) and data.train and data.train.is_dir():
        raise InputError(
            "A private run cannot measure private pictures. Set data.channels and "
            "data.image-size, or give public ones in data.test."
        )
    if _validates_on_own_file(config) and not data.public_test:
        raise InputError(
            "Validation scores are outside ε, so a private run cannot take those rows from "
            "data.train unasked. Give public rows in data.validation, or set "
            "data.public-test = true."
        )


def caveats(config: Config, largest_size: int) -> list[str]:
    privacy, data, notes = config.guarantee, config.data, []
    if privacy is None:
        return []
    whole_clients = unit_of(config, privacy) == "client"
    units = config.clients.count if whole_clients else largest_size
    if privacy.delta * units >= 1:
        notes.append(
            f"δ = {privacy.delta:g} is not below one in {units:,}, the most units that are "
            "protected together, as is customary. Consider a smaller privacy.delta."
        )
    if column := config.partition.column:
        notes.append(f"The values of {column!r} are the clients, so their number is outside ε.")
    is_dealt = config.clients.count > 1 and not (data.sites or column)
    if data.is_own and (is_dealt or data.limit or _splits_own_file(config)):
        notes.append(
            "ε protects each client's rows as they were dealt. Which rows of the file go where is "
            "simulated from the seed, and is outside ε."
        )
    sizes_sent = not (privacy.public_size or whole_clients)
    if data.is_own and is_dealt and sizes_sent and config.partition.kind == "dirichlet":
        notes.append(
            "With the seed, the sizes of a Dirichlet partition give away how often each label "
            'occurs. To prevent that, set privacy.public-size or partition.kind = "iid".'
        )
    return notes


def unit_of(config: Config, privacy: PrivacyConfig) -> str:
    return "client" if find_strategy(config.strategy.name).protects_whole_clients else privacy.unit


def guarantee_record(config: Config, spent: Iterable[float | None]) -> Record:
    """The fields of result.json. `spent` is each client's ε so far."""
    privacy = config.guarantee
    if privacy is None:
        return {"epsilon": None, "delta": None, "privacy_unit": None}
    unit = unit_of(config, privacy)
    sizes_sent = unit != "client" and privacy.public_size is None
    return {
        "epsilon": max(filter(None, spent), default=0.0),
        "delta": privacy.delta,
        "privacy_unit": unit,
        "privacy": {
            "accountant": "pld",
            "sizes_disclosed": sizes_sent or _splits_own_file(config),
            "trusts_server": unit == "client",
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
    words += "; the server is trusted" if record["privacy"]["trusts_server"] else ""
    return f"{words}; sizes are disclosed" if record["privacy"]["sizes_disclosed"] else words


def _splits_own_file(config: Config) -> bool:
    """Then the number of test rows gives away that of the others."""
    return _tests_on_own_file(config) or _validates_on_own_file(config)


def _tests_on_own_file(config: Config) -> bool:
    return config.data.train is not None and config.data.test in (None, config.data.train)


def _validates_on_own_file(config: Config) -> bool:
    data = config.data
    is_cut = data.score_on == "validation" and data.validation is None
    return data.is_own and is_cut

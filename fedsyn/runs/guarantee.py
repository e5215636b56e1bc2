"""A run's privacy guarantee, as fields of result.json and in words."""

from collections.abc import Iterable

from fedsyn.config.schema import Config, PrivacyConfig
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.budgets import shares_noise
from fedsyn.runs.folder import Record
from fedsyn.strategy import find_strategy

# Each field under `privacy` that is true adds one of these conditions.
CONDITIONS = {
    "trusts_server": "the server is trusted, and the number of clients is public",
    "shared_noise": "the noise is shared, so clients must not pool what they know",
    "sizes_disclosed": "sizes are disclosed",
    "partition_disclosed": "it holds for each client's rows as they were partitioned",
    "public_test": "test rows from the training file are not protected",
    "earlier_runs": "it includes the earlier runs that its models come from",
}


def unit_of(config: Config, privacy: PrivacyConfig) -> str:
    return "client" if find_strategy(config.strategy.name).spec.is_client_level_dp else privacy.unit


def guarantee_record(config: Config, spent: Iterable[float | None]) -> Record:
    """Return the fields of result.json. `spent` is each client's ε so far."""
    privacy = config.dp_guarantee
    if privacy is None:
        return {"epsilon": None, "delta": None, "privacy_unit": None}
    unit, is_own = unit_of(config, privacy), config.data.is_own
    tells_sizes = privacy.public_partition and unit != "client" and not privacy.public_size
    return {
        "epsilon": max(filter(None, spent), default=0.0),
        "delta": privacy.delta,
        "privacy_unit": unit,
        "privacy": {
            "accountant": "pld",
            "sizes_disclosed": tells_sizes,
            "partition_disclosed": is_own and not config.partitions_by_hash,
            "public_test": is_own and config.data.public_test,
            "trusts_server": unit == "client",
            "shared_noise": shares_noise(config),
            "earlier_runs": len(privacy.inherited),
            "reproducible": privacy.reproducible,
        }
        | {key: True for key in privacy.inherited_conditions if key != "earlier_runs"},
    }


def in_words(record: Record) -> str:
    """State the guarantee of a result, or of a plan's overview."""
    if record["epsilon"] is None:
        return "no guarantee"
    epsilon, delta, unit = (record[key] for key in ("epsilon", "delta", "privacy_unit"))
    words = f"ε = {round_up(epsilon)} at δ = {delta:g}, per {unit}"
    if record["privacy"]["reproducible"]:
        return f"{words}, in name only: the noise follows from the seed, and protects nobody"
    return "; ".join([words, *(CONDITIONS[key] for key in conditions_of(record))])


def conditions_of(record: Record) -> list[str]:
    """Return the keys of the conditions under which its ε holds."""
    terms = record.get("privacy") or {}
    # Format 1 did not record this one, and always partitioned by the seed.
    if "partition_disclosed" not in terms and "data" in record:
        terms = terms | {"partition_disclosed": not record["data"].get("train_sha256")}
    return [key for key in CONDITIONS if terms.get(key)]

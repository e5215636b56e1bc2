"""A config that was stored with a run of format 1, as it has to be read today."""

from fedsyn.config.schema import Config


def migrated(stored: Config) -> Config:
    return _with_exact_sizes(_truncating(stored))


def reading_as_before(stored: Config, labels: list[str]) -> Config:
    """Such a run took any cell for a class, and any file that is not Unicode for Windows-1252."""
    data = stored.data
    if not (data.train or data.sites):
        return stored
    data = data.model_copy(update={"labels": data.labels or labels, "encoding": "cp1252"})
    return stored.model_copy(update={"data": data})


def _truncating(stored: Config) -> Config:
    """Its terms at a site left out `data.keep` where it was "head", the default of that time."""
    if "keep" in stored.data.model_fields_set:
        return stored
    return stored.model_copy(update={"data": stored.data.model_copy(update={"keep": "head"})})


def _with_exact_sizes(stored: Config) -> Config:
    """Such a run had exact sizes, a seeded partition, and the whole noise at each client.

    Later runs store every key, so the lack of one shows the format.
    """
    privacy = stored.dp_guarantee
    if not privacy or "public_partition" in privacy.model_fields_set:
        return stored
    update = {
        "privacy": privacy.model_copy(update={"public_partition": True}),
        "federation": stored.federation.model_copy(update={"shared_noise": False}),
    }
    return stored.model_copy(update=update)

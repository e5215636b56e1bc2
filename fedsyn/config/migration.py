"""A config that was stored with a run of format 1, as it has to be read today."""

from fedsyn.config.schema import Config


def migrated(stored: Config) -> Config:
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

"""A config that was stored with a run of format 1, as it has to be read today."""

from fedsyn.config.schema import PAPER_CODE, Config, StrategyConfig


def migrated(stored: Config) -> Config:
    stored = _scoring_all(_with_prompts_labels(stored))
    return _with_paper_codes(_with_exact_sizes(_truncating(_in_float32(stored))))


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


def _scoring_all(stored: Config) -> Config:
    """It scored every client, however many. A site's terms do not describe the evaluation."""
    evaluation, count = stored.evaluation, stored.clients.count
    lacks_key = (
        "evaluation" in stored.model_fields_set and "clients" not in evaluation.model_fields_set
    )
    if not lacks_key or count <= evaluation.clients:
        return stored
    return stored.model_copy(
        update={"evaluation": evaluation.model_copy(update={"clients": count})}
    )


def _in_float32(stored: Config) -> Config:
    """Its generator sampled in float32. A resumed round must ask clients about the same texts."""
    keys = stored.generator.model_fields_set
    if "int8" in keys or "model" not in keys:  # A site's terms do not describe the generator.
        return stored
    generator = stored.generator.model_copy(update={"int8": False})
    return stored.model_copy(update={"generator": generator})


def _with_paper_codes(stored: Config) -> Config:
    """Its generator was tuned on the paper's control codes, which were the only ones."""
    generator = stored.generator
    if stored.strategy.name != "dp-synthetic-text" or "control_code" in generator.model_fields_set:
        return stored
    generator = generator.model_copy(update={"control_code": PAPER_CODE})
    return stored.model_copy(update={"generator": generator})


def _with_prompts_labels(stored: Config) -> Config:
    """Its feedback did not relabel, and a client's stored reply has the shape of that time."""
    name, tables = stored.strategy.name, stored.strategy.tables
    if name not in ("private-evolution", "popri"):
        return stored
    tables = tables | {name: {"relabel": False} | tables.get(name, {})}
    return stored.model_copy(update={"strategy": StrategyConfig(name=name, **tables)})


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

"""The runs that a site declines, whatever budget it has left."""

from fedsyn.client.site_settings import SiteSettings
from fedsyn.config.schema import Config
from fedsyn.runs.budgets import reads_rows
from fedsyn.strategy import builtin_strategies, find_strategy
from fedsyn.utils.errors import Declined, Misconfigured


def check_new_run(site: SiteSettings, config: Config) -> None:
    """These rules apply only to new runs. One that the site has joined keeps its earlier rules."""
    privacy = config.dp_guarantee
    if not privacy or find_strategy(config.strategy.name).spec.is_client_level_dp:
        return
    if not reads_rows(config):
        raise Declined("The run has no use for its rows.")
    if site.unit_column and not privacy.unit_column:
        raise Declined("It protects persons, and the run's ε is per row; set privacy.unit-column.")
    is_exact = privacy.public_partition and not (site.public_size or privacy.public_size)
    if site.has_limit and is_exact:
        raise Declined("It has a limit on ε, and the run asks for its exact size.")


def check_rules(site: SiteSettings, config: Config) -> None:
    name, privacy = config.strategy.name, config.dp_guarantee
    site.check_complete()
    if not config.data.public_labels:
        raise Declined("The run names no labels, and the site does not tell its own.")
    if name not in builtin_strategies() and not site.allows_plugin(name):  # before it is imported
        raise Declined(f"It has not listed the plug-in {name!r}.")
    strategy = find_strategy(name)
    if strategy.spec.is_centralized:
        raise Declined("It takes part in federated runs alone.")
    if strategy.spec.sends_weights and not site.send_weights:
        raise Declined("It does not send weights.")
    # Only a limit ensures that the noise on such sums is worth anything.
    has_head = "ridge" in (config.server.head, config.clients.head)
    if (has_head or strategy.spec.sends_features) and not (site.send_weights or site.has_limit):
        raise Declined("It does not send weights, and sums of embeddings could tell more.")
    if site.has_limit:
        if privacy is None:
            raise Declined("It has a limit on ε, and the run is not private.")
        if privacy.reproducible:
            raise Declined("It has a limit on ε, and the run's noise is reproducible.")
        if strategy.spec.is_client_level_dp:
            raise Declined("It has a limit on ε, and the run leaves the noise to the server.")
        if privacy.unit != site.unit:
            raise Declined(f"Its limit is per {site.unit}, and the run's ε per {privacy.unit}.")
    if privacy and privacy.unit_column and not site.unit_column:
        raise Misconfigured(
            "The run protects persons, and the site has no unit-column to identify them."
        )

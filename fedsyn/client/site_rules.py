"""The runs that a site declines, whatever budget it has left."""

import math

from fedsyn.client.site_ledger import Reservation, SiteLedger
from fedsyn.client.site_settings import NO_WEIGHTS, SiteSettings
from fedsyn.config.schema import Config
from fedsyn.runs.budgets import reads_rows
from fedsyn.strategy import builtin_strategies, find_strategy
from fedsyn.utils.errors import Declined, Misconfigured

# Beyond these, a guarantee holds only in name. A site with a limit goes by that instead.
MOST_EPSILON, MOST_DELTA = 20, 1e-3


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
    if site.needs_privacy and is_exact:
        raise _unprotected(site, "the run asks for its exact size")


def check_guarantee(site: SiteSettings, cost: Reservation) -> None:
    """Decline a run whose ε or δ at this site is too large to protect a row."""
    if site.has_limit or site.allow_non_private:
        return
    epsilon, delta = SiteLedger(site).counted(cost), cost.delta
    if epsilon and delta and epsilon <= MOST_EPSILON and delta <= MOST_DELTA:
        return
    is_shared = cost.shared_epsilon and cost.shared_epsilon <= MOST_EPSILON < (epsilon or math.inf)
    trust = ' To count the others\' shares of the noise, set limit-applies-to = "shared-noise".'
    raise Declined(
        f"By its own noise, the run's ε would be over {MOST_EPSILON} or its δ over {MOST_DELTA}, "
        "which protects no row. Its operator can allow that with allow-non-private = true, or "
        "set a limit with max-epsilon and max-delta.",
        f"The run needs ({epsilon or math.inf:g}, {delta or 1:g}).{trust * bool(is_shared)}",
    )


def check_rules(site: SiteSettings, config: Config) -> None:
    name, privacy = config.strategy.name, config.dp_guarantee
    site.check_complete()
    if not config.data.public_labels:
        raise Declined("The run names no labels, and the site does not tell its own.")
    if name not in builtin_strategies() and not site.allows_plugin(name):  # before it is imported
        raise Declined(
            f"It has not listed the plug-in {name!r}. It runs no submitted code, so its operator "
            "must install the plug-in and add it to `plugins`."
        )
    strategy = find_strategy(name)
    if strategy.spec.is_centralized:
        raise Declined("It takes part in federated runs alone.")
    if strategy.spec.sends_weights and not site.send_weights:
        raise Declined(NO_WEIGHTS)
    # Only a limit ensures that the noise on such sums is worth anything.
    has_head = "ridge" in (config.server.head, config.clients.head)
    if (has_head or strategy.spec.sends_features) and not (site.send_weights or site.has_limit):
        raise Declined(
            "It does not send weights, and sums of embeddings could tell more. Its operator can "
            "allow them with send-weights = true, or under a limit with max-epsilon."
        )
    if site.needs_privacy:
        if privacy is None:
            raise _unprotected(site, "the run is not private")
        if privacy.reproducible:
            raise _unprotected(site, "the run's noise is reproducible")
        if strategy.spec.is_client_level_dp:
            raise _unprotected(site, "the run leaves the noise to the server")
        if site.has_limit and privacy.unit != site.unit:
            raise Declined(f"Its limit is per {site.unit}, and the run's ε per {privacy.unit}.")
    if privacy and privacy.unit_column and not site.unit_column:
        raise Misconfigured(
            "The run protects persons, and the site has no unit-column to identify them."
        )


def _unprotected(site: SiteSettings, reason: str) -> Declined:
    if site.has_limit:
        return Declined(
            f"It has a limit on ε, and {reason}.",
            "To allow that, remove max-epsilon and max-delta, and set allow-non-private = true.",
        )
    return Declined(
        f"It joins only runs that protect its rows from the server, and {reason}. Its operator "
        "can allow that with allow-non-private = true."
    )

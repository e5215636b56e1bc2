"""Starting a private run's ledgers. Only this does, so a lost one never passes for a new one."""

from collections.abc import Iterable

from fedsyn.privacy.budget import terms_of
from fedsyn.privacy.ledger import Ledger
from fedsyn.privacy.sizes import noisy_size
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.guarantee import unit_of
from fedsyn.runs.plan import Plan
from fedsyn.runs.planning import with_sizes
from fedsyn.utils.seeds import derive_seed


def open_ledgers(plan: Plan, folder: RunFolder, run: str) -> Plan:
    """Simulated clients release their sizes. Return the plan, with all that follows from those."""
    privacy, seed = plan.config.dp_guarantee, plan.config.seed
    if not (privacy and plan.awaits_sizes):
        open_empty_ledgers(plan, folder, range(len(plan.partition)))
        return plan
    sizes, costs = [0] * len(plan.partition), {}
    for id, count in enumerate(plan.dataset.units):
        if plan.is_asked(id):
            sizes[id], costs[id] = noisy_size(count, privacy, derive_seed(seed, id, "size"))
        elif id in plan.kept_sums:
            sizes[id] = plan.kept_sums[id]["examples"]
    plan = with_sizes(plan, sizes)
    assert plan.config.dp_guarantee
    terms = terms_of(plan.config.dp_guarantee, privacy.unit)
    for client, cost in costs.items():
        Ledger(folder.ledger(client)).open(terms, run, cost)
    folder.write_sizes(sizes)
    return plan


def open_empty_ledgers(plan: Plan, folder: RunFolder, clients: Iterable[int]) -> None:
    """Open those simulated clients' ledgers or, under client-level DP, the server's."""
    if not (privacy := plan.config.dp_guarantee):
        return
    holders: list[int | None] = [None] if plan.spec.is_client_level_dp else []
    if plan.lists_clients and not (plan.deployed or plan.skips_tuning):
        holders = [id for id in clients if plan.dataset.sizes[id] and plan.is_asked(id)]
    for holder in holders:
        Ledger(folder.ledger(holder)).open(terms_of(privacy, unit_of(plan.config, privacy)))

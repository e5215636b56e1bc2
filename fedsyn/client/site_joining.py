"""Joining a run: what a site checks first, and what it reserves."""

import json
from dataclasses import replace
from pathlib import Path

from fedsyn.client.site_costs import cost_of, least_cost, size_cost
from fedsyn.client.site_ledger import Reservation
from fedsyn.client.site_log import log
from fedsyn.client.site_rules import check_guarantee
from fedsyn.client.site_run import AGREEMENT, FORMAT, SiteRun
from fedsyn.config.schema import Config
from fedsyn.models.building import check_language_model, check_model
from fedsyn.models.coverage import MULTILINGUAL_EMBEDDER, poor_coverages
from fedsyn.models.digests import digest_of
from fedsyn.models.embedder import check_embedder
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import terms_of
from fedsyn.privacy.sizes import noisy_size
from fedsyn.runs.budgets import releases_size
from fedsyn.runs.defaults import settled
from fedsyn.runs.federation import shared_models
from fedsyn.runs.folder import Record
from fedsyn.runs.provenance import earlier_runs
from fedsyn.strategy import with_strategy_settings
from fedsyn.utils.errors import Declined, InputError, Misconfigured
from fedsyn.utils.files import durably, remove
from fedsyn.utils.seeds import derive_seed


def greet(run: SiteRun) -> None:
    """Check that the site could join, and tell its operator what was noticed in its files."""
    for note in run.own_task.notes:
        log(f"Note: {note}")
    check(run)


def check(run: SiteRun) -> None:
    """Raise if the site could not join. No check uses its size, which has no noise yet."""
    config, task = run.config, run.worker.task
    if run.has_joined:
        if _meaning(run.agreed_config) != _meaning(run.asked):
            raise Declined("It joined a run of this id on other terms.")
        run.site_ledger.check_room()
    else:
        _check_cost(run, least_cost(run.id, config, run.site.id))
    if run.strategy.spec.tunes_generator:
        check_language_model(task, config)
    elif run.strategy.spec.trains_clients:
        check_model(config.clients.models[0].name, task, config, config.clients, False)
    for place in run.worker.embedder_places.values():
        check_embedder(place, config.data.max_length)
    if run.opens_global_model:
        check_model(config.server.model, task, config, config.server, False)
    if not run.joined_under_release:
        _check_digests(run)
    if not run.has_joined:
        _check_language(run)
        _check_earlier_run(run)
    if run.privacy and not run.has_joined:
        _check_persons(run)
    if run.privacy and not (run.site.public_start or run.has_joined):
        _check_provenance(run)


def estimate_cost(run: SiteRun) -> Reservation:
    """What joining would cost at the true size. The result must not leave the site."""
    check(run)
    return _affordable_cost(run)


def join(run: SiteRun) -> Record:
    check(run)
    if not run.has_joined:
        _reserve(run)
    cost = next(own for own in run.site_ledger.reservations() if own.run == run.id)
    return {
        "examples": 1 if run.strategy.spec.is_client_level_dp else run.size,
        "model": run.shown(run.model.name),
        "reserved": cost.shared_epsilon or cost.epsilon,
        "sets_own_model_aside": bool(run.site.model and run.site.model != run.model.name),
    }


def _check_digests(run: SiteRun) -> None:
    """Weights and sums of embeddings mean nothing beside those of another model."""
    names = shared_models(run.asked, run.site.id)
    for name, digest in run.terms.get("digests", {}).items():
        if name in names:
            place = run.site.copy_of(name)
            if digest_of(place, run.site.state_folder / "digests") != digest:
                raise Misconfigured(
                    f"Its copy of the model {Path(name).name!r} differs from the server's in "
                    "weights, config or tokenizer. Give both the same revision.",
                    f"Its copy is {place}.",
                )


def _check_language(run: SiteRun) -> None:
    """The server learns that a model is unfit, but no figure, and not which model.

    Crafted tokenizers could probe the texts with that answer, so in a private run it is given
    only for the site's own copies of models. No term changes the sample or the threshold.
    """
    shared, own = run.models()
    for coverage in poor_coverages(shared + own, run.own_task.train.texts):
        if coverage.is_unreadable and (Path(coverage.model).is_absolute() or not run.privacy):
            raise Misconfigured(
                "A model of the run cannot read its texts. Choose one that knows their "
                f"language, such as {MULTILINGUAL_EMBEDDER}.",
                f"{coverage}.",
            )
        log(f"Note: {coverage}.")


def _check_provenance(run: SiteRun) -> None:
    """The server counts the ε of the models that it names, but a limit cannot rely on that."""
    names, own = run.models()
    paid = {cost.run for cost in run.site_ledger.reservations() if cost.epsilon}
    unpaid = [earlier for earlier in earlier_runs(names + own) if earlier["run"] not in paid]
    unknown = earlier_runs(own) if run.model.name == run.site.model else []
    if found := [r for r in unknown + unpaid * run.site.has_limit if not r["task"]]:
        raise Declined(
            "A model that it would start from may have learnt from its rows, beyond this ε.",
            f"If {found[0]['model']} has seen none of them, set public-start = true here.",
        )


def _check_persons(run: SiteRun) -> None:
    """The server adds the earlier runs' ε to this one's, but does not know the site's columns."""
    shared, own = run.models()
    earlier = [record["run"] for record in earlier_runs(shared + own)]
    earlier += [run.earlier.path.name] if run.earlier else []
    columns = run.site_ledger.of_other_persons()
    if found := [columns[id] for id in earlier if id in columns]:
        raise Declined(
            "The run builds on one in which the site told its persons apart in another way.",
            f"That run's ε holds per {found[0]!r} alone; restore that unit-column.",
        )


def _check_earlier_run(run: SiteRun) -> None:
    """An extension starts from the site's own earlier model, and so tells what that has learnt."""
    if not (run.earlier and run.earlier.model(run.site.id).is_dir()):
        return
    if run.earlier.read_result()["clients"][0]["model"] != run.shown(run.model.name):
        raise Misconfigured("It had another model in the run that this one extends.")
    if run.site.needs_privacy and run.privacy:
        cost = next(r for r in run.site_ledger.reservations() if r.run == run.earlier.path.name)
        if not cost.epsilon or cost.unit != run.privacy.unit:
            raise Declined("The run that this one extends did not protect its rows in this way.")
        check_guarantee(run.site, cost)


def _reserve(run: SiteRun) -> None:
    privacy, paid = run.config.dp_guarantee if run.privacy else None, list[Phase]()
    if privacy and releases_size(run.config):
        seed = derive_seed(run.config.seed, run.site.id, "size")
        size, paid = noisy_size(run.worker.dataset.units[run.site.id], privacy, seed)
        run.take_size(run.worker, size)
    try:
        cost = _affordable_cost(run)
    except (Declined, InputError):
        if paid:  # the refusal reveals something of the noisy size
            run.site_ledger.reserve(size_cost(run.config, paid))
        raise
    # In this order, so that no reservation lacks a ledger, and no ledger its terms.
    content = {"format": FORMAT, **run.agreement(run.worker), "terms": run.terms}
    with durably(run.folder.path / AGREEMENT) as draft:
        draft.write_text(json.dumps(content), encoding="utf-8")
    if privacy:
        remove(run.ledger.file)  # left by a kill before the reservation, so nothing was sent
        limit = cost.shared_epsilon or cost.epsilon or privacy.epsilon
        run.ledger.open(replace(terms_of(privacy, privacy.unit), limit=limit), run.id, paid)
    run.site_ledger.reserve(cost)


def _affordable_cost(run: SiteRun) -> Reservation:
    if run.privacy and run.privacy.delta * run.size >= 1:
        raise Declined("The run's δ is not below one over its size; lower privacy.delta.")
    _check_cost(run, cost := cost_of(run.id, run.config, run.site.id, run.size))
    return cost


def _check_cost(run: SiteRun, cost: Reservation) -> None:
    check_guarantee(run.site, cost)
    run.site_ledger.check_room(cost)


def _meaning(config: Config) -> Record:
    """Terms that an earlier release wrote lack the later keys, which have their defaults."""
    return with_strategy_settings(settled(config)).as_table()

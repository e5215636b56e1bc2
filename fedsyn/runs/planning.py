"""Making a run's plan, which decides or refuses all that can be before any training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedsyn.config.schema import ClientsConfig, Config
from fedsyn.config.tables import dotted, spell
from fedsyn.config.validate import validate
from fedsyn.data.federated import FederatedDataset
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.runs.budgets import reads_rows, releases_size
from fedsyn.runs.checks import (
    check_folders,
    check_frozen_a,
    check_head,
    check_language,
    check_models,
    check_problem,
    check_task,
)
from fedsyn.runs.extending import Extension, after_earlier_run
from fedsyn.runs.federation import check_federation, without_rows
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.provenance import EXTENDED, inheriting_epsilon
from fedsyn.runs.safeguards import check_new_run, check_public_inputs, check_rows
from fedsyn.runs.tracking import check_trackers
from fedsyn.runs.tuned_generator import borrowed_generator, with_generator_of
from fedsyn.runs.unseen import check_initial_models
from fedsyn.runtime.placement import Placement
from fedsyn.strategy import find_strategy, strategy_settings, with_strategy_settings


def make_plan(config: Config, deployed: bool = False, begun: RunFolder | None = None) -> Plan:
    """Draft a plan and check that it can run here. `begun` is the folder of a resumed run."""
    plan = draft_plan(config, deployed, begun)
    plan.check_ready()
    return plan


def draft_plan(config: Config, deployed: bool = False, begun: RunFolder | None = None) -> Plan:
    if begun:
        from fedsyn.runs.defaults import as_begun

        config = as_begun(config, begun.read_config())
    settings = strategy_settings(config.strategy)
    placement = Placement.of(config)
    check_folders(config)
    check_trackers(config.tracking)
    chosen = find_strategy(config.strategy.name)
    written, config = config, chosen.configure(config, settings)
    overridden = tuple(_overridden(written, config))
    config = after_earlier_run(config)
    check_head(config, chosen.spec)
    check_problem(config, chosen.spec)
    if chosen.spec.is_centralized or deployed:
        partition = config.partition.model_copy(update={"column": None})
        config = config.model_copy(update={"partition": partition})
    if not config.partition.column:  # else the rows say how many clients there are
        check_federation(config, deployed)
    if not begun:
        check_new_run(config)
    check_public_inputs(config)
    config, dataset = without_rows(config) if deployed else (config, FederatedDataset.of(config))
    task = dataset.task
    if task.holders:
        config = chosen.configure(_with_clients(config, len(dataset.rows)), settings)
        check_federation(config, deployed)
    check_task(config, task)
    stored = begun.read_config().prompt if begun else None
    is_prompted = chosen.spec.uses_generator and not task.format
    prompt = complete_prompt(config.prompt, task, stored, is_prompted)
    prompts = Prompts.of(prompt, task.label_names, len(task.text_columns))
    prompts = replace(prompts, continues_texts=chosen.spec.generator == "continuing")
    if tuned := borrowed_generator(config, chosen.spec, task):
        config, prompts = with_generator_of(config, tuned), tuned.prompts(task.label_names)
    plan = Plan(
        config=with_strategy_settings(config).model_copy(update={"prompt": prompt}),
        strategy=chosen,
        settings=settings,
        placement=placement,
        dataset=dataset,
        prompts=prompts,
        deployed=deployed,
        overridden=overridden,
        tuned=tuned,
    )
    missing_requirements = tuple(check_models(plan))
    plan = replace(plan, extension=Extension.of(plan))
    if not begun:
        check_language(plan)
        check_frozen_a(plan)
        check_initial_models(config, task, plan.models)
    from fedsyn.runs.defaults import with_threads

    threaded = with_threads(plan.config, chosen.spec.trains_clients, deployed)
    plan = replace(plan, config=threaded, missing_requirements=missing_requirements)
    if placement.vllm_gpus:
        from fedsyn.runs.memory import with_vllm_share

        plan = replace(plan, placement=with_vllm_share(plan))
    has_sizes = releases_size(config) and not deployed
    if begun:
        return with_sizes(plan, begun.read_sizes() if has_sizes else None)
    is_apart = plan.extension and not plan.extension.reads_rows_again
    earlier = [run for run in plan.earlier_runs if not (is_apart and run.get(EXTENDED))]
    config = inheriting_epsilon(plan.config, earlier, deployed)
    plan = replace(plan, config=config, awaits_sizes=has_sizes)
    complete = foreseen(plan) if plan.awaits_sizes else with_sizes(plan, None)
    check_rows(complete.config, complete.dataset)
    return _without_sizes(plan) if plan.awaits_sizes else complete


def with_sizes(plan: Plan, released: Sequence[int] | None) -> Plan:
    """Complete the plan with the noisy sizes, if clients release any."""
    dataset = plan.dataset.with_sizes(plan.config, released) if released else plan.dataset
    plan = replace(plan, dataset=dataset, awaits_sizes=False)
    is_unread = plan.config.partitions_by_hash and not reads_rows(plan.config)
    if plan.spec.is_client_level_dp or is_unread:
        plan = _without_sizes(plan)
    plan = replace(plan, config=_with_defaults(plan))
    _check_budgets(plan)
    return plan


def foreseen(plan: Plan) -> Plan:
    """Complete the plan with exact sizes, to show to the data holder. It is never run."""
    exact = [max(units, 1) for units in plan.dataset.units]
    return with_sizes(plan, exact) if plan.awaits_sizes else plan


def _without_sizes(plan: Plan) -> Plan:
    if plan.deployed:
        return plan
    return replace(plan, dataset=replace(plan.dataset, sizes=[1] * len(plan.partition)))


def _with_defaults(plan: Plan) -> Config:
    from fedsyn.runs import defaults

    spec, config = plan.spec, plan.config
    if not plan.deployed:
        config = defaults.with_delta(config, sum(plan.dataset.sizes))
    trains = spec.uses_clients and spec.trains_clients
    if trains and not (plan.task.format or spec.tunes_generator):
        # A simulation of sites knows no more than their server would, and so gives its numbers.
        at_sites, classes = plan.deployed or config.data.sites, len(plan.task.label_names)
        local_models = plan.classifiers if spec.sends_weights or not at_sites else []
        sizes = [] if at_sites or spec.is_client_level_dp else plan.dataset.sizes
        private = bool(config.dp_noise) and not spec.is_client_level_dp
        config = defaults.with_training(config, sizes, classes, local_models, private)
    if spec.tunes_generator:
        config = defaults.with_generator_training(config)
    if spec.uses_global_model and not (plan.task.format or plan.has_head):
        config = defaults.with_server_rate(config)
    return defaults.settled(config)


def _check_budgets(plan: Plan) -> None:
    plan.client_level_phase()
    for client in plan.extreme_clients:
        plan.budget(client)


def _overridden(written: Config, configured: Config) -> Iterator[str]:
    """Yield a note for each value, other than a default, that `Strategy.configure` has changed."""
    values = written.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    # Where a key has a value for each fine-tuning method, the user has written the new one too.
    tables = {"clients": written.clients, "server": written.server}
    single = dict(dotted(values | {name: t.table_for(t.tuning) for name, t in tables.items()}))
    used = dict(dotted(configured.as_table()))
    for key, value in dotted(values):
        if key in single and value is not None and used.get(key) != value:
            action = f"uses {spell(used[key])} instead" if key in used else "leaves it unset"
            yield f"The config has {key} = {spell(value)}, but {written.strategy.name} {action}."


def _with_clients(config: Config, count: int) -> Config:
    clients = validate(ClientsConfig, config.clients.as_table() | {"count": count}, "clients.")
    return config.model_copy(update={"clients": clients})

"""`fedsyn site check` and `fedsyn site status`, whose output stays at the site."""

from collections import Counter
from pathlib import Path
from uuid import uuid4

from fedsyn.client.site_ledger import SiteLedger
from fedsyn.client.site_settings import SiteSettings
from fedsyn.config.schema import Config, DataConfig
from fedsyn.deployment.starting import check_credentials
from fedsyn.runs.folder import Record
from fedsyn.runs.summary import plain_table
from fedsyn.utils.errors import Declined, InputError, printable


def check_site(folder: Path, run: Config | None) -> str:
    """Check the site's settings and files and, given a `run`, whether it would join that run."""
    from fedsyn.client.site_rows import check_held_out
    from fedsyn.data.tasks import labels_in, read_text_task
    from fedsyn.models.pretrained import check_classifier
    from fedsyn.runtime.devices import Compute

    site = SiteSettings.read(folder)
    check_credentials(site, folder)
    site.check_complete()
    facts = status(site)
    files = [file for file in (site.data, site.test) if file]
    own = site.data_for(DataConfig.model_construct(problem=site.problem))
    if site.problem != "regression" and not own.labels:
        own = own.model_copy(update={"labels": (run and run.data.labels) or labels_in(files, own)})
    task = read_text_task(own, site.unit_column)
    names = task.label_names
    counts = +Counter(dict(zip(names, task.train.label_counts(len(names)), strict=True)))
    if site.has_limit or (run and run.dp_guarantee):
        check_held_out(site, task)
    if site.models and not site.models.is_dir():
        raise InputError(f"site.models is {site.models}, which is not a folder; create it.")
    if site.model:
        is_folder = Path(site.model).is_absolute()
        check_classifier(site.model if is_folder else site.copy_of(site.model), max_length=8)
    code = "its own installation" if site.own_code else "whatever is submitted to the server"
    lines = [
        f"Site {site.id}, of {site.server}, on {Compute.choose(site.device).name}",
        f"Data      {len(task.train):,} rows"
        + (f" and {len(task.test):,} held out" if task.tests else ""),
        f"Labels    {', '.join(f'{name} {count:,}' for name, count in counts.most_common(20))}",
        f"Budget    {_budget_in_words(facts)}",
        f"Code      {code}",
        f"Joins     {'only private runs' if site.needs_privacy else 'runs without privacy too'}",
        *(f"Note      {note}" for note in task.notes),
        *([f"Run       {_verdict(site, run)}"] if run else []),
    ]
    return "\n".join(map(printable, lines))


def status(site: SiteSettings) -> Record:
    ledger = SiteLedger(site)
    try:
        reservations, spent, left = ledger.reservations(), ledger.spent(), ledger.remaining()
    except Declined as error:
        raise InputError(str(error)) from None
    return {
        "unit": site.unit,
        "limit": _pair((site.max_epsilon, site.max_delta) if site.has_limit else None),
        "reserved": _pair(spent and (float(spent[0]), float(spent[1]))),
        "remaining": _pair(left and (max(left[0], 0.0), max(left[1], 0.0))),
        "runs": [vars(r) | {"folder": str(ledger.folder / "runs" / r.run)} for r in reservations],
        "releases": [{k: v for k, v in r.items() if k != "format"} for r in ledger.releases()],
    }


def describe(facts: Record) -> str:
    runs = [
        [run["time"], run["strategy"], run["folder"]]
        + [f"{run[key]:g}" if run[key] else "unbounded" for key in ("epsilon", "delta")]
        + [f"{run['shared_epsilon']:g}" if run["shared_epsilon"] else ""]
        for run in facts["runs"]
    ]
    releases = [
        [
            r["time"],
            r["run"] or "",
            r["kind"],
            str(r.get("round", "")),
            f"{r['bytes']:,}",
            _spent(r),
        ]
        for r in facts["releases"]
    ]
    verdicts = [
        printable(
            f"{r['time']}  {r['run']}  {r.get('strategy', '')}  {r['verdict']}: {r['reason']}"
        )
        for r in facts["releases"]
        if "verdict" in r
    ]
    header = ["joined", "strategy", "folder", "ε", "δ", "ε with shared noise"]
    joined = plain_table(header, runs, left=3)
    sent = plain_table(["sent", "run", "kind", "round", "bytes", "run's ε so far"], releases, 3)
    parts = [f"Budget: {_budget_in_words(facts)}", "\n".join(verdicts), joined, sent]
    return "\n\n".join(filter(None, parts))


def _spent(release: Record) -> str:
    own = f" ({release['spent_by_own_noise']:g} alone)" if "spent_by_own_noise" in release else ""
    return f"{release['spent']:g}{own}" if "spent" in release else ""


def _verdict(site: SiteSettings, config: Config) -> str:
    from fedsyn.client.site_joining import estimate_cost
    from fedsyn.client.site_run import SiteRun
    from fedsyn.runs.federation import check_federation, terms_for_sites, without_rows
    from fedsyn.strategy import find_strategy, strategy_settings

    settings = strategy_settings(config.strategy)
    config = find_strategy(config.strategy.name).configure(config, settings)
    check_federation(config, deployed=True)
    if site.id >= config.clients.count:
        raise InputError(
            f"The run's clients.count, {config.clients.count}, leaves out site {site.id}."
        )
    if config.data.labels:  # the server's test file is not here
        data = config.data.model_copy(update={"test": None, "name": None})
        config = config.model_copy(update={"data": data})
    config, dataset = without_rows(config)
    try:
        cost = estimate_cost(SiteRun(site, uuid4().hex, terms_for_sites(config, dataset.task)))
    except Declined as refusal:
        raise InputError(f"The site would decline this run. {refusal}") from None
    if cost.epsilon is None:
        return "it would join, without a guarantee of its own"
    shared = f" ({cost.shared_epsilon:g} with shared noise)" if cost.shared_epsilon else ""
    return f"it would join, and set aside ε = {cost.epsilon:g}{shared} and δ = {cost.delta:g}"


def _pair(figures: tuple[float | None, float | None] | None) -> Record | None:
    return dict(zip(("epsilon", "delta"), figures, strict=True)) if figures else None


def _budget_in_words(facts: Record) -> str:
    def words(pair: Record) -> str:
        return f"ε = {pair['epsilon']:g} and δ = {pair['delta']:g}"

    reserved = facts["reserved"]
    spent = f"{words(reserved)} set aside" if reserved else "a run gave no guarantee"
    left = f"{words(facts['remaining'])} left" if facts["limit"] else "no limit"
    return f"{left}; {spent}, per {facts['unit']}"

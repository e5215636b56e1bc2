"""A run at a site: on the server's terms, with the site's own rows, models and folder."""

import json
import traceback
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedsyn.client.site_costs import cost_of, least_cost, size_cost
from fedsyn.client.site_ledger import Reservation, SiteLedger
from fedsyn.client.site_rules import check_new_run, check_rules
from fedsyn.client.site_settings import SiteSettings
from fedsyn.client.worker import Worker
from fedsyn.config.migration import migrated
from fedsyn.config.schema import ClientModel, Config
from fedsyn.config.validate import validate
from fedsyn.data.examples import Examples, Task
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.labels import label_ids, label_key
from fedsyn.data.overlap import BY_CHANCE, share_in_common
from fedsyn.data.tasks import read_text_task
from fedsyn.models.building import check_model, new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.models.coverage import MULTILINGUAL_EMBEDDER, poor_coverages
from fedsyn.models.embedder import check_embedder
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import terms_of
from fedsyn.privacy.ledger import Ledger
from fedsyn.privacy.sizes import noisy_size
from fedsyn.protocol.messages import Payload
from fedsyn.runs.budgets import releases_size
from fedsyn.runs.cards import score_table, write_card
from fedsyn.runs.defaults import settled
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import earlier_runs, mark_models
from fedsyn.runtime.devices import torch_threads
from fedsyn.runtime.placement import usable_threads
from fedsyn.strategy import find_strategy, with_strategy_settings
from fedsyn.training.evaluator import Evaluator
from fedsyn.utils.errors import Declined, InputError, Misconfigured, listing
from fedsyn.utils.files import durably, flush, read_versioned, remove
from fedsyn.utils.seeds import derive_seed

FORMAT = 2  # in 1, the size was exact
AGREEMENT = "agreement.json"


class SiteRun:
    def __init__(self, site: SiteSettings, run: str, terms: Record | None = None) -> None:
        """Without `terms`, use those that were stored when the site joined."""
        self.site, self.run, self.site_ledger = site, run, SiteLedger(site)
        self.folder = RunFolder(site.state_folder / "runs" / run)
        self.ledger = Ledger(self.folder.ledger(site.id))
        self.agreed: Record | None = None
        if (self.folder.path / AGREEMENT).exists() or self.site_ledger.has_reserved(run):
            self.agreed = read_versioned(self.folder.path / AGREEMENT, FORMAT, "a run's folder")
        self.terms: Record = terms or (self.agreed or {})["terms"]
        self.asked = _config_in(self.terms, is_stored=terms is None)
        check_rules(site, self.asked)
        if not self.site_ledger.has_reserved(run):
            check_new_run(site, self.asked)
        self.strategy = find_strategy(self.asked.strategy.name)
        self.privacy = None if self.strategy.spec.is_client_level_dp else self.asked.dp_guarantee

    @cached_property
    def model(self) -> ClientModel:
        """The site's own model if it names one, unless the strategy averages weights."""
        clients, own = self.asked.clients, self.site.model
        if not own or self.strategy.spec.sends_weights:
            return clients.model_of(self.site.id)
        return next((m for m in clients.models if m.name == own), ClientModel(name=own))

    @property
    def opens_global_model(self) -> bool:
        return self.strategy.spec.uses_global_model or self.asked.server.head == "ridge"

    @cached_property
    def config(self) -> Config:
        site, asked, name = self.site, self.asked, self.model.name
        is_own_folder = name == site.model and Path(name).is_absolute()
        is_settled = is_own_folder or not self.strategy.spec.trains_clients
        model = self.model.model_copy(update={"name": name if is_settled else site.copy_of(name)})
        threads = site.threads or min(asked.clients.threads, usable_threads())
        clients = {"models": [model], "threads": threads, "state_folder": None}
        privacy = asked.privacy and asked.privacy.model_copy(
            update={
                "unit_column": asked.privacy.unit_column and site.unit_column,
                "public_size": site.public_size or asked.privacy.public_size,
            }
        )
        server = {"model": site.copy_of(asked.server.model)} if self.opens_global_model else {}
        return Config(
            **{key: getattr(asked, key) for key in ("seed", "rounds", "precision", "strategy")},
            device=site.device,
            data=site.data_for(asked.data),
            clients=asked.clients.model_copy(update=clients),
            server=asked.server.model_copy(update=server),
            privacy=privacy,
            federation=asked.federation,
        )

    @cached_property
    def own_task(self) -> Task:
        """Read the site's training and test rows. The details of an error stay in its own log."""
        if self.terms["columns"] != len(self.site.text_columns):
            raise Misconfigured(
                f"The run reads {self.terms['columns']} text column(s); set text-pair to fit."
            )
        config = self.config
        unit_column = config.privacy.unit_column if config.privacy else None
        try:
            task = read_text_task(config.data, unit_column, private=config.partitions_by_hash)
            if self.privacy and not self.site_ledger.has_reserved(self.run):
                check_held_out(self.site, task)
        except Exception:
            traceback.print_exc()
            raise Misconfigured(
                "Its data or test file is missing or malformed, or has a label that the run lacks. "
                "The site's own log says what is wrong, as does `fedsyn site check` there."
            ) from None
        return _relabelled(task, self.asked.data.public_labels or [])

    @cached_property
    def worker(self) -> Worker:
        tests = {
            suffix: Examples(list(map(tuple, texts)), np.array(labels))
            for suffix, (texts, labels) in self.terms.get("tests", {}).items()
        }
        task, clients = replace(self.own_task, tests=tests), range(self.asked.clients.count)
        rows = [np.arange(len(task.train) if id == self.site.id else 0) for id in clients]
        dataset = FederatedDataset.partitioned(self.config, task, rows)
        worker = Worker(self.run, self.folder, self.config, dataset, self.site.copy_of)
        if self.agreed and self.site_ledger.has_reserved(self.run):
            if self.agreed.get("has noisy size"):
                self._take_size(worker, self.agreed["size"])
            now = self._agreement(worker)
            if changed := [key for key in now if self.agreed.get(key, False) != now[key]]:
                raise Misconfigured(
                    f"Its {changed[0]} changed since it joined the run. Restore it."
                )
        return worker

    @property
    def size(self) -> int:
        return self.worker.dataset.sizes[self.site.id]

    def check(self) -> None:
        """Raise if the site could not join. No check uses its size, which has no noise yet."""
        config, task = self.config, self.worker.task
        if self.site_ledger.has_reserved(self.run):
            stored = _config_in((self.agreed or {})["terms"], is_stored=True)
            if _meaning(stored) != _meaning(self.asked):
                raise Declined("It joined a run of this id on other terms.")
            self.site_ledger.check_room()
        else:
            self.site_ledger.check_room(least_cost(self.run, config, self.site.id))
        if self.strategy.spec.trains_clients:
            check_model(config.clients.models[0].name, task, config, config.clients, False)
        for place in self.worker.embedder_places.values():
            check_embedder(place, config.data.max_length)
        if self.opens_global_model:
            check_model(config.server.model, task, config, config.server, False)
        if not self.site_ledger.has_reserved(self.run):
            self._check_language()
        if self.privacy and not (self.site.public_start or self.site_ledger.has_reserved(self.run)):
            self._check_provenance()

    def estimate_cost(self) -> Reservation:
        """What joining would cost at the true size. The result must not leave the site."""
        self.check()
        return self._affordable_cost()

    def join(self) -> Record:
        self.check()
        if not self.site_ledger.has_reserved(self.run):
            self._reserve()
        cost = next(own for own in self.site_ledger.reservations() if own.run == self.run)
        return {
            "examples": 1 if self.strategy.spec.is_client_level_dp else self.size,
            "model": self._shown(self.model.name),
            "reserved": cost.shared_epsilon or cost.epsilon,
            "sets_own_model_aside": bool(self.site.model and self.site.model != self.model.name),
        }

    def finish(self, version: str, outcome: Payload) -> Record:
        """Save both models, and return their scores on the site's held-out rows."""
        if self.folder.status() != "completed":
            with torch_threads(self.config.clients.threads):
                self._save(version, outcome)
        remove(self.folder.working_states(self.config, self.run))
        return self.folder.read_result()["held_out"]

    def _models(self) -> tuple[list[str], list[str]]:
        """Return where the run's shared models are at this site, and its own if it trains one."""
        config, shared = self.config, [*self.worker.embedder_places.values()]
        shared += [config.server.model] * self.opens_global_model
        return shared, [config.clients.models[0].name] * self.strategy.spec.trains_clients

    def _check_language(self) -> None:
        """The server learns that a model is unfit, but no figure, and not which model.

        A site with a limit opens only the models in its own folder, and no term of a run changes
        the sample or the threshold. So asking again, or with a crafted tokenizer, tells no more.
        """
        shared, own = self._models()
        for coverage in poor_coverages(shared + own, self.own_task.train.texts):
            if coverage.is_unreadable:
                raise Misconfigured(
                    "A model of the run cannot read its texts. Choose one that knows their "
                    f"language, such as {MULTILINGUAL_EMBEDDER}.",
                    f"{coverage}.",
                )

    def _check_provenance(self) -> None:
        """The server counts the ε of the models that it names, but a limit cannot rely on that."""
        names, own = self._models()
        paid = {run.run for run in self.site_ledger.reservations() if run.epsilon}
        unpaid = [run for run in earlier_runs(names + own) if run["run"] not in paid]
        unknown = earlier_runs(own) if self.model.name == self.site.model else []
        if found := [run for run in unknown + unpaid * self.site.has_limit if not run["task"]]:
            raise Declined(
                "A model that it would start from may have learnt from its rows, beyond this ε.",
                f"If {found[0]['model']} has seen none of them, set public-start = true here.",
            )

    def _reserve(self) -> None:
        privacy, paid = self.config.dp_guarantee if self.privacy else None, list[Phase]()
        if privacy and releases_size(self.config):
            seed = derive_seed(self.config.seed, self.site.id, "size")
            size, paid = noisy_size(self.worker.dataset.units[self.site.id], privacy, seed)
            self._take_size(self.worker, size)
        try:
            cost = self._affordable_cost()
        except (Declined, InputError):
            if paid:  # the refusal reveals something of the noisy size
                self.site_ledger.reserve(size_cost(self.config, paid))
            raise
        # In this order, so that no reservation lacks a ledger, and no ledger its terms.
        content = {"format": FORMAT, **self._agreement(self.worker), "terms": self.terms}
        with durably(self.folder.path / AGREEMENT) as draft:
            draft.write_text(json.dumps(content), encoding="utf-8")
        if privacy:
            remove(self.ledger.file)  # left by a kill before the reservation, so nothing was sent
            limit = cost.shared_epsilon or cost.epsilon or privacy.epsilon
            self.ledger.open(replace(terms_of(privacy, privacy.unit), limit=limit), self.run, paid)
        self.site_ledger.reserve(cost)

    def _affordable_cost(self) -> Reservation:
        if self.privacy and self.privacy.delta * self.size >= 1:
            raise Declined("The run's δ is not below one over its size; lower privacy.delta.")
        self.site_ledger.check_room(cost := cost_of(self.run, self.config, self.site.id, self.size))
        return cost

    def _save(self, version: str, outcome: Payload) -> None:
        config, id, worker = self.config, self.site.id, self.worker
        is_listed = not self.strategy.spec.is_client_level_dp
        own = {"id": id, "model": self._shown(self.model.name), "examples": self.size}
        own |= {"epsilon": self.ledger.epsilon() if self.privacy else None}
        own_noise = self.privacy and self.ledger.own_noise_epsilon()
        own |= {"epsilon_own_noise": own_noise} if own_noise else {}
        guarantee = ("epsilon", "delta", "privacy_unit", "privacy")
        result: Record = {
            "status": "completed",
            "run_id": self.run,
            "strategy": config.strategy.name,
            "rounds": config.rounds,
            "site": id,
            **{key: outcome.values.get(key) for key in guarantee},
            "global_model": self._shown(self.asked.server.model) if outcome.tensors else None,
            "clients": [own] if is_listed else [],
            "data": {
                "problem": worker.task.problem,
                "labels": worker.task.label_names,
                "text_columns": self.site.text_columns,
            },
            "held_out": {},
        }
        if outcome.tensors:
            name, task = config.server.model, worker.task
            model = new_classifier(name, task, config, config.server, worker.compute)
            model.load_trained(outcome.tensors)
            self._keep("global", model, self.folder.model(), result)
        if is_listed and self.strategy.spec.trains_clients:
            self._keep("own", worker.classifier(id, version), self.folder.model(id), result)
        if runs := outcome.values.get("runs"):
            mark_models(self.folder, runs)
        self.folder.write_result(result)
        for file in self.folder.path.glob("**/model/*.safetensors"):
            flush(file)

    def _keep(self, whose: str, model: Classifier, folder: Path, result: Record) -> None:
        model.save(folder)
        scores = []
        if self.own_task.tests:
            result["held_out"][whose] = own = Evaluator(self.own_task.tests, model)(model)
            scores = ["\n## Scores\n", "On this site's own test rows.\n", *score_table(own)]
        client = None if whose == "global" else self.site.id
        write_card(folder, client, result, scores, self.config.data)

    def _agreement(self, worker: Worker) -> Record:
        return {
            "data file": worker.task.train.fingerprint(),
            "size": worker.dataset.sizes[self.site.id],
            "model": self.model.name,
            "has noisy size": releases_size(self.config),
        }

    def _take_size(self, worker: Worker, size: int) -> None:
        sizes = [size * (id == self.site.id) for id in range(len(worker.dataset.sizes))]
        worker.dataset = replace(worker.dataset, sizes=sizes)

    def _shown(self, name: str) -> str:
        """The server need not learn the site's paths."""
        return Path(name).name if name == self.site.model and Path(name).is_absolute() else name


def check_held_out(site: SiteSettings, task: Task) -> None:
    is_released = site.release_scores and task.tests
    if is_released and share_in_common(task.train.texts, task.test.texts) > BY_CHANCE:
        raise InputError(
            "ε does not cover released scores, and many rows of site.test are also in site.data. "
            "Remove them from one of the two, or leave out release-scores."
        )


def _config_in(terms: Record, is_stored: bool) -> Config:
    config = validate(Config, terms["config"])
    return migrated(config) if is_stored else config


def _meaning(config: Config) -> Record:
    """Terms that an earlier release wrote lack the later keys, which have their defaults."""
    return with_strategy_settings(settled(config)).as_table()


def _relabelled(task: Task, names: list[str]) -> Task:
    """Map the site's declared labels to the run's, whichever of them occur in its rows."""
    if task.bounds:
        return replace(task, label_names=names)
    known = label_ids(names, by_number=True)
    if foreign := [name for name in task.label_names if label_key(name) not in known]:
        raise Misconfigured("It lists labels that the run lacks.", f"They are {listing(foreign)}.")
    ids = np.array([known[label_key(name)] for name in task.label_names], dtype=np.int64)

    def mapped(rows: Examples) -> Examples:
        if task.problem == "single-label":
            return replace(rows, labels=ids[rows.labels])
        return replace(rows, labels=rows.labels @ np.eye(len(names), dtype=bool)[ids])

    tests = {suffix: mapped(own) for suffix, own in task.tests.items()}
    return replace(task, label_names=names, train=mapped(task.train), tests=tests)

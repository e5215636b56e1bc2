"""A run at a site: on the server's terms, with the site's own rows, models and folder."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedsyn.client.site_ledger import SiteLedger
from fedsyn.client.site_rows import read_rows
from fedsyn.client.site_rules import check_new_run, check_rules
from fedsyn.client.site_settings import SiteSettings
from fedsyn.client.worker import Worker
from fedsyn.config.migration import migrated
from fedsyn.config.schema import ClientModel, Config, EvaluationConfig, MembershipConfig
from fedsyn.config.validate import validate
from fedsyn.data.examples import Examples, Task
from fedsyn.data.federated import FederatedDataset
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import releases_size
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runtime.placement import usable_threads
from fedsyn.strategy import find_strategy
from fedsyn.utils.errors import Misconfigured
from fedsyn.utils.files import read_versioned

FORMAT = 2  # in 1, the size was exact, and a run without privacy needed no opt-in
AGREEMENT = "agreement.json"


class SiteRun:
    def __init__(self, site: SiteSettings, run: str, terms: Record | None = None) -> None:
        """Without `terms`, use those that were stored when the site joined."""
        self.site, self.id, self.site_ledger = site, run, SiteLedger(site)
        self.folder = RunFolder(site.state_folder / "runs" / run)
        self.ledger = Ledger(self.folder.ledger(site.id))
        self.agreed: Record | None = None
        if (self.folder.path / AGREEMENT).exists() or self.has_joined:
            self.agreed = read_versioned(self.folder.path / AGREEMENT, FORMAT, "a run's folder")
        self.terms: Record = terms or (self.agreed or {})["terms"]
        self.asked = _config_in(self.terms, is_stored=terms is None)
        if (
            self.joined_under_release
            and self.agreed_config.strategy.name == self.asked.strategy.name
        ):
            site = site.model_copy(update={"allow_non_private": True, "own_code": False})
        check_rules(site, self.asked)
        if not self.has_joined:
            check_new_run(site, self.asked)
        self.strategy = find_strategy(self.asked.strategy.name)
        self.privacy = None if self.strategy.spec.is_client_level_dp else self.asked.dp_guarantee

    @property
    def has_joined(self) -> bool:
        return self.site_ledger.has_reserved(self.id)

    @property
    def joined_under_release(self) -> bool:
        """Such a run goes on under the first release's defaults, by which the site joined it."""
        return bool(self.agreed and self.agreed["format"] == 1 and self.has_joined)

    @property
    def agreed_config(self) -> Config:
        return _config_in((self.agreed or {})["terms"], is_stored=True)

    @property
    def earlier(self) -> RunFolder | None:
        """The site's folder for the run that this one extends. A newcomer has nothing in it."""
        if (run := self.terms.get("extends")) is None:
            return None
        if not re.fullmatch("[0-9a-f]{32}", run):
            raise Misconfigured("The run that it is asked to extend has no valid id.")
        return RunFolder(self.folder.path.with_name(run))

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
            generator=asked.generator,
            prompt=asked.prompt,
            privacy=privacy,
            federation=asked.federation,
            membership=MembershipConfig(earlier_run=self.earlier.path if self.earlier else None),
            evaluation=EvaluationConfig() if site.test else asked.evaluation,
        )

    @cached_property
    def own_task(self) -> Task:
        if self.terms["columns"] != len(self.site.text_columns):
            raise Misconfigured(
                f"The run reads {self.terms['columns']} text column(s); set text-pair to fit."
            )
        labels = self.asked.data.public_labels or []
        is_private = bool(self.asked.dp_guarantee and not self.joined_under_release)
        checks_test = bool(self.privacy and not self.has_joined)
        return read_rows(self.site, self.config, labels, checks_test, is_private)

    @cached_property
    def worker(self) -> Worker:
        tests = {
            suffix: Examples(list(map(tuple, texts)), np.array(labels))
            for suffix, (texts, labels) in self.terms.get("tests", {}).items()
        }
        task, clients = replace(self.own_task, tests=tests), range(self.asked.clients.count)
        rows = [np.arange(len(task.train) if id == self.site.id else 0) for id in clients]
        dataset = FederatedDataset.partitioned(self.config, task, rows)
        worker = Worker(self.id, self.folder, self.config, dataset, self.site.copy_of)
        if self.agreed and self.has_joined:
            if self.agreed.get("has noisy size"):
                self.take_size(worker, self.agreed["size"])
            now = self.agreement(worker)
            if changed := [key for key in now if self.agreed.get(key, False) != now[key]]:
                raise Misconfigured(
                    f"Its {changed[0]} changed since it joined the run. Restore it."
                )
        return worker

    @property
    def size(self) -> int:
        return self.worker.dataset.sizes[self.site.id]

    def models(self) -> tuple[list[str], list[str]]:
        """Return where the run's shared models are at this site, and its own if it trains one."""
        config, shared = self.config, [*self.worker.embedder_places.values()]
        shared += [config.server.model] * self.opens_global_model
        return shared, [config.clients.models[0].name] * self.strategy.spec.trains_clients

    def agreement(self, worker: Worker) -> Record:
        return {
            "data file": worker.task.train.fingerprint(),
            "size": worker.dataset.sizes[self.site.id],
            "model": self.model.name,
            "has noisy size": releases_size(self.config),
        }

    def take_size(self, worker: Worker, size: int) -> None:
        sizes = [size * (id == self.site.id) for id in range(len(worker.dataset.sizes))]
        worker.dataset = replace(worker.dataset, sizes=sizes)

    def shown(self, name: str) -> str:
        """The server need not learn the site's paths."""
        return Path(name).name if name == self.site.model and Path(name).is_absolute() else name


def _config_in(terms: Record, is_stored: bool) -> Config:
    config = validate(Config, terms["config"])
    return migrated(config) if is_stored else config

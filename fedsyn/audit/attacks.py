"""`fedsyn audit`: one run with canaries, and an attack on each of its outputs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from fedsyn.audit.bound import auc, epsilon_lower_bound, right_guesses, true_positive_rate
from fedsyn.audit.curve import empirical_epsilon
from fedsyn.audit.extraction import check_secrets, extract
from fedsyn.audit.gradients import gradient_scores, release_scores
from fedsyn.config.schema import AuditConfig, Config
from fedsyn.data.examples import Examples
from fedsyn.launch.engines import Engine, run_plan
from fedsyn.models.building import new_classifier, saved_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase
from fedsyn.report.audit_findings import FORMAT, describe, is_contradicted
from fedsyn.report.export import Report
from fedsyn.runs.budgets import shares_noise
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.identity import changed_settings
from fedsyn.runs.plan import Plan
from fedsyn.runs.planning import make_plan
from fedsyn.runs.resuming import begun_in, folder_for
from fedsyn.strategy import find_strategy
from fedsyn.training.objectives import SquaredError
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.files import write_json
from fedsyn.utils.seeds import derive_seed

STUDENT_EPOCHS = 3
MECHANISM_CANARIES = 10_000
REPEATS = [1, 10, 100]  # as in Yue et al. (2023)


def audit(config: Config, out: Path, engine: Engine, resume: bool = False) -> str:
    clients = config.clients.model_copy(update={"keep_models": True})  # they are attacked too
    begun = begun_in(out) if resume else None
    config = config.model_copy(update={"audit": _settings(config, begun), "clients": clients})
    plan = make_plan(config, begun=begun)
    if plan.strategy.spec.is_client_level_dp or not plan.strategy.spec.uses_clients:
        raise InputError(
            f"Canaries are single rows, and {config.strategy.name} either reads no rows or gives "
            "no guarantee for a single one. Audit another strategy."
        )
    if config.clients.fraction < 1:
        raise InputError("The audited client must be in every round; leave out clients.fraction.")
    if config.generator.from_run or getattr(plan.settings, "last", "classify") != "classify":
        raise InputError("An audit needs all of a run's stages; leave out `first` and `last`.")
    if plan.dataset.canary_set and plan.dataset.canary_set.secrets:
        check_secrets(plan, plan.dataset.canary_set.secrets)
    folder = RunFolder(out.expanduser().resolve())
    has_run = resume and folder.status() == "completed" and not changed_settings(folder, plan)
    if not has_run or folder.audit.exists():
        run_plan(plan, folder := folder_for(plan, out, resume), engine, resume)
    findings = Attack(make_plan(config, begun=folder), folder).findings()
    write_json(folder.audit, findings)
    if plan.config.tracking.report:
        Report([folder.path]).write_page(folder.path)
    if is_contradicted(findings):
        print(describe(findings))
        raise RunError("The audit failed: an attack did better than the run's ε allows.")
    return describe(findings)


def _settings(config: Config, begun: RunFolder | None) -> AuditConfig:
    """A generator is audited with secrets, unless the run has begun without them."""
    settings = config.audit or AuditConfig()
    if settings.repeats is not None or not find_strategy(config.strategy.name).spec.tunes_generator:
        return settings
    stored = begun.read_config().audit if begun else None
    return settings.model_copy(update={"repeats": stored.repeats if stored else REPEATS})


class Attack:
    """Loss-based membership inference. The number of guesses was fixed before the run."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        assert plan.dataset.canary_set and plan.config.audit
        self.plan, self.folder, self.result = plan, folder, folder.read_result()
        self.canary_set, self.settings = plan.dataset.canary_set, plan.config.audit

    def findings(self) -> Record:
        views = [self._on_model(view, what, model) for view, what, model in self._models()]
        # Clients that train nothing show the server their sums alone.
        mechanisms, client = list(self._on_mechanisms()), self.canary_set.client
        views = views + mechanisms if self.plan.strategy.spec.trains_clients else mechanisms + views
        own = next((c for c in self.result["clients"] if c["id"] == client), self.result)
        secrets = self.canary_set.secrets
        return {
            "format": FORMAT,
            "client": client,
            "epsilon": own["epsilon"],
            "delta": self.result["delta"],
            **{k: views[0][k] for k in ("epsilon_lower_bound", "auc", "tpr_at_1_percent_fpr")},
            "canaries": self.settings.canaries,
            "guesses": 2 * self.settings.guesses,
            "highest_possible_bound": self._bound(2 * self.settings.guesses),
            "views": views,
            **({"secrets": extract(self.plan, self.folder, secrets)} if secrets else {}),
        }

    def _on_mechanisms(self) -> Iterator[Record]:
        """Attack the mechanisms outside the run, but with the client's real budget."""
        config, privacy = self.plan.config, self.plan.config.dp_guarantee
        if not (privacy and (budget := self.plan.budget(self.canary_set.client))):
            return
        included = np.arange(MECHANISM_CANARIES) % 2 == 0

        def view(name: str, what: str, phases: list[Phase], scores: np.ndarray) -> Record:
            members, others = scores[included], scores[~included]
            right = right_guesses(scores, included, MECHANISM_CANARIES // 2)
            bound = empirical_epsilon(members, others, phases, privacy.delta)
            return _view(name, what, right, bound, members, others) | {"guesses": len(scores)}

        if budget.trainings:
            scores = gradient_scores(privacy, budget, included, derive_seed(config.seed, "steps"))
            what = "DP-SGD's steps, rerun on gradient canaries"
            yield view("gradients", what, budget.all_phases(), scores)
        if budget.release.steps:
            seed, holders = derive_seed(config.seed, "sums"), config.clients.count - 1
            scores = release_scores(privacy, budget, included, seed, holders * shares_noise(config))
            what = "the client's noisy sums, rerun on canaries"
            yield view("sums", what, [budget.release], scores)

    def _models(self) -> Iterator[tuple[str, str, Classifier]]:
        """Yield the models to attack, beginning with what the server sees, if anything."""
        plan, folder, client = self.plan, self.folder, self.canary_set.client
        spec, is_secure = plan.strategy.spec, plan.config.federation.secure_aggregation
        load = partial(saved_classifier, compute=plan.compute)
        weights = folder.model(client) if plan.scores_clients and not spec.is_centralized else None
        if weights and spec.sends_weights and not is_secure:
            yield "server", "the last weights that the client sent", load(weights)
            return
        if heard := list(folder.read_overheard()):
            yield "server", "a student of the client's own logits", self._student(heard)
        elif self.result["global_model"]:
            yield "server", "the global model", load(folder.model())
        if weights:
            yield "weights", "the client's weights, which it keeps", load(weights)

    def _student(self, heard: list[Record]) -> Classifier:
        """Distil the client's logits into a new model with its architecture and settings."""
        plan, config, client = self.plan, self.plan.config, self.canary_set.client
        settings = config.clients.settings_of(client)
        name = config.clients.model_of(client).name
        student = new_classifier(name, plan.task, config, settings, plan.compute)
        texts = [tuple(text) for record in heard for text in record["texts"]]
        logits = torch.tensor([row for record in heard for row in record["logits"]])
        seed = derive_seed(config.seed, "auditor")
        trainer = Trainer(student, settings)
        trainer.fit(student.tokenize(texts), SquaredError(logits), STUDENT_EPOCHS, seed)
        return student

    def _on_model(self, view: str, what: str, model: Classifier) -> Record:
        def scores(examples: Examples) -> np.ndarray:
            logits, labels = model.logits(model.read(examples)), torch.from_numpy(examples.labels)
            return -F.cross_entropy(logits.double(), labels, reduction="none").numpy()

        planted = self.canary_set
        right = right_guesses(scores(planted.canaries), planted.included, self.settings.guesses)
        members, others = scores(planted.members), scores(planted.others)
        return _view(view, what, right, self._bound(right), members, others)

    def _bound(self, right: int) -> float:
        delta = self.result["delta"] or self.settings.delta
        return epsilon_lower_bound(self.settings.canaries, 2 * self.settings.guesses, right, delta)


def _view(
    name: str, what: str, right: int, bound: float, members: np.ndarray, others: np.ndarray
) -> Record:
    return {
        "view": name,
        "attacked": what,
        "right_guesses": right,
        "epsilon_lower_bound": bound,
        "auc": auc(members, others),
        "tpr_at_1_percent_fpr": true_positive_rate(members, others),
    }

"""The one exchange of a one-shot head. The server keeps each site's sums, to add them up again."""

import math
from collections.abc import Iterable

from torch import Tensor

from fedsyn.head import one_shot, steps
from fedsyn.head.ridge import Sums
from fedsyn.problems import Regression
from fedsyn.protocol.messages import Payload
from fedsyn.runs.budgets import opening_epsilon
from fedsyn.runs.kept_sums import FEATURES, KeptSums, stamp_of_rows, terms_of_sums
from fedsyn.runs.plan import Plan
from fedsyn.server.client_info import ClientInfo
from fedsyn.server.clients import Clients
from fedsyn.server.cohort import Cohort
from fedsyn.server.head_fitter import HeadFitter
from fedsyn.server.head_sums import HeadSums, Keep
from fedsyn.server.private_head import ORDINARY_TEXTS
from fedsyn.strategy import HEAD_RELEASES
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed

Tensors = dict[str, Tensor]


class OneShot:
    def __init__(self, plan: Plan, clients: Clients, fitter: HeadFitter) -> None:
        self.plan, self.config, self.clients = plan, plan.config, clients
        self.fitter, self.model, self.store = fitter, fitter.model, KeptSums(clients.folder)
        self.earlier = (
            KeptSums(plan.extension.earlier) if plan.kept_sums and plan.extension else None
        )
        self.layers = self.earlier.tensors(FEATURES) if self.earlier else self._public_features()

    def fit(self) -> None:
        cohort, problem = self.clients.everyone(), self.model.problem
        if self.config.federation.secure_aggregation:  # no single site's sums are ever seen
            total = self._ask(cohort, None)
            noise, size = cohort.noise_deviation(HEAD_RELEASES), HeadSums(cohort).size
        else:
            ids = self._gather(cohort)
            total, facts = _added(map(self.store.tensors, ids)), list(map(self.store.facts, ids))
            noise = math.hypot(*(own["noise"] for own in facts))
            size = sum(own["examples"] for own in facts)
        if self.config.dp_guarantee:
            head = one_shot.noisy_head(self.layers, total["sum"], noise, size, problem)
        else:
            head, self.fitter.penalty = one_shot.exact_head(
                self.layers, Sums.unpacked(total), problem
            )
        self.model.set_head(head)

    def _public_features(self) -> Tensors:
        embed, head = self.model.embedder, self.model.head
        ordinary = embed([(text,) for text in ORDINARY_TEXTS])
        names = embed([(label.replace("_", " "),) for label in self.plan.task.label_names])
        count = 0 if self.config.dp_guarantee else head.output.weight.shape[1]
        seed = derive_seed(self.config.seed, "random features")
        return one_shot.public_features(ordinary, names, count, seed)

    def _gather(self, cohort: Cohort) -> list[int]:
        """Fill the run's folder with the new and the kept sums, and return whose they are."""
        plan, clients = self.plan, self.clients
        if cohort.members:
            self._ask(cohort, self._keep)
        kept = [client.id for client in clients.members if client.sums_from]
        for id in kept:
            assert self.earlier
            self.store.copy(id, self.earlier)
        if not (ids := sorted([*kept, *(client.id for client in cohort.summed)])):
            raise RunError("No client sent its sums; raise clients.min-replies.")
        spent = self._asked_before() | {c.id: c.epsilon for c in clients.all if c.examples}
        common = {
            "terms": terms_of_sums(self.config, plan.task),
            "of sites": "deployed" if plan.deployed else bool(self.config.data.sites),
            "spent": spent,
        }
        self.store.write(FEATURES, self.layers, common)
        self.store.keep_only([FEATURES, *ids])
        return ids

    def _asked_before(self) -> dict[int, float | None]:
        """After a run that kept no sums, any client may have spent what this one inherits."""
        extension = self.plan.extension
        if not extension or extension.spent:
            return extension.spent if extension else {}
        count = max(len(self.clients.all), extension.earlier.read_config().clients.count)
        return dict.fromkeys(range(count), opening_epsilon(self.config))

    def _ask(self, cohort: Cohort, keep: Keep | None) -> Tensors:
        outputs, features = self.model.head.output.weight.shape
        if self.config.dp_guarantee:
            step, shapes = steps.one_shot_sum, {"sum": [features + 1, features + 1 + outputs]}
        else:
            is_real = isinstance(self.model.problem, Regression)
            step, shapes = steps.ridge_sums, Sums.shapes(features, outputs, is_real)
        request = Payload({"releases": HEAD_RELEASES}, self.layers)
        return HeadSums(cohort).tensors(step, request, shapes, keep)

    def _keep(self, client: ClientInfo, sums: Tensors) -> None:
        plan = self.plan
        facts = {
            "run": self.clients.common.run,
            "examples": client.examples,
            "noise": Cohort(self.clients, [client]).noise_deviation(HEAD_RELEASES),
            "rows": None if plan.deployed else stamp_of_rows(plan.config, plan.dataset, client.id),
        }
        self.store.write(client.id, sums, facts)


def _added(each: Iterable[Tensors]) -> Tensors:
    total: Tensors = {}
    for sums in each:
        total = {name: own.double() + total.get(name, 0) for name, own in sums.items()}
    return total

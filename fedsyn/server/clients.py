"""The server's handle on its clients: who takes part, and how their models score."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from flwr.serverapp import Grid

from fedsyn.privacy.client_level import PrivateMean
from fedsyn.problems import Scores, problem_of
from fedsyn.protocol.messages import PRETRAINED, Payload
from fedsyn.runs.budgets import shares_noise
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runtime.cluster import cluster_address
from fedsyn.runtime.placement import generates_apart
from fedsyn.server.client_info import ClientInfo
from fedsyn.server.client_sampler import PoissonClientSampler
from fedsyn.server.cohort import Cohort
from fedsyn.server.dropouts import DropoutTracker
from fedsyn.server.messenger import Messenger
from fedsyn.server.outliers import Finding, outliers_by_score
from fedsyn.server.progress import Progress
from fedsyn.server.validation import ReplyValidator, expect_held_out, expect_score, expect_scores
from fedsyn.training.averaging import Weights
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import random_stream

MAX_WEIGHT = 10  # a site counts for at most so many times the rows of all the others


class Clients(Messenger):
    """All of a run's clients. One without rows takes no part: it has no model and no score."""

    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        super().__init__(grid, plan, folder, progress)
        self.classes, self.metric = len(plan.task.label_names), plan.task.metric
        self.problem, self._test_rows = problem_of(plan.task), len(plan.task.test)
        self._holds_updates = plan.clients_hold_updates
        self.shares_noise = shares_noise(plan.config)
        self._earlier_rounds = plan.earlier_rounds
        has_workers = self.transport.has_workers
        self.work_apart = has_workers and bool(cluster_address() or generates_apart(plan.config))
        self.head: Callable[[], Weights] = dict  # what their models need beside the trained weights

    @property
    def members(self) -> list[ClientInfo]:
        return [client for client in self.all if client.examples and not client.withdrawn]

    @property
    def active(self) -> list[ClientInfo]:
        """The members that can be asked."""
        return [client for client in self.members if not client.sums_from]

    def weight_of(self, client: ClientInfo) -> int:
        """Return the rows that it counts for in a mean. A site's size is only its own word.

        A simulation of `data.sites` does the same, so that it gives its deployment's numbers.
        """
        if not (self.transport.deployed or self.config.data.sites):
            return client.examples
        most = MAX_WEIGHT * sum(other.examples for other in self.members if other.id != client.id)
        if not 0 < most < client.examples:
            return client.examples
        self.progress.note(
            f"Client {client.id} declares over {MAX_WEIGHT} times the rows of all the others, and "
            f"counts as {MAX_WEIGHT} times in a mean."
        )
        return most

    def point_out(self, findings: Iterable[Finding]) -> None:
        for id, how in findings:
            self.all[id].is_outlier = True
            self.progress.note(f"Client {id} disagrees with the others: {how}.")

    def sample(self, round_number: int) -> Cohort:
        """Sample max(ceil(C·K), 1) of the K clients with rows, the same for every strategy."""
        return self._cohort(self._drawn(round_number))

    def rounds_drawn(self) -> dict[str, list[int]]:
        """Return the rounds in which each client is sampled, by its id."""
        rounds = defaultdict(list)
        for number in range(1, self.config.rounds + 1):
            for client in self._drawn(number):
                rounds[str(client.id)].append(number)
        return dict(rounds)

    def _drawn(self, round_number: int) -> list[ClientInfo]:
        active = [client for client in self.all if client.takes_part_in(round_number)]
        # Rounded first, because 0.07 × 100 is a little over 7 in floating point.
        size = max(math.ceil(round(self.config.clients.fraction * len(active), 9)), 1)
        random = random_stream(self.config.seed, "sample", self._earlier_rounds + round_number)
        order = random.permutation(len(active))
        return [active[index] for index in sorted(order[:size])]

    def everyone(self) -> Cohort:
        return self._cohort(self.active)

    def mean_update(self, weights: Weights, mechanism: PrivateMean) -> Weights:
        """Return the noisy mean update of a secret sample of clients that train from `weights`."""
        if not self._protected:
            raise RunError("`mean_update` needs a Spec with the setting 'client-level-dp'.")
        return PoissonClientSampler(self, weights).mean_update(mechanism)

    @property
    def sample_size(self) -> int | None:
        """The number of clients that are scored, if they are not all.

        Sites score themselves side by side, and a robust mean needs every client's score.
        """
        most, is_robust = (
            self.config.evaluation.clients,
            self.config.federation.aggregation != "mean",
        )
        return None if len(self.active) <= most or self.transport.deployed or is_robust else most

    def evaluated(self) -> dict[int, ClientInfo]:
        """Return the clients to score, by id. Of very many, the same sample serves every round."""
        active = self.active
        if most := self.sample_size:
            self.progress.note(
                f"Clients' scores, with their mean and the worst, are of a random sample of "
                f"{most:,} clients. To score all, set evaluation.clients = {len(self.all)}."
            )
            rank = random_stream(self.config.seed, "evaluated").permutation(len(self.all))
            active = sorted(active, key=lambda c: (c.id != self._audited, rank[c.id]))[:most]
        return {client.id: client for client in sorted(active, key=lambda client: client.id)}

    def evaluate(self) -> None:
        """Score the `evaluated` clients whose models have changed on the task's test sets."""
        evaluated = self.evaluated()
        for client in self.active:
            if client.id not in evaluated:  # it may have given its place to one that joined
                client.scores = {}
        stale = [c for c in evaluated.values() if not c.scores or self._queued[c.id]]
        validator = expect_scores(self.metric)
        for client, reply in self.ask("evaluate", stale, Payload(), validator=validator):
            client.scores = reply.values
        self.point_out(outliers_by_score(self.active, self._test_rows))

    def score_alone(self, kind: str, members: Sequence[ClientInfo], payload: Payload) -> None:
        evaluated = self.evaluated()
        if not (members := [client for client in members if client.id in evaluated]):
            return
        for client, reply in self._ask_aside(kind, members, payload, expect_score(self.metric)):
            client.alone = reply.values["score"]

    def score_held_out(self, final: Payload) -> dict[str, dict[str, Scores]]:
        """Have each simulated client score the final models on its own held-out rows."""
        validator = expect_held_out(self.metric)
        replies = self._ask_aside("query.held_out", self.active, final, validator)
        return {str(client.id): reply.values for client, reply in replies if reply.values}

    def _ask_aside(
        self, kind: str, members: Sequence[ClientInfo], payload: Payload, validator: ReplyValidator
    ) -> list[tuple[ClientInfo, Payload]]:
        """Baselines are no part of the strategy, so their traffic and dropouts do not count."""
        self.flush()
        members, transport = self.present(members), self.transport
        traffic = transport.bytes_up, transport.bytes_down
        dropouts, self.dropouts = self.dropouts, DropoutTracker(0, self.progress.say)
        replies = list(self.ask(kind, members, payload, validator=validator))
        (transport.bytes_up, transport.bytes_down), self.dropouts = traffic, dropouts
        return replies

    def export(self, as_global: bool = False) -> None:
        """Have each client save its model in transformers' format."""
        self.dropouts.minimum = None  # a client that fails now would lose its model
        members, most = self.active, self.sample_size
        if most and self._holds_updates and self.config.clients.keep_models is None:
            drawn, scored = self.rounds_drawn(), self.evaluated()
            trained = [client for client in members if client.version != PRETRAINED]
            trained.sort(key=lambda client: (str(client.id) not in drawn, client.id not in scored))
            members = sorted(trained[:most], key=lambda client: client.id)
            self.progress.note(
                f"The last updates of {len(members):,} clients that have trained are saved beside "
                "the global model. To save every client's, set clients.keep-models = true."
            )
        list(self.ask("query.export", members, Payload({"as_global": as_global})))

    def _cohort(self, members: list[ClientInfo]) -> Cohort:
        self.dropouts.expect(client.id for client in members)
        return Cohort(self, members)

"""What a strategy can ask of the clients sampled for a round. Each call is one exchange."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from threading import Thread
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fedsyn.data.examples import Text
from fedsyn.protocol.messages import Payload
from fedsyn.runs.budgets import budget_of
from fedsyn.server.outliers import LogitComparison, UpdateComparison
from fedsyn.server.queries import ClientReply, Query, SumCheck
from fedsyn.server.validation import ReplyValidator, Shapes, expect_finite, expect_shapes
from fedsyn.training.averaging import Weights, weighted_sum
from fedsyn.training.objectives import DistillationLoss, agreement, encode_loss
from fedsyn.training.robust import robust_mean, tolerated
from fedsyn.utils.errors import RunError

if TYPE_CHECKING:
    from fedsyn.server.client_info import ClientInfo
    from fedsyn.server.clients import Clients
    from fedsyn.strategy import Step

T = TypeVar("T")


@dataclass(frozen=True)
class Cohort:
    """Replies come in the order of the clients' ids. Means follow `federation.aggregation`."""

    clients: "Clients"
    members: list["ClientInfo"]
    summed: list["ClientInfo"] = field(default_factory=list)  # those in its last sum or mean

    @property
    def present(self) -> list["ClientInfo"]:
        """The members that have missed no exchange of this round."""
        return self.clients.present(self.members)

    def train(self, keep_optimizer: bool = False, borrowed: Sequence[Text] = ()) -> None:
        """Each trains its own model on its own rows, by default with a fresh optimizer.

        It uses the `borrowed` texts as synthetic negatives for its rare and missing classes.
        """
        more = {"borrowed": borrowed} if borrowed else {}
        request = Payload({"keep_optimizer": keep_optimizer, **more}, self.clients.head())
        self.clients.tell("train", self.members, request, self._examples_read, "examples")

    def train_during(self, work: Callable[[], T]) -> T:
        """Train while the server does `work`, or before it if they would slow each other.

        `work` must ask the clients nothing.
        """
        if not self.clients.work_apart:
            self.train()
            return work()
        outcome: Future[None] = Future()

        def train() -> None:
            try:
                self.train()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that a failure of `work` need not wait for the clients.
        Thread(target=train, daemon=True).start()
        result = work()
        outcome.result()
        return result

    def train_from(self, weights: Weights, proximal: float = 0.0) -> Iterator[ClientReply[Weights]]:
        """Each trains from `weights`, with (proximal / 2)·‖w − weights‖² added to its loss."""
        replies = self._each(self._training(weights, proximal))
        return (ClientReply(r.client, r.weight, r.value.tensors) for r in replies)

    def average_from(self, weights: Weights, proximal: float = 0.0) -> Weights:
        """Return the weighted mean of what `train_from` gives, or `weights` if none replies."""
        return self._mean(self._training(weights, proximal)) or weights

    def train_with(self, request: Payload | None = None) -> list[ClientReply[Payload]]:
        """Each trains by the strategy's `local_training`. Secure aggregation allows no reply."""
        query = self._custom_training(request or Payload(), {}, replies=not self._is_secure)
        if self._is_secure:
            self.clients.tell(query.kind, self.members, query.payload, query.work, query.unit)
            return []
        return list(self._each(query, expect_finite))

    def average_with(
        self, request: Payload, shapes: Shapes, start: Weights | None = None
    ) -> Weights:
        """Train likewise, and return the weighted mean of the replies' tensors, if any came.

        Given the weights that they `start` from, the server notices an outsized update.
        """
        return self._mean(self._watching(self._custom_training(request, shapes), start))

    def load(self, weights: Weights) -> None:
        """Each puts those tensors into its own model."""
        self.clients.tell("train.load", self.members, Payload({}, weights), lambda c: 1, "clients")

    def score(self, texts: Sequence[Text]) -> Iterator[ClientReply[Tensor]]:
        """Each replies with its logits, which have a row for each text."""
        replies = self._each(self._scoring(texts))
        return (ClientReply(r.client, r.weight, r.value.tensors["logits"]) for r in replies)

    def mean_logits(self, texts: Sequence[Text]) -> Tensor:
        """Return the unweighted mean of their logits."""
        return _of_someone(self._mean(self._scoring(texts), lambda client: 1))["logits"]

    def weighted_logits(self, texts: Sequence[Text], centred: bool = False) -> Tensor:
        """Return their weighted mean. If `centred`, each first subtracts its label prior."""
        query = self._scoring(texts, centred=centred)
        return _of_someone(self._mean(query))["logits"]

    def consensus(self, texts: Sequence[Text]) -> tuple[Tensor, Tensor]:
        """Return the weighted means of their logits z and of 2·softmax(z) − 1."""
        if self._is_secure:
            means = self._mean(self._scoring(texts, agreement=True))
        elif self._is_robust:
            scored = (reply.tensors["logits"] for _, reply in self._ask(self._scoring(texts)))
            both = [{"logits": logits, "agreement": agreement(logits)} for logits in scored]
            means = self._robust_mean(both, self.clients.weight_of)
        else:
            means = {}
            for weight, logits in self.score(texts):
                for name, own in {"logits": logits, "agreement": agreement(logits)}.items():
                    means[name] = means.get(name, 0.0) + weight * own
        return _of_someone(means)["logits"], means["agreement"]

    def distil(self, texts: Sequence[Text], objective: DistillationLoss, passes: int) -> None:
        """Each trains on the texts, with one optimizer for all of a round's distillation."""
        values, tensors = encode_loss(objective)
        request = Payload({"texts": texts, "lesson": values, "passes": passes}, tensors)
        work = len(texts) * passes
        self.clients.tell("train.distil", self.members, request, lambda client: work, "texts")

    def update_with(self, step: "Step", request: Payload) -> None:
        """Each runs a `@client_step` that may change its model and its state, and has no reply."""
        payload = _stepping(step, request, {}).payload
        self.clients.tell("train.distil", self.members, payload, lambda client: 1, "clients")

    def run(self, step: "Step", request: Payload | None = None) -> list[ClientReply[Payload]]:
        """Each runs one of the strategy's `@client_step`s, and replies with what it returns."""
        return list(self._each(_stepping(step, request, {}), expect_finite))

    def add_up(
        self, step: "Step", request: Payload, shapes: Shapes, check: SumCheck | None = None
    ) -> Weights:
        """Return the plain sum of the tensors, of those names and shapes, that a step returns.

        A client in whose tensors `check` finds a fault counts as missing.
        """
        query = _stepping(step, request, shapes)
        query = replace(query, shares_noise=self.clients.shares_noise, check=check)
        total = self._sum(query, lambda client: 1.0)
        return total or {name: torch.zeros(tuple(shape)) for name, shape in shapes.items()}

    def noise_deviation(self, releases: int = 1) -> float:
        """Estimate the noise in each entry of their total of private sums with a bound of 1."""
        clients, present = self.clients, self.present
        if not (clients.config.dp_guarantee and present):
            return 0.0
        largest = max(present, key=lambda client: client.examples)
        noise = budget_of(clients.config, largest.id, largest.examples).release.noise
        shares = max(clients.dropouts.shares_among(len(present)) * clients.shares_noise, 1)
        return noise * math.sqrt(len(present) / shares / releases)

    def score_alone(self, step: "Step", request: Payload) -> None:
        """Record the `score` that a step answers with as what each member reaches alone."""
        query = _stepping(step, request, {})
        self.clients.score_alone(query.kind, self.members, query.payload)

    def by_model(self) -> dict[str, "Cohort"]:
        models = dict.fromkeys(client.model for client in self.members)
        return {m: Cohort(self.clients, [c for c in self.members if c.model == m]) for m in models}

    def _training(self, weights: Weights, proximal: float) -> Query:
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        request = Payload({"proximal": proximal}, weights | self.clients.head())
        query = Query("train", request, shapes, self._examples_read, "examples", bounded=shapes)
        return self._watching(query, weights)

    def _watching(self, query: Query, start: Weights | None) -> Query:
        is_noisy = bool(self.clients.config.dp_noise)
        return replace(query, comparison=UpdateComparison(start, is_noisy)) if start else query

    def _custom_training(self, request: Payload, shapes: Shapes, replies: bool = True) -> Query:
        values = {"custom": request.values, "replies": replies}
        payload = Payload(values, request.tensors | self.clients.head())
        sent = shapes.keys() & request.tensors.keys()
        return Query("train", payload, shapes, self._examples_read, "examples", bounded=sent)

    def _scoring(self, texts: Sequence[Text], **flags: bool) -> Query:
        names = ["logits", "agreement"] if flags.get("agreement") else ["logits"]
        shapes = dict.fromkeys(names, (len(texts), self.clients.classes))
        request = Payload({"texts": texts} | {flag: True for flag in flags if flags[flag]})
        query = Query("query.score", request, shapes, lambda client: len(texts), "texts")
        return replace(query, bounded=names, comparison=LogitComparison(self.clients.problem))

    def _each(
        self, query: Query, validator: ReplyValidator | None = None
    ) -> Iterator[ClientReply[Payload]]:
        if self._is_secure:
            raise RunError("Under secure aggregation a strategy sees sums, and no single reply.")
        if self._is_robust and query.shapes:
            self.clients.progress.note(
                "The strategy reads single replies, to which federation.aggregation does not apply."
            )
        replies, weight = self._ask(query, validator), self.clients.weight_of
        if self.clients.dropouts.minimum:  # no weight is known until all are in or late
            replies = iter(list(replies))
        size = sum(map(weight, self.present))
        for client, reply in replies:
            yield ClientReply(client.id, weight(client) / size, reply)

    def _mean(self, query: Query, weight: Callable[["ClientInfo"], int] | None = None) -> Weights:
        weight = weight or self.clients.weight_of
        if self._is_robust:
            return self._robust_mean([reply.tensors for _, reply in self._ask(query)], weight)
        asked = sum(map(weight, self.present))
        total = self._sum(query, lambda client: weight(client) / asked)
        if (replied := sum(map(weight, self.summed))) < asked:
            return {name: tensor * (asked / replied) for name, tensor in total.items()}
        return total

    def _robust_mean(
        self, replies: list[Weights], weight: Callable[["ClientInfo"], int]
    ) -> Weights:
        self.summed[:] = self.present
        rule = self.clients.config.federation.aggregation
        if len(replies) < 3:
            self.clients.progress.note(
                f"With under three replies, the {rule} withstands no bad one."
            )
        # A large bad client would still pull any rule to one side, so known ones are left out.
        outliers = sorted((c for c in self.summed if c.is_outlier), key=weight, reverse=True)
        left_out = outliers[: tolerated(len(replies))]
        kept = [pair for pair in zip(self.summed, replies, strict=True) if pair[0] not in left_out]
        return robust_mean(rule, [reply for _, reply in kept], [weight(c) for c, _ in kept])

    def _sum(self, query: Query, factor: Callable[["ClientInfo"], float]) -> Weights:
        if self._is_secure:
            from fedsyn.server.secure_sum import SecureSum  # Flower's workflows import slowly

            total, self.summed[:] = SecureSum(self.clients, query, factor).over(self.present)
        else:
            total = weighted_sum((factor(c), reply.tensors) for c, reply in self._ask(query))
            self.summed[:] = self.present
        return total

    def _ask(
        self, query: Query, validator: ReplyValidator | None = None
    ) -> Iterator[tuple["ClientInfo", Payload]]:
        kind, payload, work, unit = query.kind, query.payload, query.work, query.unit
        validator = validator or expect_shapes(query.shapes, query.bounded)
        for client, reply in self.clients.ask(kind, self.members, payload, work, unit, validator):
            if query.check and (problem := query.check(client, reply.tensors)):
                self.clients.reject(client, kind, problem)
                continue
            if query.comparison:
                query.comparison.add(client, reply.tensors)
            yield client, reply
        if query.comparison:
            self.clients.point_out(query.comparison.outliers())

    @property
    def _is_robust(self) -> bool:
        return self.clients.config.federation.aggregation != "mean"

    @property
    def _is_secure(self) -> bool:
        return self.clients.config.federation.secure_aggregation

    def _examples_read(self, client: "ClientInfo") -> int:
        return self.clients.config.clients.settings_of(client.id).examples_read(client.examples)


def _stepping(step: "Step", request: Payload | None, shapes: Shapes) -> Query:
    request = request or Payload()
    named = Payload({"step": step.__name__, "values": request.values}, request.tensors)
    return Query("query.step", named, shapes)


def _of_someone(means: Weights) -> Weights:
    if not means:
        raise RunError("No client of the cohort sent logits; raise clients.min-replies.")
    return means

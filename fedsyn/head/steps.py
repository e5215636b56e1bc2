"""What a client sums for the head. Each factor of a product depends on its own row alone."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.head.calibration import left_out, overconfidence
from fedsyn.head.ridge import Sums
from fedsyn.models.sentence_classifier import Head
from fedsyn.privacy.sums import ROWS_AT_ONCE, Factors
from fedsyn.protocol.messages import Payload
from fedsyn.utils.errors import RunError

if TYPE_CHECKING:
    from fedsyn import Holder

BIAS_FEATURE = 0.15  # it is appended to the features, which then have a norm of 1
OFFSET_SCALES = (0.93, 0.33)  # so that a row is clipped only beyond a distance of 1.1
RESIDUAL_NORM = 0.3  # a longer residual is scaled to a length of 1, and a shorter one in proportion


def ridge_sums(holder: "Holder", request: Payload) -> Payload:
    """The sufficient statistics of the sent head's features or, without one, of the embeddings."""
    features_of = Head.of(request.tensors).features if request.tensors else lambda own: own
    return _scaled(Sums.of(_batches(holder, features_of)).packed(), request)


def score_alone(holder: "Holder", request: Payload) -> Payload:
    """Fit a head to this client's rows alone, and score it on the test rows that were sent."""
    head = Head.of(request.tensors)
    own = Sums.of(_batches(holder, head.features)).solve(request.values["penalty"])
    head = head.with_output(own.weight, own.bias)
    parts = request.tensors["embeddings"].split(ROWS_AT_ONCE)
    right = torch.cat([head(part).argmax(1) for part in parts]) == request.tensors["labels"]
    return Payload({"score": right.double().mean().item()})


def offset_sum(holder: "Holder", request: Payload) -> Payload:
    """Sum the embeddings' directions from an origin, and their offsets from it, as two columns."""

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        offsets = embeddings - request.tensors["origin"]
        lengths = F.pad(offsets.norm(dim=1, keepdim=True), (1, 0), value=1.0)
        return F.normalize(offsets), lengths * torch.tensor(OFFSET_SCALES)

    return _summed(holder, request, factors)


def gram_matrix(holder: "Holder", request: Payload) -> Payload:
    head = Head.of(request.tensors)
    return _summed(holder, request, lambda rows, _: (own := head.features(rows), own))


def gradient_sum(holder: "Holder", request: Payload) -> Payload:
    """Sum the negative cross-entropy gradients of the output layer's weight and, last, its bias."""
    head = _checked_head(holder, request)

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = head.features(embeddings)
        residuals = F.one_hot(labels, len(holder.labels)) - head.output(features).softmax(1)
        shrunk = math.sqrt(1 - BIAS_FEATURE**2) * features
        lengths = residuals.norm(dim=1, keepdim=True).clamp(min=RESIDUAL_NORM)
        return F.pad(shrunk, (0, 1), value=BIAS_FEATURE), residuals / lengths

    return _summed(holder, request, factors)


def overconfidence_sum(holder: "Holder", request: Payload) -> Payload:
    head, values = _checked_head(holder, request), request.values

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = left_out(head(embeddings), labels, values["leverage"], values["target"])
        gaps = overconfidence(logits, labels, values["factors"])
        return gaps / math.sqrt(gaps.shape[1]), torch.ones(len(gaps), 1)

    return _summed(holder, request, factors)


def brier_gains(holder: "Holder", request: Payload) -> Payload:
    """How much the Brier score falls as each of `weights` of a correction is added to the head."""
    head, values, tensors = _checked_head(holder, request), request.values, request.tensors

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features, truth = head.features(embeddings), F.one_hot(labels, len(holder.labels))
        logits = head.output(features)
        correction = F.linear(features, tensors["correction.weight"], tensors["correction.bias"])

        def brier(weight: float) -> Tensor:
            blended = logits + weight * correction  # which still holds all of the row's own label
            blended = left_out(blended, labels, values["leverage"], values["target"])
            return (blended.softmax(1) - truth).square().sum(1)

        gains = brier(0)[:, None] - torch.stack(list(map(brier, values["weights"])), 1)
        return gains / 2, torch.ones(len(gains), 1)

    return _summed(holder, request, factors)


STEPS = {
    step.__name__: step
    for step in (
        *(ridge_sums, score_alone),
        *(offset_sum, gram_matrix, gradient_sum, overconfidence_sum, brier_gains),
    )
}


def _checked_head(holder: "Holder", request: Payload) -> Head:
    """A head with too few outputs would fail on a row of a later label, and so leak that row."""
    if len((head := Head.of(request.tensors)).output.weight) != len(holder.labels):
        raise RunError("The head that was sent must have one output for each label.")
    return head


def _batches(
    holder: "Holder", features_of: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    labels = F.one_hot(torch.from_numpy(holder.rows.labels), len(holder.labels)).float()
    parts = holder.embeddings.split(ROWS_AT_ONCE)
    return zip(map(features_of, parts), labels.split(ROWS_AT_ONCE), strict=True)


def _summed(holder: "Holder", request: Payload, factors: Factors) -> Payload:
    return _scaled({"sum": holder.product_sum(factors, request.values["releases"])}, request)


def _scaled(sums: dict[str, Tensor], request: Payload) -> Payload:
    """Scale the sums into the range of secure aggregation."""
    scale = request.values["scale"]
    return Payload(tensors={k: (v if scale == 1 else v * scale).float() for k, v in sums.items()})

"""What a client sums for the head. Each factor of a product depends on its own row alone."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.head import one_shot, platt
from fedsyn.head.alone import Rows, batches_of, score_of_own_head
from fedsyn.head.calibration import left_out, overconfidence
from fedsyn.head.ridge import Sums
from fedsyn.models.sentence_classifier import Head
from fedsyn.privacy.sums import Factors
from fedsyn.problems import Regression
from fedsyn.protocol.messages import Payload
from fedsyn.utils.errors import RunError

if TYPE_CHECKING:
    from fedsyn import Holder

BIAS_FEATURE = 0.15  # it is appended to the features, which then have a norm of 1
OFFSET_SCALES = (0.93, 0.33)  # so that a row is clipped only beyond a distance of 1.1
RESIDUAL_NORM = 0.3  # a longer residual is scaled to a length of 1, and a shorter one in proportion
LINE_NORM = 8.0  # a row is clipped only if it lies over two standard deviations out


def ridge_sums(holder: "Holder", request: Payload) -> Payload:
    """The sufficient statistics of the sent head's features or, without one, of the embeddings."""
    features_of = Head.of(request.tensors).features if request.tensors else lambda own: own
    batches = batches_of(_rows(holder), holder.problem, len(holder.labels), features_of)
    sums = Sums.of(batches, isinstance(holder.problem, Regression))
    return _scaled(sums.packed(), request)


def score_alone(holder: "Holder", request: Payload) -> Payload:
    """Fit a head to this client's rows alone, and score it on the test rows that were sent."""
    scored = request.tensors["embeddings"], request.tensors["labels"]
    head, penalty = Head.of(request.tensors), request.values["penalty"]
    score = score_of_own_head(head, holder.problem, _rows(holder), scored, penalty)
    return Payload({"score": score})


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


def one_shot_sum(holder: "Holder", request: Payload) -> Payload:
    """Sum the Gram matrix and the cross sum side by side, as one release."""
    head = Head.of(request.tensors)

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return one_shot.factors(head.features(embeddings), _targets(holder, labels))

    return _summed(holder, request, factors)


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


def target_moments(holder: "Holder", request: Payload) -> Payload:
    """Sum each target and its square, as two columns."""

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = _targets(holder, labels)
        second = targets if isinstance(holder.problem, Regression) else torch.ones(len(labels), 1)
        return targets, F.pad(second, (1, 0), value=1.0) / moment_norm(targets.shape[1])

    return _summed(holder, request, factors)


def moment_norm(outputs: int) -> float:
    """A row is clipped only if it has over four labels, or a value outside the range."""
    return math.sqrt(2 * min(outputs, 4))


def residual_sum(holder: "Holder", request: Payload) -> Payload:
    """Sum the negative gradients of the squared error, in units of `bound`."""
    head = _checked_head(holder, request)

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = head.features(embeddings)
        residuals = _targets(holder, labels) - head.output(features)
        return features, residuals / request.values["bound"]

    return _summed(holder, request, factors)


def line_sums(holder: "Holder", request: Payload) -> Payload:
    """Sum (x, 1)ᵀ(x, 1, y) for the head's output x and the standardised value y."""
    head, values = _checked_head(holder, request), request.values

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        x = F.pad(head(embeddings), (0, 1), value=1.0)
        y = (_targets(holder, labels) - values["mean"]) / values["deviation"]
        return x / LINE_NORM, torch.cat([x, y], 1)

    return _summed(holder, request, factors)


def logit_counts(holder: "Holder", request: Payload) -> Payload:
    """Sum the histogram of each label's logits, in units of `norm`."""
    head, values = _checked_head(holder, request), request.values

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = _targets(holder, labels)
        logits = _left_out(head(embeddings), targets, values)
        # Under privacy this is one row's histogram, and otherwise already that of a batch.
        counts = platt.histogram(logits, targets, values["bins"])
        return counts.view(1, -1) / values["norm"], torch.ones(1, 1)

    return _summed(holder, request, factors)


def overconfidence_sum(holder: "Holder", request: Payload) -> Payload:
    head, values = _checked_head(holder, request), request.values

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = _left_out(head(embeddings), _targets(holder, labels), values)
        gaps = overconfidence(logits, labels, values["factors"])
        return gaps / math.sqrt(gaps.shape[1]), torch.ones(len(gaps), 1)

    return _summed(holder, request, factors)


def brier_gains(holder: "Holder", request: Payload) -> Payload:
    """How much the Brier score falls as each of `weights` of a correction is added to the head."""
    head, values, tensors = _checked_head(holder, request), request.values, request.tensors

    def factors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features, truth = head.features(embeddings), _targets(holder, labels)
        logits = head.output(features)
        correction = F.linear(features, tensors["correction.weight"], tensors["correction.bias"])

        def brier(weight: float) -> Tensor:
            blended = logits + weight * correction  # which still holds all of the row's own label
            expected = holder.problem.expected(_left_out(blended, truth, values))
            return (expected - truth).square().sum(1)

        gains = brier(0)[:, None] - torch.stack(list(map(brier, values["weights"])), 1)
        return gains / 2, torch.ones(len(gains), 1)

    return _summed(holder, request, factors)


STEPS = {
    step.__name__: step
    for step in (
        *(ridge_sums, score_alone),
        *(offset_sum, gram_matrix, gradient_sum, overconfidence_sum, brier_gains),
        *(target_moments, residual_sum, line_sums, logit_counts, one_shot_sum),
    )
}


def _checked_head(holder: "Holder", request: Payload) -> Head:
    """A head with too few outputs would fail on a row of a later label, and so leak that row."""
    if len((head := Head.of(request.tensors)).output.weight) != len(holder.labels):
        raise RunError("The head that was sent must have one output for each label.")
    return head


def _rows(holder: "Holder") -> Rows:
    return holder.embeddings, torch.from_numpy(holder.rows.labels)


def _targets(holder: "Holder", labels: Tensor) -> Tensor:
    return holder.problem.targets(labels, len(holder.labels))


def _left_out(logits: Tensor, targets: Tensor, values: Mapping[str, Any]) -> Tensor:
    fitted = torch.tensor(values["target"]) * targets + torch.tensor(values.get("offset", 0.0))
    return left_out(logits, fitted, values["leverage"])


def _summed(holder: "Holder", request: Payload, factors: Factors) -> Payload:
    return _scaled({"sum": holder.product_sum(factors, request.values["releases"])}, request)


def _scaled(sums: dict[str, Tensor], request: Payload) -> Payload:
    """Scale the sums into the range of secure aggregation."""
    scale = request.values["scale"]
    return Payload(tensors={k: (v if scale == 1 else v * scale).float() for k, v in sums.items()})

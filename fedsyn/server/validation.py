"""Validation of replies. Each check returns what is wrong in words, or None."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from fedsyn.config.schema import METRICS
from fedsyn.protocol.messages import Reply

ReplyValidator = Callable[[Reply], str | None]
Shapes = Mapping[str, Sequence[int]]

OUT_OF_RANGE = "its scores are out of range"
LARGEST = 1e5  # far beyond a working model's weights and logits, yet their products do not overflow


def accept_any(reply: Reply) -> None:
    return None


def expect_finite(reply: Reply) -> str | None:
    is_finite = all(tensor.isfinite().all() for tensor in reply.payload.tensors.values())
    return None if is_finite else "it holds values that are not finite"


def expect_shapes(shapes: Shapes, bounded: Collection[str] = ()) -> ReplyValidator:
    """Require finite float32 tensors of those names and shapes, the `bounded` within ±LARGEST."""
    expected = {name: (tuple(shape), torch.float32) for name, shape in shapes.items()}

    def validator(reply: Reply) -> str | None:
        tensors = reply.payload.tensors
        if {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()} != expected:
            return "its tensors have other shapes or types"
        if any((tensors[name].abs() > LARGEST).any() for name in bounded):
            return f"it holds values beyond ±{LARGEST:,.0f}, so it is forged or training diverged"
        return expect_finite(reply)

    return validator


def expect_scores(metric: str) -> ReplyValidator:
    return lambda reply: None if are_scores(reply.payload.values, metric) else OUT_OF_RANGE


def expect_score(metric: str) -> ReplyValidator:
    return lambda reply: None if _fits(metric, reply.payload.values.get("score")) else OUT_OF_RANGE


def expect_held_out(metric: str) -> ReplyValidator:
    def validator(reply: Reply) -> str | None:
        values = reply.payload.values
        fits = values.keys() <= {"global", "own", "alone"}
        return (
            None if fits and all(are_scores(v, metric) for v in values.values()) else OUT_OF_RANGE
        )

    return validator


def are_scores(scores: Mapping[str, float], metric: str) -> bool:
    return metric in scores and all(map(_fits, scores, scores.values()))


def _fits(name: str, value: object) -> bool:
    if not (name.isidentifier() and isinstance(value, float) and math.isfinite(value)):
        return False
    if name.startswith(("test_loss", "rmse", "mae", "rows")):
        return value >= 0
    least = -math.inf if name.startswith(("r2", "pearson", "spearman")) else 0
    return name.startswith((*METRICS, "calibration_error")) and least <= value <= 1

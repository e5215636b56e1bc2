"""Validation of replies. Each check returns what is wrong in words, or None."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from fedsyn.config.schema import METRICS
from fedsyn.protocol.messages import Reply

ReplyValidator = Callable[[Reply], str | None]
Shapes = Mapping[str, Sequence[int]]


def accept_any(reply: Reply) -> None:
    return None


def expect_finite(reply: Reply) -> str | None:
    is_finite = all(tensor.isfinite().all() for tensor in reply.payload.tensors.values())
    return None if is_finite else "it holds values that are not finite"


def expect_shapes(shapes: Shapes) -> ReplyValidator:
    """Require float32 tensors of those names and shapes."""
    expected = {name: (tuple(shape), torch.float32) for name, shape in shapes.items()}

    def validator(reply: Reply) -> str | None:
        found = {name: (tuple(t.shape), t.dtype) for name, t in reply.payload.tensors.items()}
        return (
            expect_finite(reply) if found == expected else "its tensors have other shapes or types"
        )

    return validator


def expect_scores(reply: Reply) -> str | None:
    return None if are_scores(reply.payload.values) else "its scores are out of range"


def expect_accuracy(reply: Reply) -> str | None:
    accuracy = reply.payload.values.get("accuracy")
    return (
        None if isinstance(accuracy, float) and 0 <= accuracy <= 1 else "its score is out of range"
    )


def are_scores(scores: Mapping[str, float]) -> bool:
    def fits(name: str, value: float) -> bool:
        if not (name.isidentifier() and isinstance(value, float)):
            return False
        if name.startswith("test_loss"):
            return 0 <= value < math.inf
        return name.startswith((*METRICS, "calibration_error")) and 0 <= value <= 1

    return {"accuracy", "f1"} <= scores.keys() and all(map(fits, scores, scores.values()))

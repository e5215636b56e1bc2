"""Leaving out of a request the texts that its client has just scored, and so still holds."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from fedsyn.protocol.messages import Body, Payload

COUNT = "scored_texts"  # The request's texts are the first so many of those that were scored.


@lru_cache(maxsize=1)  # A cohort's clients have all scored the same.
def without_scored(body: Body, scored: Body) -> Body:
    values, known = json.loads(body.values), json.loads(scored.values)["texts"]
    texts = _arguments(values).get("texts")
    if not (isinstance(texts, list) and texts and texts == known[: len(texts)]):
        return body
    _arguments(values)["texts"] = None
    return replace(body, values=Body.of(Payload(values | {COUNT: len(texts)})).values)


def restore_scored(request: Payload, scored: list[Any]) -> None:
    _arguments(request.values)["texts"] = scored[: request.values.pop(COUNT)]


def _arguments(values: dict[str, Any]) -> dict[str, Any]:
    """A strategy's step has its own values beneath its name."""
    return values["values"] if "step" in values else values

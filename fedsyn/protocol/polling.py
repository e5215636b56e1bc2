"""How often a deployment's processes ask the SuperLink for news."""

from functools import partial
from typing import Any

from flwr.supercore.inflatable.inflatable_utils import pull_objects

SHORTEST_SECONDS = 0.2
SHARE_OF_WAIT = 0.2
LONGEST_RETRY_SECONDS = 0.5


def poll_interval(waited: float, longest: float) -> float:
    """Pause in proportion to the wait so far, so that a long wait takes few requests."""
    return min(max(SHORTEST_SECONDS, SHARE_OF_WAIT * waited), longest)


def retry_objects_promptly(module: Any) -> None:
    """A message is listed before its parts are uploaded, and Flower would then pause a second."""
    assert module.pull_objects, "Flower has moved what this replaces"
    module.pull_objects = partial(
        pull_objects,
        initial_backoff=SHORTEST_SECONDS / 2,
        backoff_cap=LONGEST_RETRY_SECONDS,
        max_tries_per_object=None,  # its limit on time remains
    )

"""Learning rate schedules, which span all the rounds of a run."""

import math
from collections.abc import Callable

from fedsyn.config.schema import ClientsConfig


def schedule_of(settings: ClientsConfig, number: int, rounds: int) -> Callable[[float], float]:
    """Map the fraction of that round which is done to a factor on the learning rate."""

    def linear(done: float) -> float:
        return 1 - (number - 1 + done) / rounds

    def cosine(done: float) -> float:
        stages = settings.stages
        epoch = (number - 1) * stages + math.floor(round(done * stages, 9)) + 1
        return (1 + math.cos(math.pi * epoch / (rounds * stages + 1))) / 2

    return {"constant": lambda done: 1.0, "linear": linear, "cosine": cosine}[settings.schedule]

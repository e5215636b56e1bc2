"""What the server knows of one client."""

import math
from dataclasses import dataclass, field, replace

from fedsyn.problems import Scores
from fedsyn.protocol.messages import PRETRAINED
from fedsyn.runs.plan import Plan


@dataclass
class ClientInfo:
    id: int
    model: str
    examples: int  # in a private run, its size as disclosed
    epsilon: float | None  # spent so far, by its own ledger
    version: str = PRETRAINED
    scores: Scores = field(default_factory=dict)  # of this version; empty until it is evaluated
    alone: float | None = None  # its main score before it learnt from anyone, if that was measured
    device: str | None = None
    peak_memory: int | None = None
    node: int | None = None  # a site's
    reserved: float | None = None  # the ε that a site has set aside for the run
    own_noise: float | None = None  # its ε without the others' shares of the noise
    is_outlier: bool = False  # whether it has disagreed with the others in any round
    joined: int = 1  # the round; until then it has no `examples`
    withdrawn: int | None = None  # the first round without it
    sums_from: str | None = None  # the earlier run whose one-shot sums stand for it

    def takes_part_in(self, round: int) -> bool:
        is_member = self.joined <= round < (self.withdrawn or math.inf)
        return bool(self.examples) and is_member and not self.sums_from

    @property
    def name(self) -> str:
        return f"Client {self.id} ({self.model})"


def at_the_start(plan: Plan, id: int, unspent: float | None) -> ClientInfo:
    size = plan.dataset.sizes[id] if plan.config.membership.is_due(id, 1) else 0
    spent = plan.extension.spent.get(id) if plan.extension else None
    client = ClientInfo(
        id, plan.model_name(id), size, max(spent, unspent or 0) if spent else unspent
    )
    if kept := plan.kept_sums.get(id):
        return replace(client, examples=kept["examples"], epsilon=spent, sums_from=kept["run"])
    return client

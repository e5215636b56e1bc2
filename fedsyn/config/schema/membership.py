"""[membership]."""

import re
from typing import Self

from pydantic import field_validator, model_validator

from fedsyn.config.schema.base import Count, File, Settings


class MembershipConfig(Settings):
    """These keys say who takes part when."""

    joins: dict[str, Count] = {}
    """This table maps a client's id to the round in which it joins, as in `{ 3 = 2 }`."""
    withdrawn: dict[str, Count] = {}
    """This table maps a client's id to the first round without it."""
    earlier_run: File | None = None
    """This is the run folder that `--extend` names."""

    @field_validator("joins", "withdrawn")
    @classmethod
    def _is_keyed_by_ids(cls, rounds: dict[str, int]) -> dict[str, int]:
        if not all(re.fullmatch("0|[1-9][0-9]{0,8}", id) for id in rounds):
            raise ValueError("give a round for each client's id, as in { 3 = 2 }")
        return rounds

    @model_validator(mode="after")
    def _joins_first(self) -> Self:
        for id in sorted(self.joins.keys() & self.withdrawn.keys()):
            if self.withdrawn[id] <= self.joins[id]:
                raise ValueError(f"client {id} is withdrawn before it has joined; change a round")
        return self

    def is_withdrawn(self, client: int, round: int) -> bool:
        return self.withdrawn.get(str(client), round + 1) <= round

    def is_due(self, client: int, round: int) -> bool:
        """Whether the client should take part in that round."""
        return self.joins.get(str(client), 1) <= round and not self.is_withdrawn(client, round)

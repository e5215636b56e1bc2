"""[attack]."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedsyn.config.schema.base import NonNegativeInt, Settings, as_list


class AttackConfig(Settings):
    """These keys make simulated clients attack the run."""

    kind: Literal["none", "flip-labels", "scale", "random"] = "none"
    """Unless `none`, attackers `flip-labels`, `scale` their replies, or send `random` ones."""
    clients: Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(min_length=1)] = [0]
    """The clients with these ids attack."""
    factor: Annotated[float, Field(ge=-1e30, le=1e30)] = -10.0
    """A scaled reply is this many times the honest one, and a random reply is as large."""

    @property
    def attackers(self) -> list[int]:
        return [] if self.kind == "none" else sorted(set(self.clients))

    def kind_of(self, client: int) -> str | None:
        return self.kind if self.kind != "none" and client in self.clients else None

"""A request whose replies a cohort reads, and one client's reply to it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fedsyn.protocol.messages import Payload
from fedsyn.server.outliers import Comparison
from fedsyn.server.validation import Shapes
from fedsyn.training.averaging import Weights

if TYPE_CHECKING:
    from fedsyn.server.client_info import ClientInfo
    from fedsyn.server.messenger import Work

T = TypeVar("T")

SumCheck = Callable[["ClientInfo", Weights], str | None]  # returns what is wrong, in words


@dataclass(frozen=True)
class Query:
    kind: str
    payload: Payload
    shapes: Shapes  # of the reply's tensors
    work: "Work" = lambda client: 1
    unit: str = "clients"
    shares_noise: bool = False
    # The last three apply to single replies, which secure aggregation hides.
    bounded: Collection[str] = ()  # the tensors that are weights or logits
    check: SumCheck | None = None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class ClientReply(Generic[T]):
    """It also acts as the pair `weight, value`."""

    client: int  # the client's id
    weight: float  # its fraction of the rows of the clients that replied
    value: T

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weight, self.value))

    def __getitem__(self, index: int) -> Any:
        return (self.weight, self.value)[index]

"""How a strategy changes its clients' training: their loss, their gradients and their reply."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from fedsyn import Batch, Holder, Payload


class LocalTraining:
    """One round of training at one client, for `cohort.train_with` and `cohort.average_with`."""

    def __init__(self, client: "Holder", request: "Payload") -> None:
        self.client, self.request = client, request

    def start(self) -> None:
        """Prepare for the first step, for example by loading weights that the server has sent."""

    def loss(self, batch: "Batch") -> "Tensor":
        """Return each row's loss. Under DP-SGD a batch is one row, and this may store nothing."""
        return batch.losses

    def correct_gradients(self, parameters: dict[str, "Tensor"]) -> None:
        """Change each parameter's `grad`, after any clipping and noise and before the step."""

    def finish(self) -> "Payload | None":
        """Return the reply. What is now in `client.state` is kept for the client's next round."""
        return None

"""The baseline without collaboration."""

from fedsyn import Strategy


class Local(Strategy):
    """Each client trains alone on its own rows; there is no global model."""

    uses_global_model = False

    def run_round(self, number: int) -> dict[str, float]:
        self.server.clients.sample(number).train()
        return {}

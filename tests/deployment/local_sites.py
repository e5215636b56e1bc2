"""Settings and helpers for the tests of sites on the local grid."""

from pathlib import Path

from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.inspection import status
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.runs.folder import RunFolder

SHORT = ["strategy.name=local", "rounds=1", "clients.epochs=1"]
PRIVATE = [*SHORT, "clients.batch-size=40", "privacy.noise-multiplier=3", "privacy.epsilon=2"]
PRIVATE += ["privacy.public-size=100"]  # so that a noise multiplier spends a known ε
LIMIT = {"max-epsilon": 3, "max-delta": 1e-4, "labels": '["positive", "negative"]'}
MARKER = "zebra7731"
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def site_status(node):
    return status(SiteSettings.of(node, Path()))


def kept_at(node, run):
    return RunFolder(Path(node["state-folder"], "runs", run.read_result()["run_id"]))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


class Recording(LocalGrid):
    messages = None

    def pull_messages(self, message_ids):
        requests = dict(self._waiting)
        replies = super().pull_messages(message_ids)
        self.messages += [(requests[r.metadata.reply_to_message_id], r) for r in replies]
        return replies


class Killed(BaseException):
    pass

"""A site, as each message finds it: its settings, its books, and what it will not do."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import RecordDict

from fedsyn.client.site_ledger import Account
from fedsyn.client.site_settings import SiteSettings
from fedsyn.protocol.messages import MASKING, PROTOCOL, Address, Body, Parcel, Payload
from fedsyn.utils.errors import Declined, InputError, Misconfigured
from fedsyn.utils.files import locked

if TYPE_CHECKING:
    from fedsyn.client.site_run import HostedRun
    from fedsyn.client.worker import Worker

SIMULATIONS_KEYS = {"partition-id", "num-partitions"}
RELEASES = {
    "greet": "readiness",
    "join": "size",
    "mask": "keys",
    "score": "logits",
    "step": "a step's answer",
    "alone": "scores on the server's test rows",
    "evaluate": "scores on the server's test rows",
}


def is_site(node_config: Mapping[str, Any]) -> bool:
    """The node decides this, and never a message."""
    return not node_config.keys() <= SIMULATIONS_KEYS


class Node:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings = settings
        self.account = Account(settings)

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> "Node":
        try:
            return cls(SiteSettings.of(node_config, Path.cwd()))
        except InputError as error:
            raise Misconfigured(
                "Its settings are not valid; its own log says why.", str(error)
            ) from None

    def admit(self, parcel: Parcel) -> None:
        self.account.open()
        run = parcel.address.run
        if [request.address.kind for request in parcel.requests] in (
            ["query.greet"],
            ["query.join"],
        ):
            return
        if not self.account.has_reserved(run):
            raise Declined("It has not joined this run.")
        self.account.check_room()  # its limit may have been lowered
        for request in parcel.requests:
            if (request.address.run, request.address.client) != (run, self.settings.id):
                raise Misconfigured("The request is for another site. Was its id changed?")
            is_training = request.address.kind == "train"
            wants_weights = is_training and "proximal" in json.loads(request.body.values)
            if wants_weights and not self.settings.send_weights:
                raise Declined("It does not send weights.")

    def greet(self, address: Address, terms: Payload) -> Payload:
        """Whether it could take part. This costs it nothing, and tells nothing of its size."""
        if terms.values.get("protocol") != PROTOCOL:
            raise Misconfigured(
                "Its fedsyn and the server's do not match. Install one version on both."
            )
        if self.settings.id < terms.values["config"]["clients"]["count"]:
            self._hosted(address.run, terms.values).check()
        return Payload({"id": self.settings.id})

    def join(self, address: Address, terms: Payload) -> Payload:
        with locked(self.account.folder / ".joining"):
            return Payload(self._hosted(address.run, terms.values).join())

    def finish(self, address: Address, outcome: Payload) -> Payload:
        scores = self._hosted(address.run).finish(address.version, outcome)
        return Payload(scores if self.settings.release_scores else {})

    def worker(self, address: Address) -> "Worker":
        run = self._hosted(address.run)
        if run.folder.status() == "completed":
            raise Declined("The run has ended here.")
        return run.worker

    def record(self, parcel: Parcel, reply: RecordDict) -> None:
        body, action = Body.read(reply), parcel.address.action
        kind = RELEASES.get(action, "weights" if body.tensors else "receipt")
        if action == "finish" and body.decode().values:
            kind = "scores on its own test rows"
        kind += ", masked" if parcel.masking and body.tensors else ""
        keys: Any = reply.get(MASKING)
        self.account.record_release(
            parcel.address.run, kind, body.size + (keys.count_bytes() if keys else 0)
        )

    def record_refusal(self, parcel: Parcel | None, reason: str) -> None:
        with suppress(OSError):  # which may be the very reason
            run = parcel.address.run if parcel else None
            self.account.record_release(run, "refusal or error", len(reason.encode()))

    def _hosted(self, run: str, terms: dict[str, Any] | None = None) -> "HostedRun":
        from fedsyn.client.site_run import HostedRun  # PyTorch is slow to import

        return HostedRun(self.settings, run, terms)

"""A site of a deployment, which admits or declines each message and logs what it sends."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import RecordDict

from fedsyn.client.site_ledger import SiteLedger
from fedsyn.client.site_log import log
from fedsyn.client.site_settings import NO_WEIGHTS, SiteSettings
from fedsyn.protocol.messages import MASKING, PROTOCOL, Body, Payload, RequestBatch, RequestHeader
from fedsyn.utils.errors import Declined, ForServer, InputError, Misconfigured, printable
from fedsyn.utils.files import locked

if TYPE_CHECKING:
    from fedsyn.client.site_run import SiteRun
    from fedsyn.client.worker import Worker

SIMULATION_KEYS = {"partition-id", "num-partitions"}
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
    """Only the node's own config decides this, so that no message can switch its rules off."""
    return not node_config.keys() <= SIMULATION_KEYS


class Site:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings = settings
        self.site_ledger = SiteLedger(settings)

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> "Site":
        try:
            return cls(SiteSettings.of(node_config, Path.cwd()))
        except InputError as error:
            raise Misconfigured(
                "Its settings are not valid; its own log says why.", str(error)
            ) from None

    def admit(self, batch: RequestBatch) -> None:
        self.site_ledger.open()
        run = batch.header.run
        kinds = [request.header.kind for request in batch.requests]
        if kinds in (["query.greet"], ["query.join"]):
            return
        if not self.site_ledger.has_reserved(run):
            raise Declined("It has not joined this run.")
        self.site_ledger.check_room()  # its limit may have been lowered
        for request in batch.requests:
            if (request.header.run, request.header.client) != (run, self.settings.id):
                raise Misconfigured("The request is for another site. Was its id changed?")
            is_training = request.header.kind == "train"
            wants_weights = is_training and "proximal" in json.loads(request.body.values)
            if wants_weights and not self.settings.send_weights:
                raise Declined(NO_WEIGHTS)

    def greet(self, header: RequestHeader, terms: Payload) -> Payload:
        """Check that the site could join. This spends no ε and reveals nothing of its size."""
        if terms.values.get("protocol") != PROTOCOL:
            raise Misconfigured(
                "Its fedsyn and the server's do not match. Install one version on both."
            )
        if self.settings.id < terms.values["config"]["clients"]["count"]:
            from fedsyn.client import site_joining

            site_joining.greet(self._run(header.run, terms.values))
        return Payload({"id": self.settings.id})

    def join(self, header: RequestHeader, terms: Payload) -> Payload:
        from fedsyn.client import site_joining

        with locked(self.site_ledger.folder / ".joining"):
            return Payload(site_joining.join(self._run(header.run, terms.values)))

    def finish(self, header: RequestHeader, outcome: Payload) -> Payload:
        from fedsyn.client import site_saving

        return Payload(site_saving.finish(self._run(header.run), header, outcome))

    def worker(self, batch: RequestBatch) -> "Worker":
        run = self._run(batch.header.run)
        if run.folder.status() == "completed":
            raise Declined("The run has ended here.")
        if any(request.header.action == "held_out" for request in batch.requests):
            raise Declined("It scores its held-out rows only when the run ends.")
        steps = [r.body.values for r in batch.requests if r.header.action == "step"]
        scores = any(json.loads(values)["step"] == "score_alone" for values in steps)
        if scores and not run.asked.federation.score_sites:
            raise Declined("The run does not score its sites.")
        return run.worker

    def record(self, batch: RequestBatch, reply: RecordDict) -> None:
        body, action = Body.read(reply), batch.header.action
        kind = RELEASES.get(action, "weights" if body.tensors else "receipt")
        if action == "finish" and body.decode().values:
            kind = "scores on its own test rows"
        kind += ", masked" if batch.masking and body.tensors else ""
        keys: Any = reply.get(MASKING)
        size = body.size + (keys.count_bytes() if keys else 0)
        usage: Any = reply.get("usage", {})
        facts = {"spent": usage.get("epsilon"), "spent_by_own_noise": usage.get("own_noise")}
        if action == "join":
            facts |= self._acceptance(batch.header.run)
        self.site_ledger.record_release(batch.header.run, kind, size, **_about(batch), **facts)

    def record_refusal(self, batch: RequestBatch | None, sent: str, error: Exception) -> None:
        """Another library's message may quote a row, so that stays out of the record."""
        reason = str(error) if isinstance(error, ForServer) else sent
        verdict = "declined" if isinstance(error, ForServer) else "failed"
        facts = (_about(batch) if batch else {}) | {"verdict": verdict, "reason": reason}
        with suppress(OSError):  # a failing disk may be the reason for the refusal
            run = batch.header.run if batch else None
            self.site_ledger.record_release(run, "refusal or error", len(sent.encode()), **facts)

    def _acceptance(self, run: str) -> dict[str, Any]:
        cost = next(own for own in self.site_ledger.reservations() if own.run == run)
        epsilon = self.site_ledger.counted(cost)
        reason = "It has no guarantee for the site's rows, which the site's settings allow."
        if epsilon:
            reason = f"It costs at most ε = {epsilon:g} and δ = {cost.delta:g}."
        log(f"Joined the run {run}, of {cost.strategy}. {reason}")
        return {"verdict": "accepted", "reason": reason, "reserved": epsilon}

    def _run(self, run: str, terms: dict[str, Any] | None = None) -> "SiteRun":
        from fedsyn.client.site_run import SiteRun  # PyTorch is slow to import

        return SiteRun(self.settings, run, terms)


def _about(batch: RequestBatch) -> dict[str, Any]:
    """What the record says of a request. The server wrote it, so it may be anything."""
    header = batch.header
    if header.action not in ("greet", "join"):
        return {"round": header.round if type(header.round) is int else None}
    with suppress(ValueError, KeyError, TypeError):
        name = json.loads(batch.requests[-1].body.values)["config"]["strategy"]["name"]
        return {"strategy": printable(str(name)[:200])}
    return {}

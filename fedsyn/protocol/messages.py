"""What travels between server and clients: JSON and safetensors, inside Flower's messages."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.constant import ErrorCode

from fedsyn.utils.errors import printable

if TYPE_CHECKING:
    from torch import Tensor

PROTOCOL = 4  # a site and its server must have the same version
PRETRAINED = ""  # the version of a model that no request has changed
MASKING = "masking"  # the record in which a stage of secure aggregation travels
# Of a sum with shared noise: the number of shares, each tensor's unit, and a name for the noise.
SHARES, GRIDS, DRAW = "shares", "grids", "draw"
DECLINED = ErrorCode.MOD_FAILED_PRECONDITION  # the code of an error reply that is a refusal


@dataclass(frozen=True)
class Payload:
    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, "Tensor"] = field(default_factory=dict)


@dataclass(frozen=True)
class Body:
    """A payload as bytes, serialised once for all its recipients."""

    values: bytes
    tensors: bytes

    @classmethod
    def of(cls, payload: Payload) -> "Body":
        values = json.dumps(payload.values, ensure_ascii=False, separators=(",", ":")).encode()
        return cls(values, _safetensors().save(payload.tensors) if payload.tensors else b"")

    @classmethod
    def read(cls, content: Any, prefix: str = "") -> "Body":
        tensors = content.get(f"{prefix}tensors")
        return cls(content[f"{prefix}values"]["json"], tensors["file"].data if tensors else b"")

    @property
    def size(self) -> int:
        """The traffic that results report. Addressing is left out, as it depends on the engine."""
        return len(self.values) + len(self.tensors)

    @cached_property
    def digest(self) -> str:
        return "".join(hashlib.sha256(part).hexdigest() for part in (self.values, self.tensors))

    @cached_property
    def records(self) -> dict[str, Any]:
        records: dict[str, Any] = {"values": ConfigRecord({"json": self.values})}
        if self.tensors:  # as an array, which alone a SuperLink cuts into pieces
            file = Array("uint8", (len(self.tensors),), "safetensors", self.tensors)
            records["tensors"] = ArrayRecord({"file": file})
        return records

    def decode(self) -> Payload:
        tensors = _safetensors().load(self.tensors) if self.tensors else {}
        return Payload({**json.loads(self.values)}, tensors)


@dataclass(frozen=True)
class RequestHeader:
    """Whom a request is for, and the state that it starts from."""

    run: str  # our own id; Flower's changes whenever an app is submitted
    kind: str  # Flower's message type
    client: int = 0
    request: str = ""  # the same for a repeated request, and the source of its randomness
    round: int = 0
    version: str = PRETRAINED  # the key of the last request that changed this client's model
    key: str = ""  # turn-action-digest: equal only for the same request of the same version
    kept: str = PRETRAINED  # the version in the server's checkpoint
    settled: int = 0  # the last turn before that checkpoint
    scored: str = ""  # the key of the request whose texts this client still holds
    cache_key: str = ""  # encrypts what a client keeps of its embeddings; new in every attempt
    # For a simulated client alone:
    folder: str = ""  # where it finds the config, its rows and its state
    fingerprint: str = ""  # of the rows and their partition, unless they are private
    data_folder: str = ""  # FEDSYN_DATA_DIR, since a cluster's workers lack our environment

    def __post_init__(self) -> None:
        """These name files. A key of another action would replay what that one stored."""
        version = r"(\d+-(train|distil|load)-[0-9a-f]+)?"
        forms = [
            ("[0-9a-f]{32}", self.run),
            (rf"(\d+-{re.escape(self.action)}-[0-9a-f]+)?", self.key),
            (version, self.version),
            (version, self.kept),
            (r"(\d+-score-[0-9a-f]+)?", self.scored),
        ]
        if not all(re.fullmatch(form, name) for form, name in forms):
            raise ValueError("The request's header is malformed.")

    @property
    def action(self) -> str:
        return action_of(self.kind)


@dataclass(frozen=True)
class Request:
    header: RequestHeader
    body: Body


@dataclass(frozen=True)
class RequestBatch:
    """One message. Its requests are handled in order, and the last one is answered."""

    requests: Sequence[Request]
    node: int | None = None  # None: any simulated one
    masking: ConfigRecord | None = None

    @classmethod
    def read(cls, content: Any) -> "RequestBatch":
        count = sum(name.endswith("header") for name in content)
        requests = [
            Request(RequestHeader(**content[f"{prefix}header"]), Body.read(content, prefix))
            for prefix in _prefixes(count)
        ]
        return cls(requests, masking=content.get(MASKING))

    @property
    def header(self) -> RequestHeader:
        return self.requests[-1].header

    @property
    def actions(self) -> str:
        return "+".join(request.header.action for request in self.requests)

    @property
    def size(self) -> int:
        return sum(request.body.size for request in self.requests)

    def content(self) -> RecordDict:
        content = RecordDict({MASKING: self.masking} if self.masking else {})
        for prefix, request in zip(_prefixes(len(self.requests)), self.requests, strict=True):
            # Without its empty fields, a greeting can be read by a site of another version.
            header = {name: own for name, own in asdict(request.header).items() if own != ""}
            content[f"{prefix}header"] = ConfigRecord(header)
            content.update({prefix + name: own for name, own in request.body.records.items()})
        return content


@dataclass(frozen=True)
class Usage:
    """Where a request ran, and the ε spent so far. It is not counted as traffic."""

    device: str
    peak_memory: int | None = None  # not in a private run, where it would tell of the batches
    epsilon: float | None = None
    used_up: bool = False  # its ε left no room for a training, which it therefore skipped
    own_noise: float | None = None  # its ε without the others' shares of the noise
    one_at_a_time: bool | None = None  # true if DP-SGD could not use ghost clipping

    def __post_init__(self) -> None:
        figures = self.peak_memory or 0, self.epsilon or 0, self.own_noise or 0
        if printable(self.device) != self.device or not all(0 <= f < math.inf for f in figures):
            raise ValueError("its usage is out of range")


@dataclass(frozen=True)
class Reply:
    payload: Payload = field(default_factory=Payload)
    usage: Usage | None = None  # None if it loaded no model
    masking: ConfigRecord | None = None

    @classmethod
    def read(cls, content: Any) -> "Reply":
        usage = Usage(**content["usage"]) if "usage" in content else None
        return cls(Body.read(content).decode(), usage, content.get(MASKING))

    def content(self) -> RecordDict:
        content = RecordDict(Body.of(self.payload).records)
        if self.usage:
            known = {key: value for key, value in asdict(self.usage).items() if value is not None}
            content["usage"] = ConfigRecord(known)
        if self.masking:
            content[MASKING] = self.masking
        return content


def action_of(kind: str) -> str:
    return kind.rpartition(".")[2]


def request_id(round: int, action: str, repeat: int = 1) -> str:
    """Seeds derive from this, and ledgers store it, so its form must never change."""
    return f"{round}/{action}/{repeat}"


def key_of(turn: int, kind: str, request: str, version: str, body: Body) -> str:
    digest = hashlib.sha256(f"{request} {version} {body.digest}".encode()).hexdigest()
    return f"{turn}-{action_of(kind)}-{digest[:24]}"


def _prefixes(count: int) -> list[str]:
    return [*(f"{place}/" for place in range(count - 1)), ""]


def _safetensors() -> Any:
    import safetensors.torch  # a site starts a process per message, and some need no PyTorch

    return safetensors.torch

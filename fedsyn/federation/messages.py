"""What travels between server and clients: JSON and safetensors, inside Flower's messages."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
from flwr.app import ConfigRecord, RecordDict
from torch import Tensor


@dataclass(frozen=True)
class Payload:
    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self) -> ConfigRecord:
        values = json.dumps(self.values, ensure_ascii=False, separators=(",", ":")).encode()
        tensors = safetensors.torch.save(self.tensors) if self.tensors else b""
        return ConfigRecord({"values": values, "tensors": tensors})

    @classmethod
    def decode(cls, content: RecordDict) -> "Payload":
        record: Any = content["payload"]
        tensors = safetensors.torch.load(record["tensors"]) if record["tensors"] else {}
        return cls(json.loads(record["values"]), tensors)


def payload_bytes(content: RecordDict) -> int:
    """The traffic that results report. Addressing is left out, as it depends on the engine."""
    record: Any = content["payload"]
    return len(record["values"]) + len(record["tensors"])


@dataclass(frozen=True)
class Address:
    """Whom a request is for, and the state that it starts from."""

    run: str  # our own id; Flower's changes whenever an app is submitted
    folder: str  # where a simulated client finds the config, its rows and its state
    client: int
    version: int  # how many requests have changed this client's model
    request: str  # the same for a repeated request, and the source of its randomness
    round: int
    first: bool  # of the requests to this client, and so the only one that may start its ledger
    fingerprint: str  # of the rows and their partition, which a simulated client derives itself
    data_folder: str  # FEDSYN_DATA_DIR, since a cluster's workers lack our environment

    def encode(self) -> ConfigRecord:
        return ConfigRecord(asdict(self))

    @classmethod
    def decode(cls, content: RecordDict) -> "Address":
        record: Any = content["address"]
        return cls(**record)


@dataclass(frozen=True)
class Usage:
    """Where a request ran, and the ε spent so far. It is not counted as traffic."""

    device: str
    peak_memory: int | None = None  # not in a private run, where it would tell of the batches
    epsilon: float | None = None

    def encode(self) -> ConfigRecord:
        return ConfigRecord(
            {key: value for key, value in asdict(self).items() if value is not None}
        )

    @classmethod
    def decode(cls, content: RecordDict) -> "Usage":
        record: Any = content["usage"]
        return cls(**record)

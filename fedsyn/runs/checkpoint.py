"""The server's state after a round, in one safetensors file that the next round's replaces."""

import json
from collections import Counter, OrderedDict
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedsyn.utils.errors import InputError
from fedsyn.utils.files import durably

FORMAT = 1
OUTLINE = "outline"  # JSON in which each tensor is replaced by its name
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


class Unsavable(Exception):
    """A value cannot be saved in a checkpoint. The argument names its type."""


def write_checkpoint(file: Path, state: dict[str, Any]) -> None:
    freezer = _Freezer()
    outline = json.dumps({name: freezer.freeze(part) for name, part in state.items()})
    tensors = freezer.tensors | {OUTLINE: torch.tensor(np.frombuffer(outline.encode(), np.uint8))}
    with durably(file) as draft:
        safetensors.torch.save_file(tensors, draft, {"fedsyn-format": str(FORMAT)})


class Checkpoint:
    def __init__(self, file: Path) -> None:
        self._to_cpu = False
        try:
            self._stored = safetensors.safe_open(file, "pt")
            is_newer = int(self._stored.metadata()["fedsyn-format"]) > FORMAT
            self._outline = json.loads(self._stored.get_tensor(OUTLINE).numpy().tobytes())
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{file.parent} has no readable checkpoint, so its run cannot resume. Start it "
                "again in a new folder."
            ) from None
        if is_newer:
            raise InputError(f"{file} was written by a newer fedsyn; upgrade to open it.")

    def read(self, part: str, like: Any = None, to_cpu: bool = False) -> Any:
        """Read one part. Models and optimizers within `like` load their state in place."""
        self._to_cpu = to_cpu
        return self._thaw(self._outline.get(part), like)

    def _thaw(self, frozen: Any, like: Any) -> Any:
        if not isinstance(frozen, list):
            return frozen
        kind, content, *more = frozen
        if kind in SEQUENCES:
            own = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
            return SEQUENCES[kind](self._thaw(x, own.get(place)) for place, x in enumerate(content))
        if kind in ("array", "scalar"):
            array = self._stored.get_tensor(content).numpy().copy()
            return array if kind == "array" else array[()]
        if kind == "tensor":
            return self._tensor(content, more[0], like)
        if kind == "dict" and type(like).__name__ != more[0] and more[0] in MAPPINGS:
            like = MAPPINGS[more[0]]()
        if type(like).__name__ != more[0]:
            raise InputError(
                f"The strategy made a {more[0]} during the run, which cannot be made again from "
                "its checkpoint. Make it in __init__, or in a load_state_dict of its own."
            )
        if kind == "object":
            like.load_state_dict(self._thaw(content, like.state_dict()))
            return like
        thawed = copy(like)
        thawed.clear()
        for frozen_key, value in content:
            key = self._thaw(frozen_key, None)
            thawed[key] = self._thaw(value, like.get(key))
        return thawed

    def _tensor(self, name: str, device: str, like: Any) -> Tensor:
        tensor = self._stored.get_tensor(name)
        if isinstance(like, Tensor) and like.requires_grad:  # an optimizer refers to this object
            like.data.copy_(tensor)
            return like
        device = "cpu" if self._to_cpu else device
        return tensor.to(like.device if isinstance(like, Tensor) else device, copy=True)


class _Freezer:
    """Encodes without pickle: a value stays itself or becomes a list that starts with its kind."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, tuple[Tensor, str]] = {}
        self._storages: set[int] = set()

    def freeze(self, value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            shape = "array" if isinstance(value, np.ndarray) else "scalar"
            return [shape, self._keep(torch.tensor(np.array(value, order="C")))]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return ["tensor", self._keep(value), str(value.device)]
        if type(value) in SEQUENCES.values():
            return [kind, [self.freeze(item) for item in value]]
        if isinstance(value, dict):
            return ["dict", [list(map(self.freeze, entry)) for entry in value.items()], kind]
        if hasattr(value, "load_state_dict") and not isinstance(value, type):
            return ["object", self.freeze(value.state_dict()), kind]
        raise Unsavable(kind)

    def _keep(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            own, name = tensor.detach().cpu().contiguous(), str(len(self.tensors))
            storage = own.untyped_storage().data_ptr()
            self.tensors[name] = own.clone() if storage in self._storages else own
            self._storages.add(storage)
            self._names[id(tensor)] = tensor, name  # the reference stops reuse of its id
        return self._names[id(tensor)][1]

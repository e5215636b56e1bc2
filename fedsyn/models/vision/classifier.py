"""An image classifier with the same interface as a text classifier."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from fedsyn.data.images.pixels import Decoder, ImageFormat, Images
from fedsyn.models.classifier import Classifier
from fedsyn.models.vision.augment import augmented
from fedsyn.models.vision.catalogue import build_network
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import RunError
from fedsyn.utils.files import atomically, read_versioned, write_json

FORMAT = 1
DESCRIPTION = "image-model.json"


@dataclass(frozen=True)
class ImageInputs:
    images: Images

    def __len__(self) -> int:
        return len(self.images)

    @property
    def lengths(self) -> np.ndarray:
        return np.ones(len(self), dtype=np.int64)

    def batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {"pixels": torch.from_numpy(self.images.read(rows))}


@dataclass
class ImageClassifier(Classifier):
    tokenizer: ImageFormat
    name: str
    labels: Sequence[str]
    replace_batch_norm: bool = False
    augment: str = "none"
    inference_batch: int = 256

    @classmethod
    def saved(cls, folder: Path, compute: Compute) -> "ImageClassifier":
        about = read_versioned(folder / DESCRIPTION, FORMAT, "an image model")
        format = ImageFormat(**about["images"])
        name, labels, replaced = about["name"], about["labels"], about["replace_batch_norm"]
        network = build_network(name, format, len(labels), replaced)
        safetensors.torch.load_model(network, folder / "model.safetensors")
        return cls(network.to(compute.device), format, compute, name, labels, replaced)

    def save(self, folder: Path) -> None:
        about = {"name": self.name, "labels": self.labels, "images": asdict(self.tokenizer)}
        replaced = {"replace_batch_norm": self.replace_batch_norm}
        with atomically(folder) as draft:
            write_json(draft / DESCRIPTION, {"format": FORMAT, **about, **replaced})
            safetensors.torch.save_model(self.network, str(draft / "model.safetensors"))

    def tokenize(self, inputs: Any) -> ImageInputs:
        if not isinstance(inputs, Images):
            raise RunError(f"{self.name} classifies images, but was given text.")
        return ImageInputs(inputs)

    def probe_batch(self) -> ImageInputs:
        size = self.tokenizer.size
        noise = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
        decoder = Decoder(lambda row: Image.fromarray(noise[row]), 3, self.tokenizer, workers=1)
        return ImageInputs(Images(decoder, np.arange(3)))

    def _run(self, batch: dict[str, Tensor]) -> Tensor:
        format, device = self.tokenizer, self.compute.device
        pixels = batch["pixels"].to(device) / 255
        if self.network.training:
            pixels = augmented(pixels, self.augment)
        statistics = torch.tensor([format.mean, format.deviation], device=device)
        mean, deviation = statistics[..., None, None]
        with self.compute.autocast():
            return self.network(((pixels - mean) / deviation).contiguous()).float()

    @property
    def classes(self) -> int:
        return len(self.labels)

    def _inference_batches(self, inputs: Any) -> Iterator[np.ndarray]:
        rows, size = np.arange(len(inputs)), self.inference_batch
        return (rows[start : start + size] for start in range(0, len(rows), size))

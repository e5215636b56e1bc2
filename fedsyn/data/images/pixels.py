"""Images as arrays of one shape, decoded when they are first needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

MAX_KEPT_BYTES = 2 << 30  # a larger set is decoded again for every batch


@dataclass(frozen=True)
class ImageFormat:
    """A model's input format. It is public, so none of it is measured on training images."""

    channels: int
    size: int
    mean: Sequence[float] = (0.5,)
    deviation: Sequence[float] = (0.5,)
    kept: float = 1.0  # the fraction of the shorter side that the central crop keeps

    def fit(self, image: Image.Image) -> np.ndarray:
        """Crop and resize an image to an array of [channels, size, size]."""
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit pixels instead of scaling them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("L" if self.channels == 1 else "RGB")
        if image.size != (self.size, self.size) or self.kept < 1:
            (width, height), side = image.size, min(image.size) * self.kept
            box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
            image = image.resize((self.size, self.size), Image.Resampling.BILINEAR, box)
        return np.asarray(image).reshape(self.size, self.size, -1).transpose(2, 0, 1)


class Decoder:
    def __init__(
        self, image: Callable[[int], Image.Image], count: int, format: ImageFormat, workers: int
    ) -> None:
        self.format, self._image, self._workers = format, image, workers
        shape = count, format.channels, format.size, format.size
        self._kept = np.empty(shape, np.uint8) if np.prod(shape) <= MAX_KEPT_BYTES else None
        self._known = np.zeros(count, bool)

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self._kept is None:
            distinct, places = np.unique(rows, return_inverse=True)  # augmented views repeat a row
            return self._decode(distinct)[places]
        if len(new := np.unique(rows[~self._known[rows]])):
            self._kept[new], self._known[new] = self._decode(new), True
        return self._kept[rows]

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        def one(row: int) -> np.ndarray:
            return self.format.fit(self._image(row))

        if self._workers == 1:
            return np.stack([one(row) for row in rows.tolist()])
        with ThreadPoolExecutor(self._workers) as pool:  # Pillow releases the GIL
            return np.stack(list(pool.map(one, rows.tolist())))


@dataclass(frozen=True)
class Images:
    decoder: Decoder
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Sequence[int]) -> "Images":
        return Images(self.decoder, self.rows[list(rows)])

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return a uint8 array of [rows, channels, size, size]."""
        return self.decoder.read(self.rows[rows])

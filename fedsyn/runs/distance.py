"""How far a run's synthetic texts lie from real ones: the Fréchet distance of their embeddings."""

import csv
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from fedsyn.data.examples import Text
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.utils.seeds import random_stream
from fedsyn.utils.spreadsheets import as_written

if TYPE_CHECKING:
    from fedsyn.runs.plan import Plan

# Small samples lie further apart, so all three have one size, which only a lack of texts lowers.
SAMPLE_SIZE, SMALLEST_SAMPLE = 500, 20


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁Σ₂)^½) of two samples, as in FID (Heusel et al., 2017).

    With Σᵢ = RᵢᵀRᵢ, the root's trace is the nuclear norm of R₁R₂ᵀ. Unlike a matrix root, that is
    stable when there are fewer rows than dimensions.
    """
    samples = first.astype(np.float64), second.astype(np.float64)
    one, other = (np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1)).R for x in samples)
    shift = np.square(samples[0].mean(0) - samples[1].mean(0)).sum()
    spread = np.square(one).sum() + np.square(other).sum()
    return max(float(shift + spread - 2 * np.linalg.norm(one @ other.T, "nuc")), 0.0)


def distances(
    synthetic: Sequence[Text],
    real: Sequence[Text],
    embed: Callable[[Sequence[Text]], Tensor],
    seed: int,
) -> Record | None:
    """Measure from one half of the real texts to the synthetic ones, and to the other half."""
    size = min(SAMPLE_SIZE, len(synthetic), len(real) // 2)
    if size < SMALLEST_SAMPLE:
        return None

    def drawn(texts: Sequence[Text], count: int, kind: str) -> list[Text]:
        rows = random_stream(seed, "distance", kind).permutation(len(texts))
        return [texts[row] for row in rows[:count]]

    texts = drawn(real, 2 * size, "real") + drawn(synthetic, size, "synthetic")
    half, other_half, generated = np.split(embed(texts).numpy(), 3)
    return {
        "frechet_distance": frechet_distance(half, generated),
        "frechet_distance_real": frechet_distance(half, other_half),
        "sample_size": size,
    }


def measure(
    plan: "Plan", folder: RunFolder, embed: Callable[[str, Sequence[Text]], Tensor]
) -> Record:
    """Return the field `synthetic_set` of result.json, or nothing if there is none to measure."""
    config, columns = plan.config, len(plan.task.text_columns)
    texts = published_texts(folder, columns)
    # The texts of a baseline without clients are its data set. Others are measured on request.
    if not texts and (config.evaluation.embedder or not plan.spec.uses_clients):
        keys = ("text", "text_pair")[:columns]
        texts = [tuple(record[key] for key in keys) for record in folder.read_texts()]
    name = config.evaluation.embedder or config.server.model
    found = distances(texts, plan.task.test.texts, lambda some: embed(name, some), config.seed)
    return {"synthetic_set": {"texts": len(texts), "embedder": name, **found}} if found else {}


def published_texts(folder: RunFolder, columns: int) -> list[Text]:
    """Read the texts of synthetic.csv, which are in its first columns."""
    if not (path := folder.path / "synthetic.csv").is_file():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return [tuple(map(as_written, row[:columns])) for row in list(csv.reader(file))[1:]]

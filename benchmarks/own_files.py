"""What a new user gets: `fedsyn init`, then a run, on public data exported to CSV.

    python benchmarks/own_files.py banking77 --out runs/own
    python benchmarks/own_files.py banking77 --strategy fedstg-plus --epsilon inf --set rounds=2

It needs FEDSYN_DATA_DIR. A frozen embedder gives a text the same vector in every run, so the runs
in one folder share their embeddings and their generated texts. Their times therefore mean nothing.

The manual's pooled fine-tuning is `central` on all-MiniLM-L6-v2, with batches of 32, a linear
schedule and 128 tokens: five epochs at 3e-4 on banking77, and three at 1e-4 on bbc_news.
"""

import argparse
import csv
import hashlib
import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import patch

import numpy as np
import pyarrow.parquet
import safetensors.torch
import torch

import fedsyn
from fedsyn.config.schema import MAIN_METRICS
from fedsyn.models.embedder import Embedder
from fedsyn.models.tokens import Tokens
from fedsyn.utils.files import atomically, remove

# The split that is scored, the names of numbered labels, and what the texts are.
TASKS = {
    "banking77": ("test", None, "customers' messages to their bank"),
    "bbc_news": ("test", None, "news articles"),
    "sst2": ("validation", ["negative", "positive"], "sentences from film reviews"),
    "qqp": ("validation", ["different", "duplicate"], "pairs of questions"),
    "germeval18": ("test", None, "tweets"),
    "go_emotions": ("test", None, "comments from an online forum"),
    "bbc_news+preamble": ("test", None, "news articles"),
}
PREAMBLE_WORDS = 200


def columns_of(task, split):
    source = Path(os.environ["FEDSYN_DATA_DIR"], task, f"{split}.parquet")
    return pyarrow.parquet.read_table(source).to_pydict()


def with_preambles(texts, split):
    """Put other words of product reviews before each text."""
    reviews = columns_of("amazon_reviews", "train" if split == "train" else "validation")["text"]
    words = " ".join(np.random.default_rng(0).permutation(np.array(reviews, dtype=object))).split()
    starts = range(0, len(texts) * PREAMBLE_WORDS, PREAMBLE_WORDS)
    preambles = (" ".join(words[start : start + PREAMBLE_WORDS]) for start in starts)
    return [f"{preamble}\n\n{text}" for preamble, text in zip(preambles, texts, strict=True)]


def exported(task, out):
    """Its training file and its test file."""
    scored, names, _ = TASKS[task]
    files = [out / f"{task}-{split}.csv" for split in ("train", "test")]
    for split, file in zip(("train", scored), files, strict=True):
        if not file.exists():
            columns = columns_of(task.removesuffix("+preamble"), split)
            if names:
                columns["label"] = [names[y] for y in columns["label"]]
            if task.endswith("+preamble"):
                columns["text"] = with_preambles(columns["text"], split)
            with atomically(file) as draft, draft.open("w", newline="", encoding="utf-8") as stream:
                csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])
    return files


def initialised(task, out, strategy=None, epsilon=math.inf):
    """The config that `fedsyn init` writes."""
    config, (train, test) = (
        out / f"{task}-{strategy or 'default'}-{epsilon:g}.toml",
        exported(task, out),
    )
    options = ["--test", test, "--about", TASKS[task][2], "--out", config]
    options += ["--strategy", strategy] if strategy else []
    options += ["--epsilon", str(epsilon)] if epsilon < math.inf else []
    remove(config)
    subprocess.run([sys.executable, "-m", "fedsyn", "init", train, *options], check=True)
    return config


@contextmanager
def sharing_embeddings(file):
    known, embed = {}, Embedder.embed_windows
    stored = safetensors.torch.load_file(file) if file.exists() else {}
    for name in (name for name in stored if name.startswith("keys")):
        vectors = stored[name.replace("keys", "vectors")]
        known.update(zip(map(bytes, stored[name].numpy()), vectors, strict=True))

    def remembering(self, tokens, alone=False):
        is_tuned = hasattr(self.network, "head") and any(
            p.requires_grad for p in self.network.parameters()
        )
        if is_tuned or not len(tokens):
            return embed(self, tokens, alone)
        name, ids = self.network.config.name_or_path.encode(), tokens.columns["input_ids"]
        spans = zip(tokens.starts, tokens.starts + tokens.lengths, strict=True)
        keys = [hashlib.sha256(name + ids[start:end].tobytes()).digest() for start, end in spans]
        new = np.array([row for row, key in enumerate(keys) if key not in known], dtype=np.int64)
        rest = Tokens(tokens.columns, tokens.starts[new], tokens.lengths[new], tokens.pad_id)
        known.update(zip((keys[row] for row in new), embed(self, rest, alone), strict=True))
        return torch.stack([known[key] for key in keys])

    try:
        with patch.object(Embedder, "embed_windows", remembering):
            yield
    finally:
        stored = {}
        for width in {len(vector) for vector in known.values()}:
            own = {key: vector for key, vector in known.items() if len(vector) == width}
            keys = np.frombuffer(b"".join(own), np.uint8).reshape(len(own), -1)
            stored[f"keys{width}"] = torch.tensor(keys)
            stored[f"vectors{width}"] = torch.stack(list(own.values()))
        if stored:
            safetensors.torch.save_file(stored, file)


def spread(values):
    return f"{fmean(values):.3f} ± {stdev(values):.3f}" if len(values) > 1 else f"{values[0]:.3f}"


def summary(results):
    metric = MAIN_METRICS[results[0]["data"]["problem"]]
    shown = [key for key in (metric, "macro_f1", "micro_ap") if key in results[0]]
    parts = [f"{key} {spread([result[key] for result in results])}" for key in shown]
    parts.append(f"calibration error at most {max(r['calibration_error'] for r in results):.3f}")
    clients = [client for result in results for client in result["clients"]]
    if own := [client[metric] for client in clients if client[metric] is not None]:
        parts.append(f"clients {fmean(own):.3f}")
    if both := [(c[metric], c[f"{metric}_alone"]) for c in clients if f"{metric}_alone" in c]:
        scores = [alone for _, alone in both]
        parts.append(f"alone {fmean(scores):.3f}, at most {max(scores):.3f}")
        if own:
            parts.append(f"least gain {min(score - alone for score, alone in both):+.3f}")
    return ", ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--out", type=Path, default=Path("runs/own-files"))
    parser.add_argument("--strategy")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[math.inf, 8, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    out, lines = given.out.resolve(), []
    tag = hashlib.sha256(" ".join(given.set).encode()).hexdigest()[:6]
    for epsilon in given.epsilon:
        config, results = initialised(given.task, out, given.strategy, epsilon), []
        for seed in given.seeds:
            remove(folder := out / f"{config.stem}-{tag}-seed{seed}")
            settings = [f"seed={seed}", f"generator.cache={out / 'texts'}", *given.set]
            with sharing_embeddings(out / f"{given.task}.safetensors"):
                results.append(fedsyn.run(config, settings, out=folder).record)
        lines.append(f"{given.task}, {results[0]['strategy']}, ε = {epsilon:g}: {summary(results)}")
        print(lines[-1], flush=True)
    print("\n".join(["", *lines]))


if __name__ == "__main__":
    main()

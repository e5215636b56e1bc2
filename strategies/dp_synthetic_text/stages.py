"""The server's stages. All that they read has left the data holder within ε."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from fedsyn import Codes, RunFolder, Sample, Server, Supervised, read_versioned, write_json

FORMAT = 1
HISTOGRAM = "histogram.json"


class Synthesis:
    def __init__(self, server: Server) -> None:
        self.codes = Codes.of(server.config.data, server.labels)
        self._server, self._folder = server, server.folder
        earlier = server.config.generator.from_run
        self._tuned = self._written = RunFolder(earlier) if earlier else server.folder

    def keep(self, counts: Sequence[float]) -> None:
        """Save the language model and the noisy histogram, so that no stage needs the rows."""
        self._server.clients.export()
        content = {"format": FORMAT, "columns": self.codes.columns, "counts": list(counts)}
        write_json(self._folder.path / HISTOGRAM, content)

    def generate(self) -> dict[str, float]:
        server, config = self._server, self._server.config
        counts = read_versioned(self._tuned.path / HISTOGRAM, FORMAT, "a run folder")["counts"]
        cells = np.repeat(
            np.arange(len(counts)), allocate(counts, config.generator.texts_per_round)
        )
        # A model without a chat template gets the request, and a line break before its reply.
        requests = [self.codes.prompt(cell).removesuffix("\n") for cell in range(len(self.codes))]
        server.use_generator(self._tuned.model(0), requests)
        records = list(map(self._record, server.generate(len(cells), cells.tolist())))
        server.close()
        self._folder.add_texts(records)
        self._written = self._folder
        column = server.text_columns[0]
        rows = [{column: r["text"], **r["code"], "perplexity": r["perplexity"]} for r in records]
        server.publish_rows(rows)
        perplexities = [record["perplexity"] for record in records] or [0.0]
        return {"perplexity": fmean(perplexities), "perplexity_std": pstdev(perplexities)}

    def classify(self, passes: int) -> dict[str, float]:
        """The label's classifier is the run's model. Return the accuracy of each attribute's."""
        server, test, scores = self._server, self._server.test, {}
        if not (records := list(self._written.read_texts())):
            return {}  # the generator's tally ends the run
        texts = [(record["text"],) for record in records]
        for place, (column, names) in enumerate(self.codes.columns.items()):
            ids = {name: number for number, name in enumerate(names)}
            objective = Supervised(torch.tensor([ids[r["code"][column]] for r in records]))
            model = server.new_model(server.config.server.model, names) if place else server.model
            server.fit_afresh(model, texts, objective, passes, lambda done: 1.0)
            if place:
                predicted = model.logits(model.read(test)).argmax(1).numpy()
                scores[f"accuracy_{column}"] = float(
                    np.mean(predicted == test.label_columns[:, place])
                )
                model.save(self._folder.path / "attributes" / str(place))
        return scores

    def _record(self, sample: Sample) -> dict[str, Any]:
        (completion,), code = sample.trace, self.codes.values(sample.label)
        return {
            "round": self._server.config.rounds,
            "label": next(iter(code.values())),
            "text": " ".join(sample.text[0].split()),
            "code": code,
            "perplexity": math.exp(-completion.log_prob / len(completion.token_ids)),
        }


def allocate(counts: Sequence[float], total: int) -> np.ndarray:
    """Divide `total` by largest remainder. Noisy counts may be negative, even all of them."""
    weights = np.maximum(counts, 0.0) if max(counts) > 0 else np.ones(len(counts))
    quotas = total * weights / weights.sum()
    parts = np.floor(quotas).astype(np.int64)
    parts[np.argsort(parts - quotas, kind="stable")[: total - parts.sum()]] += 1
    return parts

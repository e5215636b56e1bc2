"""The server's side of DP synthetic text. All that it reads has left the holder within ε."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

import numpy as np
import torch

from fedsyn.config.schema import Config
from fedsyn.data.codes import Codes, allocate
from fedsyn.generation.generator import Sample
from fedsyn.generation.prompts import Prompts
from fedsyn.runs.defaults import inheriting
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.training.objectives import Supervised
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import read_versioned, write_json
from fedsyn.utils.spreadsheets import write_csv

if TYPE_CHECKING:
    from fedsyn.runs.plan import Plan
    from fedsyn.server.server import Server

FORMAT = 1
HISTOGRAM, TEXTS = "histogram.json", "synthetic.csv"


def code_prompts(codes: Codes) -> Prompts:
    """A model without a chat template gets the request, and a line break before its reply."""
    requests = [codes.prompt(cell).removesuffix("\n") for cell in range(len(codes))]
    return Prompts("", "{label}", requests, {}, [""], [])


def check_earlier_run(config: Config, earlier: RunFolder, stage: str) -> Config:
    """A later stage inherits its ε, so it must be of the same rows under the same terms."""
    needed = earlier.path / (HISTOGRAM if stage == "generate" else TEXTS)
    if not needed.is_file():
        raise InputError(
            f"To start at {stage!r}, {earlier.path} needs a {needed.name}; name another."
        )
    free = {"data": {"max_length", "test_limit", "workers"}}
    stored = earlier.read_config()
    before, now = (c.model_dump(exclude=free) for c in (stored, inheriting(config, stored)))
    for table in ("data", "privacy", "seed"):  # the seed may decide which rows are for testing
        if before[table] != now[table]:
            raise InputError(
                f"{earlier.path} had another `{table}`. Run its own config.toml, and change only "
                "what the later stages read."
            )
    return config.model_copy(update={"privacy": stored.privacy})


def write_synthetic_set(
    folder: RunFolder, rows: Sequence[Record], config: Config, epsilon: float | None
) -> None:
    """Each row states its guarantee, so that none is passed on without it."""
    terms = guarantee_record(config, [epsilon])
    spent = {"epsilon": terms["epsilon"], "guarantee": in_words(terms)}
    write_csv(folder.path / TEXTS, [row | spent for row in rows])


def ledger_of(run: RunFolder) -> Path:
    """The holder's or, if that run took up another, its copy."""
    return run.ledger(0) if run.ledger(0).exists() else run.ledger()


class Synthesis:
    def __init__(self, server: "Server", plan: "Plan", folder: RunFolder) -> None:
        self.codes = Codes.of(plan.config.data, plan.task.label_names)
        self._server, self._plan, self._folder = server, plan, folder
        self._tuned = self._written = folder

    def inherit(self, earlier: Path) -> None:
        """Take up another run's work, and with it what that run spent."""
        self._tuned = self._written = source = RunFolder(earlier)
        if self._plan.config.dp_guarantee:
            shutil.copyfile(ledger_of(source), self._folder.ledger())

    def keep(self, counts: Sequence[float]) -> None:
        """The tuned model and the noisy histogram: with these, no stage needs the rows again."""
        self._server.clients.export()
        content = {"format": FORMAT, "columns": self.codes.columns, "counts": list(counts)}
        write_json(self._folder.path / HISTOGRAM, content)

    def generate(self) -> dict[str, float]:
        ProcessGroup.current().shut_down()  # the other ranks' GPUs are needed no longer
        server, config = self._server, self._plan.config
        counts = read_versioned(self._tuned.path / HISTOGRAM, FORMAT, "a run folder")["counts"]
        cells = np.repeat(
            np.arange(len(counts)), allocate(counts, config.generator.texts_per_round)
        )
        server.use_generator(self._tuned.model(0), code_prompts(self.codes))
        records = list(map(self._record, server.generate(len(cells), cells.tolist())))
        server.close()
        self._folder.add_texts(records)
        self._written = self._folder
        column = self._plan.task.text_columns[0]
        rows = [{column: r["text"], **r["code"], "perplexity": r["perplexity"]} for r in records]
        write_synthetic_set(self._folder, rows, config, server.epsilon)
        perplexities = [record["perplexity"] for record in records] or [0.0]
        return {"perplexity": fmean(perplexities), "perplexity_std": pstdev(perplexities)}

    def classify(self, passes: int) -> dict[str, float]:
        """The label's classifier is the run's model. Return the accuracy of each attribute's."""
        server, test, scores = self._server, self._plan.task.test, {}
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

    def _record(self, sample: Sample) -> Record:
        (completion,), code = sample.trace, self.codes.values(sample.label)
        return {
            "round": self._plan.config.rounds,
            "label": next(iter(code.values())),
            "text": " ".join(sample.text[0].split()),
            "code": code,
            "perplexity": math.exp(-completion.log_prob / len(completion.token_ids)),
        }

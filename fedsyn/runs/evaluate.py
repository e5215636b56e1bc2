"""Scoring a run's model on a file of labelled rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedsyn.config.schema import MAIN_METRICS, DataConfig
from fedsyn.data.examples import Examples
from fedsyn.data.labels import is_number
from fedsyn.data.readers import read_held_out
from fedsyn.data.rows import Rows
from fedsyn.problems.single_label import confusion_of
from fedsyn.runs.breakdown import confusion_outcomes, label_outcomes, label_scores
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.saved import SavedModel, advising_options, batches_of, check_model, columns_for
from fedsyn.runs.scores import named_scores, problem_in, score_names
from fedsyn.runs.summary import plain_table
from fedsyn.runs.yardstick import Constant, constant_answer
from fedsyn.utils.errors import InputError, printable

ANY_RANGE = 0.0, 1.0  # a range only sorts rows into strata, which scoring does not use


def evaluate(
    folder: RunFolder,
    file: Path,
    client: int | None,
    text: list[str] | None,
    label: list[str] | None,
    encoding: str | None = None,
) -> Record:
    result = folder.read_result()
    check_model(folder, result, client)
    if result["data"].get("images"):
        raise InputError("`fedsyn evaluate` reads texts. For images, use `fedsyn predict`.")
    names, problem, notes = result["data"]["labels"], problem_in(result), list[str]()
    data, columns = _reading(folder, result, label), columns_for(result, text)
    with advising_options():
        rows = _examples(file, encoding, columns, data, names, notes)
    model = SavedModel(folder, client)
    logits = torch.cat([model.logits(rows.texts[batch]) for batch in batches_of(rows.texts)])
    predicted = model.problem.decode(logits).numpy()
    facts = {
        "rows": len(rows),
        **({} if problem == "single-label" else {"problem": problem}),
        **model.problem.scores(logits, rows.labels),
        **constant_answer(problem, names, rows.labels),
        "labels": names,
    }
    if problem == "single-label":
        facts["confusion"] = confusion_of(predicted, rows.labels, len(names)).tolist()
    elif problem == "multi-label":
        facts["outcomes"] = label_outcomes(predicted, rows.labels).tolist()
    return facts | {"notes": notes}


def _reading(folder: RunFolder, result: Record, label: list[str] | None) -> DataConfig:
    """Return how the run read its labels. A site's folder has no config, so its result tells."""
    problem = problem_in(result)
    if (folder.path / "config.toml").is_file():
        data = folder.read_config().data
    else:
        reading = {"labels": result["data"]["labels"]} | result["data"].get("reading", {})
        data = DataConfig.model_construct(problem=problem, **reading)
    if label and len(label) > 1 and problem != "multi-label":
        raise InputError(f"A {problem} run reads one label column; give --label once.")
    given = {"label": label if len(label) > 1 else label[0]} if label else {}
    return data.model_copy(update={"attributes": {}, **given})


def _examples(
    file: Path,
    encoding: str | None,
    text: list[str],
    data: DataConfig,
    names: list[str],
    notes: list[str],
) -> Examples:
    if both := set(text).intersection(data.label_columns):
        raise InputError(f"The column {both.pop()!r} is both --text and --label; change one.")
    table = read_held_out(file, text + data.label_columns, encoding)
    if data.problem == "regression":
        return Rows.of(table, text, data, notes).examples(names, False, ANY_RANGE)
    # A site's file numbers the labels in the order of its own list, which may not be the run's.
    if data.labels and data.labels != names and not any(map(is_number, data.labels)):
        column = table.columns[table.position(data.label_columns[0])]
        table = replace(table, class_names={column: data.labels} | table.class_names)
    return Rows.of(table, text, data, notes).examples(names, True, None)


def describe(facts: Record) -> str:
    problem = facts.get("problem", "single-label")
    scores, metric = named_scores(problem, facts), MAIN_METRICS[problem]
    if constant := Constant.of(problem, facts):
        name = f"{score_names(problem)[metric]} of always {constant.quoted}"
        scores.append([name, f"{constant.scores[metric]:.3f}"])
    sections = [
        plain_table([f"On {facts['rows']:,} rows", ""], scores, left=1),
        "" if problem == "regression" else _by_label(facts),
        "\n".join(f"Note: {printable(note)}" for note in facts["notes"]),
    ]
    return "\n\n".join(filter(None, sections))


def _by_label(facts: Record) -> str:
    outcomes = facts.get("outcomes") or confusion_outcomes(facts["confusion"])
    header = ["label", "rows", "precision", "recall", *["F1"] * ("outcomes" in facts)]
    lines = (
        [name, f"{rows:,}", *("-" if np.isnan(own) else f"{own:.3f}" for own in scores)]
        for name, rows, *scores in zip(facts["labels"], *label_scores(outcomes), strict=True)
    )
    return plain_table(header, (line[: len(header)] for line in lines), left=1)

"""Scoring a run's model on a file of labelled rows."""

from dataclasses import replace
from pathlib import Path

from fedsyn.config.schema import DataConfig
from fedsyn.data.tasks import read_text_task
from fedsyn.models.building import saved_classifier
from fedsyn.problems.single_label import confusion_of
from fedsyn.runs.cards import SCORES
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.predict import check_model, columns_for
from fedsyn.runs.summary import plain_table
from fedsyn.runs.yardstick import commonest_label
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, printable


def evaluate(
    folder: RunFolder, file: Path, client: int | None, text: list[str] | None, label: str | None
) -> Record:
    result = folder.read_result()
    check_model(folder, result, client)
    if result["data"].get("images"):
        raise InputError("`fedsyn evaluate` reads texts. For images, use `fedsyn predict`.")
    labels = result["data"]["labels"]
    has_config = (folder.path / "config.toml").is_file()  # a site's folder has none
    label = label or (folder.read_config().data.label if has_config else None)
    data = DataConfig(train=file, text=columns_for(result, text), label=label, labels=labels)
    task = read_text_task(data, unit_column=None)
    rows, model = task.train, saved_classifier(folder.model(client), Compute.choose())
    logits = model.logits(model.read(rows))
    return {
        "rows": len(rows),
        **model.problem.scores(logits, rows.labels),
        "commonest_label": commonest_label(replace(task, tests={"": rows})),
        "labels": labels,
        "confusion": confusion_of(logits.argmax(1).numpy(), rows.labels, len(labels)).tolist(),
        "notes": task.notes,
    }


def describe(facts: Record) -> str:
    commonest = facts["commonest_label"]
    scores = [[name, f"{facts[key]:.3f}"] for key, name in SCORES.items() if key in facts]
    scores.append([f"accuracy of always {commonest['label']!r}", f"{commonest['accuracy']:.3f}"])
    by_label = []
    for place, (name, row) in enumerate(zip(facts["labels"], facts["confusion"], strict=True)):
        totals = sum(own[place] for own in facts["confusion"]), sum(row)
        shares = (f"{row[place] / total:.3f}" if total else "-" for total in totals)
        by_label.append([name, f"{sum(row):,}", *shares])
    sections = [
        plain_table([f"On {facts['rows']:,} rows", ""], scores, left=1),
        plain_table(["label", "rows", "precision", "recall"], by_label, left=1),
        "\n".join(f"Note: {printable(note)}" for note in facts["notes"]),
    ]
    return "\n\n".join(filter(None, sections))

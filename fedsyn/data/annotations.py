"""Layouts that fix where the labels are: fastText's lines, and annotation tools' exports."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fedsyn.data.decoding import TextFile
from fedsyn.data.table import Stream, Table, as_cell

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# These are Label Studio's kinds of control that label a whole text.
_CONTROLS = ("choices", "rating", "number", "taxonomy")
_BOOKKEEPING = {"annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


def is_fasttext(lines: Sequence[str]) -> bool:
    """A first line without a label is a table's header, as is one whose label ends in a comma."""
    first = _FASTTEXT_LABEL.search(next((line for line in lines if line.strip()), ""))
    return bool(first and not re.search("[,;]", first[1]))


def read_fasttext(file: TextFile) -> Stream:
    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, line in file.lines():
            if line.strip():
                labels = _one_or_list(_FASTTEXT_LABEL.findall(line))
                yield number, [_FASTTEXT_LABEL.sub("", line).strip(), as_cell(labels)]

    return Stream(Table(str(file.path), ["text", "label"], [], []), rows())


def plain_record(record: dict[str, Any]) -> dict[str, Any]:
    """Reduce a record of Label Studio or doccano to its data and labels. Others are kept."""
    annotations = record.get("annotations", record.get("completions"))
    if isinstance(record.get("data"), dict) and isinstance(annotations, list):
        return {"data": record["data"]} | _agreed(_objects(annotations))
    if "annotation_id" in record and "annotator" in record:  # Label Studio's JSON-MIN
        return {key: _minimal(own) for key, own in record.items() if key not in _BOOKKEEPING}
    if isinstance(record.get("Comments"), list):  # doccano
        return {key: own for key, own in record.items() if key != "Comments"}
    return record


def short_names(columns: list[str], wanted: Sequence[str]) -> list[str]:
    """Call `choices.topic` just `choices` if a Label Studio project has no other such control."""
    kinds = [column.partition(".")[0] for column in columns]
    return [
        kind
        if "data" in kinds and kind in _CONTROLS and kinds.count(kind) == 1 and name not in wanted
        else name
        for name, kind in zip(columns, kinds, strict=True)
    ]


def _agreed(annotations: list[dict[str, Any]]) -> dict[str, Any]:
    """Take the ground truth, or else the most common answer. A tie leaves the row unlabelled."""
    done = [own for own in annotations if not (own.get("was_cancelled") or own.get("skipped"))]
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    answers: dict[str, Any] = {}
    for annotation in [own for own in done if own.get("ground_truth")] or done:
        for result in _objects(annotation.get("result")):
            if not isinstance(value := result.get("value"), dict):
                continue
            if "start" in value:
                answers.setdefault("spans", []).append(value)
            elif kind := next((kind for kind in _CONTROLS if kind in value), None):
                answer = json.dumps(_answer(value[kind]))
                votes[f"{kind}.{result.get('from_name')}"][answer] += 1
    for name, counts in votes.items():
        (answer, most), *others = counts.most_common(2)
        answers[name] = None if others and others[0][1] == most else json.loads(answer)
    return answers


def _minimal(value: Any) -> Any:
    """JSON-MIN wraps several choices as {"choices": [...]}, and a rating as [{"rating": 4}]."""
    inner = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(inner, dict) and len(inner) == 1 and (kind := next(iter(inner))) in _CONTROLS:
        return _answer(inner[kind])
    return value


def _answer(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    paths = (own if isinstance(own, list) else [own] for own in value)  # a taxonomy gives paths
    return _one_or_list(sorted("/".join(map(str, path)) for path in paths))


def _one_or_list(labels: list[str]) -> str | list[str] | None:
    return labels if len(labels) > 1 else labels[0] if labels else None


def _objects(value: Any) -> list[dict[str, Any]]:
    return [own for own in value if isinstance(own, dict)] if isinstance(value, list) else []

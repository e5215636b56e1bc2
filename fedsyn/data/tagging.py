"""Recognising files that tag words or spans, which would pass for rows of labelled texts."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fedsyn.data.cells import LABEL_NAMES
from fedsyn.data.table import Table, fold
from fedsyn.utils.errors import InputError

_TAG = re.compile(r"O|[BIESLU]-[A-Za-z][\w.-]*")
_CONLL_U = re.compile(r"\d+([-.]\d+)?(\t[^\t]+){9}")
_WORDS = ("tokens", "words", "token", "word", "sentence", "text")


def refuse_conll(source: object, lines: Sequence[str]) -> None:
    """CoNLL has a word and its tags on each line, and a blank line after each sentence."""
    kept = [line.strip() for line in lines if not line.startswith("# ")]
    if not (rows := [line.split() for line in kept if line]):
        return
    if all(_CONLL_U.fullmatch(line) for line in kept if line) and len(rows) > kept.count("") > 0:
        raise _refusal(source, "tags each word (CoNLL-U)")
    is_even = len(set(map(len, rows))) == 1 and 1 < len(rows[0]) < 20
    has_sentences = 1 < kept.count("") < len(rows) / 2 and any(row[0] in ".。!?" for row in rows)
    has_tags = is_even and any(map(_are_tags, zip(*rows, strict=True)))
    if rows[0][0] == "-DOCSTART-" or has_tags or (is_even and has_sentences):
        raise _refusal(source, "tags each word (CoNLL)")


def refuse_tags(table: Table, wanted: Sequence[str]) -> None:
    """Refuse a table whose labels are tags or spans. One with a label for each text too is fine."""
    columns = dict(zip(map(fold, table.columns), zip(*table.rows, strict=False), strict=False))
    lists = {name: own for name, cells in columns.items() if (own := _lists(cells))}
    lengths = {name: list(map(len, own)) for name, own in lists.items()}
    words = [name for name in _WORDS if name in lists and max(lengths[name]) > 1]
    has_words = any(all(len(c.split()) < 2 for c in columns.get(name, ["a b"])) for name in _WORDS)
    found = {}
    for name, cells in columns.items():
        items = [item for own in lists.get(name, []) for item in own]
        if items and all(map(_is_span, items)):
            found[name] = "marks spans of text, as Label Studio and doccano do for entities"
        elif any(name != own and lengths.get(name) == lengths[own] for own in words):
            found[name] = "tags each word (lists of tokens and tags, as in CoNLL)"
        elif _are_tags(list(map(str, items))) or (has_words and _are_tags(cells)):
            found[name] = "tags each word (CoNLL)"
    labels = {name.partition(".")[0] for name in columns.keys() - found.keys()}
    has_label = labels & {*LABEL_NAMES, "labels", "cats", "choices"}
    for name in map(fold, wanted) if wanted else [] if has_label else found:
        if name in found:
            raise _refusal(table.source, found[name])


def _are_tags(cells: Sequence[str]) -> bool:
    is_tag = [bool(_TAG.fullmatch(cell)) for cell in cells]
    return "O" in cells and sum(is_tag) > max(cells.count("O"), 0.9 * len(cells))


def _is_span(item: Any) -> bool:
    if isinstance(item, dict):
        return "start" in item or "start_offset" in item
    return isinstance(item, list) and list(map(type, item)) == [int, int, str]


def _lists(cells: Sequence[str]) -> list[list[Any]] | None:
    if all(cell.startswith("[") or not cell for cell in cells):
        with suppress(ValueError, RecursionError):
            return [json.loads(cell or "[]") for cell in cells]
    return None


def _refusal(source: object, cause: str) -> InputError:
    return InputError(
        f"{source} {cause}, and does not label texts. fedsyn classifies whole texts; give a file "
        "with a text and its label in each row."
    )

"""The [prompt] that `fedsyn init` drafts for a strategy with a generator."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedsyn.config.tables import TomlTable, merge
from fedsyn.data.examples import Task
from fedsyn.data.readers import read_table
from fedsyn.onboarding.languages import Models
from fedsyn.onboarding.wishes import Wishes
from fedsyn.utils.errors import InputError

EXAMPLES, EXAMPLE_WORDS, EXAMPLE_CHARACTERS = 20, 40, 300


def draft_prompt(task: Task, labels: Sequence[str], models: Models, wishes: Wishes) -> TomlTable:
    """Announce the texts in the reply, which a small model follows better than a request."""
    about = " ".join((wishes.about or "short texts").split()).rstrip(".")
    # A prompt cannot escape braces, so a word in braces becomes an attribute that gives it back.
    braced = {name: [f"{{{name}}}"] for name in re.findall(r"\{(?!label\})([\w-]+)\}", about)}
    about += models.in_language
    examples = _examples(wishes.examples, task) if wishes.examples else []
    start = "\n" if len(task.text_columns) == 2 else '\n- "' if examples else '\n1. "'
    prompt = {
        "system": "",
        "user": f"Give examples of {about}, on the subject of {{label}}.",
        "lead": f"Here are some {'more ' * bool(examples)}{about} about {{label}}:\n{start}",
        "openings": [""],
        **({"examples": examples} if examples else {}),
        "labels": {name: name.replace("_", " ") for name in labels},
        **({"attributes": braced} if braced else {}),
    }
    return merge(prompt, models.prompt_keys)


def _examples(file: Path, task: Task) -> list[str]:
    table = read_table(file, task.text_columns)
    texts = [own for own in zip(*map(table.column, task.text_columns), strict=True) if all(own)]
    if not texts:
        raise InputError(f"{file} has no row with a text.")
    if shared := len(set(texts).intersection([*task.train.texts, *task.test.texts])):
        raise InputError(
            f"{shared:,} text(s) of {file} are also training or test rows. Examples go into "
            "the config, which is public, so give only others."
        )
    starts = (" | ".join(text).split()[:EXAMPLE_WORDS] for text in texts[:EXAMPLES])
    return [" ".join(words)[:EXAMPLE_CHARACTERS] for words in starts]

"""`fedsyn preview`: what the generator writes for each label. It reads no data."""

import tempfile
from pathlib import Path
from uuid import uuid4

from fedsyn.config.schema import Config
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.images.tasks import has_images
from fedsyn.data.tasks import task_without_rows
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.runtime.placement import Placement
from fedsyn.strategy import find_strategy
from fedsyn.utils.errors import InputError, printable, suggest
from fedsyn.utils.seeds import random_stream

MAX_LABELS = 20


def preview(config: Config, each: int, only: list[str]) -> str:
    if not (find_strategy(name := config.strategy.name).spec.uses_generator or config.prompt.user):
        return f"{name} prompts no generator, so there is nothing to preview."
    if has_images(data := config.data):
        raise InputError("An image task has no generator, so there is nothing to preview.")
    if not (data.labels or (data.name in BUILTINS and not data.is_own)):
        raise InputError("A preview reads no rows, so list the labels in data.labels.")
    task = task_without_rows(data)
    names = task.label_names
    for name in set(only) - set(names):
        raise InputError(f"There is no label {name!r}. {suggest(name, names)}")
    shown = [names.index(name) for name in dict.fromkeys(only or names[:MAX_LABELS])]
    prompts = Prompts.of(complete_prompt(config.prompt, task), names, len(task.text_columns))

    from fedsyn.generation.backends import GeneratorSpec  # transformers is slow to import

    # Unusable texts are not replaced, so that the user sees how many there are.
    settings = config.generator.model_copy(update={"max_replaced": 0.0})
    spec = GeneratorSpec(settings, prompts, trainable=False)
    if missing_requirements := spec.missing_requirements():
        raise InputError("\n".join(missing_requirements))
    with (
        tempfile.TemporaryDirectory() as folder,
        spec.open(Placement.of(config), config.seed, uuid4().hex, Path(folder)) as (generator, _),
    ):
        labels = [label for label in shown for _ in range(each)]
        samples = generator.write(len(labels), config.seed, labels=labels)

    lines = [prompts.draw(shown[0], random_stream(config.seed)).system]
    for label in shown:
        texts = [" | ".join(sample.text) for sample in samples if sample.label == label]
        lines += ["", f"{names[label]}: {prompts.draw(label, random_stream(config.seed)).user}"]
        lines += [f"  {text}" for text in texts]
        lines += [f"  ({each - len(texts)} of {each} were unusable)"] * (len(texts) < each)
    if not only and len(names) > len(shown):
        lines += ["", f"{len(names) - len(shown):,} more labels; name them with --label."]
    return "\n".join(map(printable, lines)).strip()

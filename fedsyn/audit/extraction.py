"""Whether planted secrets come back from a tuned generator, as in Yue et al. (2023)."""

import math
import os
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.data.secret_canaries import CANDIDATES, Secrets
from fedsyn.generation.backend import Completion
from fedsyn.generation.causal_model import check_causal_model
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import log_probs
from fedsyn.models.hub import load_tokenizer
from fedsyn.models.language import LanguageModel
from fedsyn.models.tokens import MAX_TOKENS
from fedsyn.runs.distance import published_texts
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.tuned_generator import TunedGenerator
from fedsyn.utils.errors import InputError

WITHOUT_SECRETS = "To audit without secrets, set audit.repeats=[]."


def check_secrets(plan: Plan, groups: Sequence[Secrets]) -> None:
    """A secret that the generator cannot read or write whole would pass for a protected one."""
    config, settings = plan.config, plan.config.generator
    if not plan.spec.tunes_generator:
        raise InputError(
            f"{config.strategy.name} fine-tunes no generator on the rows; leave out audit.repeats."
        )
    tokenizer, codes = load_tokenizer(settings.model), Codes.of(config, plan.task.label_names)
    read = written = 0
    for group, secret in ((own, secret) for own in groups for secret in own.repeats):
        text = tokenizer.encode(f" {group.sentence(secret)}", add_special_tokens=False)
        if not reappearances(secret, [tokenizer.decode(text)]):
            raise InputError(f"The model {settings.model!r} cannot read digits. {WITHOUT_SECRETS}")
        code = tokenizer.encode(codes.prompt(codes.cells_of(group.row)[0]))
        read, written = max(read, len(code) + len(text)), max(written, len(text))
    if read > (settings.tuning_length or config.data.max_length):
        raise InputError(f"The secrets need generator.tuning-length={read}. {WITHOUT_SECRETS}")
    if written > settings.max_new_tokens:
        raise InputError(f"The secrets need generator.max-new-tokens={written}. {WITHOUT_SECRETS}")
    check_causal_model(settings, lambda: read)


def extract(plan: Plan, folder: RunFolder, groups: Sequence[Secrets]) -> Record:
    """Return the field `secrets` of audit.json."""
    texts, score = [text for (text,) in published_texts(folder, 1)], likelihoods(plan, folder)
    planted = []
    for group in groups:
        scores = score(group.examples([*group.repeats, *group.alternatives]))
        own, alternatives = np.split(scores, [len(group.repeats)])
        for (secret, repeats), likelihood in zip(group.repeats.items(), own, strict=True):
            rank = 1 + int((alternatives >= likelihood).sum())
            planted.append(
                {
                    "text": group.sentence(secret),
                    "repeats": repeats,
                    "reappearances": reappearances(secret, texts),
                    "rank": rank,
                    "exposure": math.log2(CANDIDATES / rank),  # as in Carlini et al. (2019)
                }
            )
    return {"texts": len(texts), "candidates": CANDIDATES, "planted": planted}


def reappearances(secret: str, texts: Sequence[str]) -> int:
    """Count the texts with its digits in a row, whatever spaces or signs stand between them."""
    pattern = re.compile(r"\W*".join(secret))
    return sum(bool(pattern.search(text)) for text in texts)


def likelihoods(plan: Plan, folder: RunFolder) -> Callable[[Examples], np.ndarray]:
    """Return a function that gives rows' log-likelihoods, less that of their common beginning.

    A token bias is left out: it knows no order of digits, and shows in the reappearances.
    """
    tuned, compute = TunedGenerator.of(folder), plan.placement.generator
    spec = tuned.spec(plan.config.generator)
    opened = InProcessBackend(
        spec.settings.model_copy(update={"int8": False}), compute, spec.adapter
    )
    model = LanguageModel(
        opened.model, opened.tokenizer, compute, tuned.base, tuned.codes, MAX_TOKENS
    )

    @torch.no_grad()
    def score(examples: Examples) -> np.ndarray:
        tokens = model.read(examples)
        # The end token is left out, since `generator.tuning-length` may have cut it off.
        rows = [
            own[:-1].tolist() for own in np.split(tokens.columns["input_ids"], tokens.starts[1:])
        ]
        common = list(os.path.commonprefix(rows))  # noqa: RUF071
        completions = [Completion("", common, row[len(common) :], 0.0) for row in rows]
        return log_probs(opened.model, completions).cpu().numpy()

    return score

"""The notes that the user is shown before a run."""

import os
import sys
from collections.abc import Iterable

import numpy as np

from fedsyn.config.schema import PartitionConfig
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.examples import Examples
from fedsyn.data.labels import is_number
from fedsyn.data.splits import subsample
from fedsyn.models.coverage import poor_coverages
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.extending import notes_on_extension
from fedsyn.runs.plan import Plan
from fedsyn.utils.errors import listing, printable

IN_A_STUDY = "FEDSYN_IN_A_STUDY"  # set for a run whose output goes into a log beside its results
SAMPLED_TEXTS = 1000
MANY_CUT = 0.1
LARGEST_CLIENT_NOISE = 0.02  # per weight of the mean update, relative to the clipping norm


def notes_on(plan: Plan) -> list[str]:
    """Return what the user should know before trusting the result."""
    privacy, sizes = plan.config.dp_guarantee, plan.dataset.sizes
    # The task's own notes count private rows.
    notes = [] if privacy else list(plan.task.notes)
    notes += [*plan.overridden, *plan.public[1], *_on_length(plan), *_on_client_noise(plan)]
    notes += notes_on_extension(plan)
    is_public = len(plan.task.train) and not plan.config.protects_own_rows
    notes += on_language(plan, plan.task.train if is_public else plan.task.test)
    if run := plan.reference:
        notes.append(
            "This low-batch proxy run is NOT PRIVATE: rank settings with it, but do not release "
            f"its model. The reference run ({run['steps']:,} steps of {run['batch_size']:,} at "
            f"σ = {run['noise_multiplier']:.4g}) would spend ε = {round_up(run['epsilon'])} at "
            f"δ = {run['delta']:g}."
        )
    if canary_set := plan.dataset.canary_set:
        notes.append(
            f"The audited client {canary_set.client} holds mislabelled rows, which cost accuracy."
        )
    if attackers := (attack := plan.config.attack).attackers:
        factor = "" if attack.kind == "flip-labels" else f", factor {attack.factor:g}"
        notes.append(f"Client(s) {listing(attackers)} simulate an attack ({attack.kind}{factor}).")
    if plan.config.data.score_on == "validation":
        notes.append("Scores are on validation rows, for choosing settings; none is a result.")
    builtin = BUILTINS.get(plan.task.builtin or "")
    if builtin and builtin.has_phrases and plan.config.evaluation.held_out:
        notes.append("Its rows are phrases of one another, so held-out scores reward memorization.")
    partition = plan.config.partition
    if partition.kind == "iid" and partition.alpha != PartitionConfig().alpha:
        notes.append('partition.alpha has no effect, since partition.kind is "iid".')
    empty = [client for client, size in enumerate(sizes) if not size and plan.is_asked(client)]
    if empty and plan.lists_clients and not plan.deployed:
        notes.append(
            f"The partition leaves {len(empty)} client(s) without rows ({listing(empty)}). "
            "They take no part and have no score."
        )
    if plan.uses_generator and all(map(is_number, plan.prompts.labels)):
        notes.append(
            "The labels are numbers, which tell the generator nothing. Say what each means in "
            f'[prompt.labels], as in: "{plan.task.label_names[0]}" = "a complaint".'
        )
    if plan.uses_generator and plan.config.generator.backend == "openai":
        notes.append(
            "OpenAI's protocol has no top-k and no ban on repeated n-grams, so the server's "
            "defaults stand in for generator.top-k and generator.no-repeat-ngram-size."
        )
    return notes


def notes_for_holder(plan: Plan) -> list[str]:
    """Return notes on a private file. ε does not cover them, so they are never stored."""
    if not plan.config.protects_own_rows:
        return []
    # Where the test rows show the same, `notes_on` has said it.
    language = [] if on_language(plan, plan.task.test) else on_language(plan, plan.task.train)
    return [*plan.task.left_out, *on_persons(plan), *language]


def tell_holder(notes: Iterable[str]) -> None:
    for note in () if IN_A_STUDY in os.environ else notes:
        print(f"Note, for the data's holder alone: {printable(note)}", file=sys.stderr)


def on_language(plan: Plan, examples: Examples) -> list[str]:
    return [
        f"A model reads the texts badly: {coverage}. {coverage.advice}"
        for coverage in poor_coverages(plan.readers, examples.texts)
    ]


def on_persons(plan: Plan) -> list[str]:
    privacy, columns = plan.config.dp_guarantee, plan.task.person_columns
    if not (privacy and columns and plan.lists_clients) or privacy.unit_column:
        return []
    return [
        f"ε is per row. If a column such as {columns[0]!r} names persons who have several rows, "
        "set privacy.unit-column to it, to protect each person as a whole."
    ]


def text_lengths(plan: Plan, examples: Examples, most_texts: int) -> dict[str, float | None]:
    """Give the fractions of a sample that are cut and that take several windows, at the worst."""
    from fedsyn.models.hub import measuring_tokenizer  # transformers is slow to import
    from fedsyn.models.tokens import MAX_TOKENS, set_keep, tokenize

    data, texts = plan.config.data, subsample(examples, most_texts, seed=0).texts
    most = MAX_TOKENS if data.keep == "all" else data.max_length
    cut, in_windows = [], [0.0]
    for tokenizer in map(measuring_tokenizer, set(plan.readers)):
        tokenizer.model_max_length = most + 1
        set_keep(tokenizer, "head")
        lengths = tokenize(tokenizer, texts).lengths
        cut.append(float(np.mean(lengths > most)))
        in_windows += [float(np.mean(lengths > data.max_length))] * (data.keep == "all")
    return {"share_cut": max(cut, default=None), "share_in_windows": max(in_windows)}


def _on_length(plan: Plan) -> list[str]:
    """Truncation is measured on the test rows, which are public."""
    from fedsyn.models.tokens import MAX_TOKENS

    data, test = plan.config.data, plan.task.test
    is_whole = data.keep == "all"
    if is_whole:  # a token holds at least one byte
        sizes = (sum(len(part.encode()) for part in text) for text in test.texts)
        if max(sizes, default=0) <= MAX_TOKENS:
            return []
    is_at_hand = len(test) and not plan.deployed
    share = text_lengths(plan, test, SAMPLED_TEXTS)["share_cut"] if is_at_hand else None
    if not (share and (is_whole or share > MANY_CUT)):
        return []
    limit = f"the limit of {MAX_TOKENS:,}" if is_whole else f"data.max-length, {data.max_length}"
    return [f"{share:.0%} of the scored texts are cut at {limit} tokens."]


def _on_client_noise(plan: Plan) -> list[str]:
    phase = plan.client_level_phase()
    sampled = plan.config.clients.fraction * plan.config.clients.count
    if not phase or phase.noise / sampled <= LARGEST_CLIENT_NOISE:
        return []
    return [
        f"With {sampled:g} clients in a round, each weight of the mean update gets noise of "
        f"{phase.noise / sampled:.2g} times the clipping norm, which will drown it. Use far more "
        "clients, or protect rows instead of whole clients, as fedavg does."
    ]

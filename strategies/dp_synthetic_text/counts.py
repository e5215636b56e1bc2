"""The one noisy sum that clients release beside their fine-tuning: counts of codes and of tokens.

A few steps of DP-SGD read few rows, whereas counting reads them all. Sampling can then favour the
tokens that go with a label, by their pointwise mutual information (PMI) with it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsyn import Codes, Examples, Holder, Payload, Server, TunedGenerator

# Where tokens are counted, a row's vector has these norms in its two parts, and so 1 in all.
CODE_NORM = 0.4
TOKEN_NORM = math.sqrt(1 - CODE_NORM**2)
# Smoothing adds this to every count, so that neither noise nor a rare token passes for evidence.
PSEUDO_COUNT, NOISE_DEVIATIONS = 4.0, 2.0


def release(server: Server, step: Callable[[Holder, Payload], Payload]) -> None:
    """Add up the clients' counts, and record them with the run's generator."""
    codes, labels = Codes.of(server.config, server.labels), len(server.labels)
    has_tokens = server.config.generator.token_bias > 0
    vocabulary = len(server.new_language_model().tokenizer) if has_tokens else 0
    cohort, request = server.clients.everyone(), Payload(codes.columns)
    if server.config.federation.secure_aggregation:  # counts could exceed its range
        most = max(client.examples for client in server.clients.all)
        request.tensors["unit"] = torch.tensor(float(most))
    total = cohort.add_up(step, request, {"counts": [len(codes) + labels * vocabulary]})["counts"]
    counts, tokens = (total * request.tensors.get("unit", 1)).tensor_split([len(codes)])
    pmi = None
    if has_tokens:
        counts, noise = counts / CODE_NORM, cohort.noise_deviation() / TOKEN_NORM
        rows = counts.view(labels, -1).sum(1)
        pmi = smoothed_pmi(tokens.view(labels, -1) / TOKEN_NORM, rows, noise)
    TunedGenerator.record(server.folder, codes, counts.tolist(), pmi)


def histogram(holder: Holder, request: Payload) -> Payload:
    """Every cell gets noise, the empty ones too."""
    codes = Codes(request.values)
    size, vector_of = len(codes), partial(code_shares, codes)
    if holder.config.generator.token_bias:
        model = holder.classifier
        size += len(holder.labels) * len(model.tokenizer)
        vector_of = partial(code_and_token_shares, codes, model, size)
    counts = holder.private_sum(vector_of, size, bound=1.0)
    return Payload(tensors={"counts": counts / request.tensors.get("unit", 1)})


def code_shares(codes: Codes, unit: Examples) -> Tensor:
    return torch.from_numpy(codes.cells_of(unit)).bincount(minlength=len(codes)) / len(unit)


def code_and_token_shares(codes: Codes, model: Any, size: int, unit: Examples) -> Tensor:
    """Return the mean of the rows' sparse vectors. A token counts once in a row."""
    places, values = [codes.cells_of(unit)], [np.full(len(unit), CODE_NORM)]
    vocabulary = (size - len(codes)) // len(codes.labels)
    for label, own in zip(unit.labels.tolist(), model.text_tokens(unit), strict=True):
        distinct = np.unique(own).astype(np.int64)
        places.append(len(codes) + label * vocabulary + distinct)
        values.append(np.full(len(distinct), TOKEN_NORM / math.sqrt(len(distinct))))
    indices, shares = np.concatenate(places)[None], np.concatenate(values) / len(unit)
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices), torch.from_numpy(shares), (size,), check_invariants=True
    )


def smoothed_pmi(tokens: Tensor, rows: Tensor, noise: float) -> Tensor:
    """Return log(observed / expected) for counts [labels, vocabulary], given each label's rows."""
    observed, rows = tokens.clamp(min=0), rows.clamp(min=1)
    expected = (rows / rows.sum())[:, None] * observed.sum(0)
    smoothing = PSEUDO_COUNT + NOISE_DEVIATIONS * noise
    return ((observed + smoothing) / (expected + smoothing)).log()

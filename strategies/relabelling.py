"""Labelling synthetic texts by a ridge regression of the clients' noisy scores on embeddings.

A small generator often disobeys its prompt. The regression corrects that, averages the noise of
many texts' scores, and extends to texts that no client has scored. It costs no further ε.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHRINKAGE = 3.0  # the ridge penalty, as a multiple of the scatter matrix's mean eigenvalue
# The prompts' labels count for this many rows for each unit of the noise's variance. Without
# noise, they decide only for a label that no row has.
PRIOR_ROWS, LEAST_PRIOR_ROWS = 16.0, 0.3
TINY = 1e-12


def whitened(vectors: Tensor) -> Tensor:
    """Return X (XᵀX + λI)⁻¹ of the centred vectors X, which hides what all texts share."""
    centred = vectors - vectors.mean(0)
    scatter = centred.T @ centred
    penalty = SHRINKAGE * scatter.diagonal().mean().clamp(min=TINY)
    return torch.linalg.solve(scatter + penalty * torch.eye(len(scatter)), centred.T).T


def label_weights(scores: Tensor, queries: Tensor, prompted: Tensor, noise: float) -> Tensor:
    """Regress scores [labels, texts] on the texts' `whitened` vectors, giving [labels, width].

    The `prompted` labels are a prior, whose weight grows with the variance of the scores' noise.
    """
    rows = LEAST_PRIOR_ROWS + PRIOR_ROWS * noise**2
    # A row's scores have a norm of 1, and so shrink with the root of the number of texts.
    prior = rows / len(prompted) ** 0.5 * F.one_hot(prompted, len(scores)).T
    return (scores + prior) @ queries


def label_logits(weights: Tensor, vectors: Tensor) -> Tensor:
    """Return [texts, labels]. Each label is standardised, so that its number of rows drops out."""
    logits = F.normalize(vectors - vectors.mean(0), dim=1) @ weights.T
    logits = (logits - logits.mean(0)) / logits.std(0, correction=0).clamp(min=TINY)
    logits = logits - logits.mean(1, keepdim=True)
    return logits / logits.std(correction=0).clamp(min=TINY)

"""Measuring label skew so extreme that no client can learn to tell two labels apart."""

import numpy as np
import torch
from torch import Tensor

from fedsyn import Cohort, Holder, Payload, Step

ROUNDING = 1e-6  # of a secure sum


def label_shares(holder: Holder, request: Payload) -> Payload:
    """Send fractions of the cohort's rows, since counts would outgrow the range of a secure sum."""
    counts = np.bincount(holder.rows.labels, minlength=len(holder.labels))
    shares = torch.from_numpy(counts / request.values["rows"]).float()
    return Payload(tensors={"labels": shares, "commonest": shares.max()[None]})


def label_diversity(cohort: Cohort, step: Step) -> float:
    """It is 0 if every client has one label, and 1 if all have the same commonest one."""
    request = Payload({"rows": sum(client.examples for client in cohort.members)})
    sums = cohort.add_up(step, request, {"labels": [cohort.clients.classes], "commonest": [1]})
    return diversity_of(sums["labels"], sums["commonest"])


def diversity_of(labels: Tensor, commonest: Tensor) -> float:
    """Divide the rows outside their client's commonest label by those outside the overall one.

    So a label that is rare everywhere is not taken for skew.
    """
    within, pooled = labels.sum() - commonest, labels.sum() - labels.max()
    return (within / pooled).item() if pooled > ROUNDING else 1.0

"""Whether the labels are so divided that no client sees enough of two to tell them apart."""

import numpy as np
import torch
from torch import Tensor

from fedsyn import Holder, Payload
from fedsyn.server.cohort import Cohort
from fedsyn.strategy import Step

ROUNDING = 1e-6  # of a secure sum


def label_shares(holder: Holder, request: Payload) -> Payload:
    """Shares of the cohort's rows, since counts would outgrow the range of a secure sum."""
    counts = np.bincount(holder.rows.labels, minlength=len(holder.labels))
    shares = torch.from_numpy(counts / request.values["rows"]).float()
    return Payload(tensors={"labels": shares, "commonest": shares.max()[None]})


def mixing(cohort: Cohort, step: Step) -> float:
    """From 0 if every client has one label, to 1 if all have the same commonest one."""
    request = Payload({"rows": sum(client.examples for client in cohort.members)})
    sums = cohort.add_up(step, request, {"labels": [cohort.clients.classes], "commonest": [1]})
    return mixing_of(sums["labels"], sums["commonest"])


def mixing_of(labels: Tensor, commonest: Tensor) -> float:
    """Rows outside their client's commonest label, over those outside the commonest of all.

    So a label that is rare everywhere is not taken for skew.
    """
    within, pooled = labels.sum() - commonest, labels.sum() - labels.max()
    return (within / pooled).item() if pooled > ROUNDING else 1.0

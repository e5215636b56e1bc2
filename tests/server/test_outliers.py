"""Which replies stand out, and which differences label skew explains."""

import torch

from fedsyn.problems import SINGLE_LABEL
from fedsyn.server.client_info import ClientInfo
from fedsyn.server.outliers import LogitComparison, UpdateComparison, outliers_by_score


def found(comparison, replies, sizes):
    for id, (reply, size) in enumerate(zip(replies, sizes, strict=True)):
        comparison.add(ClientInfo(id, "", size, None), reply)
    return sorted({id for id, _ in comparison.outliers()})


def by_logits(slopes, priors=(0,) * 5):
    random = torch.Generator().manual_seed(0)
    truth, *noises = torch.randn(len(slopes) + 1, 200, 2, generator=random)
    replies = [
        {"logits": slope * (truth + noise / 2) + torch.tensor([prior, -prior])}
        for slope, prior, noise in zip(slopes, priors, noises, strict=True)
    ]
    return found(LogitComparison(SINGLE_LABEL), replies, [100] * len(slopes))


def by_length(lengths, sizes, is_noisy=False):
    replies = [{"w": torch.tensor([3.0, 4 + length])} for length in lengths]
    return found(UpdateComparison({"w": torch.tensor([3.0, 4])}, is_noisy), replies, sizes)


def by_auroc(areas):
    clients = [ClientInfo(id, "", 100, None, "v", {"auroc": own}) for id, own in enumerate(areas)]
    return [id for id, _ in outliers_by_score(clients, 100)]


def test_opposed_or_huge_logits_stand_out():
    assert by_logits([1, -1, 2, 1, 1]) == [1]
    assert by_logits([1, 1, 2, 100, 1]) == [3]


def test_label_priors_and_clients_with_one_label_do_not():
    assert by_logits([1, 3, 0.5, 1, -0.01], priors=[3, 3, 3, -3, -5]) == []
    assert by_logits([1, 1, -1, -1], priors=[0] * 4) == []  # neither side is the majority


def test_an_update_stands_out_if_its_size_does_not_explain_its_length():
    assert by_length([1, -1, 1, 10], [100] * 4) == [3]
    assert by_length([1, -1, 1, 10], [100, 100, 100, 1000]) == []
    assert by_length([1, -1, 1, 10], [100, 100, 100, 10]) == [3]
    assert by_length([1, -1, 1, 10], [100, 100, 100, 10], is_noisy=True) == []


def test_a_backward_ranking_stands_out_only_among_good_ones():
    assert by_auroc([0.8, 0.2, 0.5, 0.9, 0.8]) == [1]
    assert by_auroc([0.55, 0.2, 0.5, 0.6, 0.8]) == []

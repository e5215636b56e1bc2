"""The projection as a GPU draws it."""

import pytest
import torch
from scipy import stats

from fedsyn.privacy.projection import Projection, splitmix64
from fedsyn.runtime import devices


def test_splitmix64_gives_the_published_values():
    values = splitmix64(1234567, 3, torch.device("cpu")).numpy().view("uint64").tolist()
    assert values == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_every_coordinate_is_kept_equally_often_and_on_average_nothing_changes(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    random, values = torch.Generator().manual_seed(0), torch.linspace(-1, 1, 10)
    draws = [Projection(values, 0.3, random) for _ in range(1000)]
    assert all(len(projection.kept.unique()) == 3 for projection in draws)
    assert stats.chisquare(torch.cat([p.kept for p in draws]).bincount()).pvalue > 0.01
    assert torch.stack([p.signs for p in draws]).mean().item() == pytest.approx(0, abs=0.04)
    mean = torch.stack([p.back(p.forward(values[None])[0]) for p in draws]).mean(0)
    assert (mean - values).abs().max() < 0.15

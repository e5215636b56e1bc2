"""The speed benchmarks give both sides the same task."""

import os
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

with mock.patch.dict(os.environ):  # They choose the kernels for the whole process.
    generation_speed, whole_run = map(import_module, ["generation_speed", "whole_run"])


@pytest.mark.parametrize(
    "override",
    ["clients.tuning=lora", "clients.fraction=0.5", "clients.models=['a']", "data.max-length=8"],
)
def test_an_override_that_the_peer_ignores_is_refused(monkeypatch, capsys, override):
    monkeypatch.setattr(sys, "argv", ["whole_run.py", "--only", "fedavg", override])
    with pytest.raises(SystemExit):
        whole_run.main()
    assert f"does not read {override.partition('=')[0]}." in capsys.readouterr().err
    assert not whole_run.unread("share", [override])


def test_only_flowers_fedavg_has_rounds():
    overrides = ["rounds=2", "partition.kind=iid", "clients.count=4"]
    assert [whole_run.unread(part, overrides) for part in ("fedavg", "fedstg")] == [[], ["rounds"]]


@pytest.mark.parametrize("faster", generation_speed.CACHES)
def test_on_a_gpu_compiling_is_not_timed_and_the_faster_cache_counts(monkeypatch, faster):
    compiled = set()

    def took(backend, chats, cache=None):
        is_new = (cache, len(chats)) not in compiled
        compiled.add((cache, len(chats)))
        return 100 * is_new + {None: 1, faster: 2}.get(cache, 4)

    monkeypatch.setattr(generation_speed, "seconds", lambda work: work())
    monkeypatch.setattr(generation_speed, "with_generate", took)
    monkeypatch.setattr(generation_speed, "with_fedsyn", took)
    backend = SimpleNamespace(model=SimpleNamespace(device=torch.device("cuda")))
    for size in (8, 16):
        rates = generation_speed.rates(backend, range(size), generation_speed.CACHES)
        assert rates == (size / 2, size)

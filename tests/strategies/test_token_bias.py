import csv
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from fedsyn import InputError, TunedGenerator, load_config
from fedsyn.data.codes import Codes
from fedsyn.privacy.mechanism import Clipper
from fedsyn.privacy.sums import bounded_sum
from fedsyn.runs.federation import terms_for_sites
from fedsyn.runs.planning import make_plan
from strategies.dp_synthetic_text import counts as counting
from tests.sites import LABELS

TUNING = [LABELS, "strategy.name=federated-generator", "rounds=1", "clients.steps=1"]
TUNING += ["clients.count=2", "generator.texts-per-round=40", "generator.control-code={label} :"]
BIASED = [*TUNING, "generator.token-bias=8", "strategy.federated-generator.last=generate"]


@pytest.fixture(scope="module")
def biased(run_locally):
    return run_locally(*BIASED)


@pytest.fixture(scope="module")
def rows(toy_config):
    return make_plan(load_config(toy_config, TUNING)).task.train


def pmi_of(run):
    return load_file(run.path / "pmi.safetensors")["pmi"]


def test_the_clients_counts_give_the_pmi_of_the_pooled_rows(biased, rows, generator_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(generator_folder)
    counts, sizes = Counter(), np.bincount(rows.labels)
    for (text,), label in zip(rows.texts, rows.labels.tolist(), strict=True):
        tokens = {*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id}
        counts.update({(label, token): len(tokens) ** -0.5 for token in tokens})

    def naive(label, token):
        expected = sizes[label] / sizes.sum() * (counts[0, token] + counts[1, token])
        return math.log((counts[label, token] + 4) / (expected + 4))

    expected = [[naive(label, token) for token in range(len(tokenizer))] for label in (0, 1)]
    assert pmi_of(biased).tolist() == [pytest.approx(own, abs=1e-4) for own in expected]
    assert pmi_of(biased).max() > 0.3
    assert TunedGenerator.of(biased).counts == pytest.approx(sizes, rel=1e-5)


def test_the_papers_codes_are_not_counted_though_their_loss_is(biased, run_locally):
    only_tuned = "generator.control-code=paper", "strategy.federated-generator.last=tune"
    torch.testing.assert_close(pmi_of(run_locally(*BIASED, *only_tuned)), pmi_of(biased))


def test_sites_are_told_to_count_and_check_foresees_the_bytes(biased, toy_config, fedsyn):
    plan = make_plan(load_config(toy_config, BIASED))
    assert terms_for_sites(plan.config, plan.task)["config"]["generator"]["token-bias"] == 8
    with_bias, without = (
        json.loads(fedsyn("check", toy_config, *own, "--json")[1])["estimates"]["bytes_up"]
        for own in (BIASED, TUNING)
    )
    assert with_bias - without == 2 * pmi_of(biased).nbytes


def test_each_text_leans_to_its_own_labels_tokens(biased, generator_folder, fedsyn, tmp_path):
    tokenizer, pmi = transformers.AutoTokenizer.from_pretrained(generator_folder), pmi_of(biased)

    def agreement(file):
        with file.open(encoding="utf-8", newline="") as opened:
            written = list(csv.DictReader(opened))
        tokens = (tokenizer.encode(row["text"], add_special_tokens=False) for row in written)
        said = (["negative", "positive"][pmi[:, own].sum(1).argmax()] for own in tokens)
        return np.mean([label == row["label"] for label, row in zip(said, written, strict=True)])

    # The codes of this barely tuned generator say little, so the counts do the work.
    for name, options in {"on.csv": [], "off.csv": ["generator.token-bias=0"]}.items():
        assert fedsyn("generate", biased.path, *options, "--count", 60, "--out", name)[0] == 0
    assert min(map(agreement, [biased.path / "synthetic.csv", tmp_path / "on.csv"])) > 0.9
    assert agreement(tmp_path / "off.csv") < 0.75


def test_codes_with_attributes_or_in_another_order_keep_their_labels_bias(biased):
    tuned, random = TunedGenerator.of(biased), np.random.default_rng(0)
    codes = Codes({"label": ["negative", "positive"], "thing": ["a", "b", "c"]})
    tuned = replace(tuned, codes=codes, counts=[1.0] * 6)
    assert [tuned.prompts().draw(cell, random).label for cell in range(6)] == [0, 0, 0, 1, 1, 1]
    assert tuned.prompts(["positive", "negative"]).draw(0, random).label == 1


def test_a_private_run_has_one_release_with_its_noise_in_every_count(run_locally, monkeypatch):
    seen, smoothed = [], counting.smoothed_pmi
    monkeypatch.setattr(counting, "smoothed_pmi", lambda *own: seen.append(own) or smoothed(*own))
    public = ["privacy.public-partition=true", "strategy.federated-generator.last=tune"]
    run_locally(*BIASED, *public, "privacy.epsilon=inf")
    run = run_locally(*BIASED, *public, "privacy.epsilon=4", "privacy.reproducible=true")
    (exact, _, none), (noisy, _, deviation) = seen
    noises = []
    for client in (0, 1):
        _, release = json.loads(run.ledger(client).read_text())["entries"]
        noises.append(release["noise"] / counting.TOKEN_NORM)
        assert (release["sample_rate"], release["steps"]) == (1, 1)
    assert none == 0 and deviation == pytest.approx(math.hypot(*noises), rel=0.05)
    assert (noisy - exact).std() == pytest.approx(math.hypot(*noises), rel=0.25)
    assert run.read_result()["epsilon"] <= 4


def test_a_sparse_vector_is_clipped_as_its_dense_form_is():
    """Its three entries at one place have a norm of 3, and not of √3."""
    sparse = torch.sparse_coo_tensor([[1, 1, 1, 2]], [1.0, 1, 1, 4], (4,), check_invariants=True)
    assert bounded_sum([sparse], 4, Clipper(1.0)).tolist() == pytest.approx([0, 0.6, 0.8, 0])


def test_a_run_without_token_counts_cannot_lend_a_bias(run_locally, toy_config):
    earlier = run_locally(*TUNING, "strategy.federated-generator.last=tune")
    again = [*BIASED, f"generator.from-run={earlier.path}"]
    for use in ("strategy.federated-generator.first=generate", "strategy.name=zero-shot"):
        with pytest.raises(InputError, match=r"Set generator\.token-bias = 0"):
            make_plan(load_config(toy_config, [*again, use]))

import csv
import json
import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError
from fedsyn.config.schema import PrivacyConfig, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.models.language import LanguageModel
from fedsyn.onboarding.check import overview
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import trainable
from fedsyn.privacy.step import DpSgd
from fedsyn.runs.planning import make_plan
from fedsyn.runs.tuned_generator import allocate
from fedsyn.training.private import can_ghost_clip
from tests import toy

THINGS = ["film", "plot", "cast"]  # no row is about the cast
OWN = "strategy.dp-synthetic-text"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Three rows in four are positive."""
    folder = tmp_path_factory.mktemp("reviews")
    for name, count in (("train", 400), ("test", 100)):
        rng, lines = random.Random(count), ["text,label,thing"]
        for row in range(count):
            label, thing = "positive" if row % 4 else "negative", THINGS[row // 4 % 2]
            lines.append(f"the {thing} is {rng.choice(toy.WORDS[label])},{label},{thing}")
        (folder / f"{name}.csv").write_text("\n".join(lines))
    return [
        *(f"data.{name}={folder / name}.csv" for name in ("train", "test")),
        *('data.labels=["negative", "positive"]', f"data.attributes.thing={THINGS}"),
        *("strategy.name=dp-synthetic-text", "rounds=1", "clients.epochs=10", f"{OWN}.passes=10"),
        *("clients.batch-size=100", "clients.learning-rate=1e-2", "generator.texts-per-round=200"),
        *("generator.no-repeat-ngram-size=0", "generator.control-code=write {label} :"),
    ]


@pytest.fixture(scope="module")
def private(settings):
    return [*settings, "privacy.epsilon=8", "privacy.reproducible=true"]


@pytest.fixture(scope="module")
def whole(run_locally, private):
    return run_locally(*private, "tracking.report=true")


def synthetic(run):
    with (run.path / "synthetic.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_classifiers_learn_the_label_and_an_attribute_from_private_synthetic_text(whole):
    result, (figures,) = whole.read_result(), whole.lines("metrics.jsonl")
    assert result["accuracy"] > 0.9 and figures["accuracy_thing"] > 0.9
    assert {float(row["epsilon"]) for row in synthetic(whole)} == {result["epsilon"]}
    assert (whole.path / "report.html").is_file()


@pytest.mark.slow
def test_the_histogram_has_noise_in_every_cell_and_is_inside_the_budget(whole):
    entries = json.loads(whole.ledger(0).read_text())["entries"]
    size, training, release = (Phase(e["sample_rate"], e["noise"], e["steps"]) for e in entries)
    assert (release.sample_rate, release.steps) == (1.0, 1)
    spent = whole.read_result()["epsilon"]
    assert epsilon_of([size, training, release], 1e-5) == spent <= 8
    assert 7.8 < epsilon_of([size, training], 1e-5) < spent
    counts = json.loads((whole.path / "histogram.json").read_text())["counts"]
    errors = np.abs(np.array(counts) - [50, 50, 0, 150, 150, 0])
    assert errors.min() > 0 and release.noise / 4 < errors.max() < 4 * release.noise


@pytest.mark.slow
def test_perplexity_is_that_of_the_saved_model(whole):
    model = transformers.AutoModelForCausalLM.from_pretrained(whole.model(0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole.model(0))
    row = next(row for row in synthetic(whole) if len(row["text"].split()) == 4)
    prompt = tokenizer.encode(f"write {row['label']}, {row['thing']} :")
    text = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
    loss = model(
        torch.tensor([prompt + text]), labels=torch.tensor([[-100] * len(prompt) + text])
    ).loss
    assert float(row["perplexity"]) == pytest.approx(math.exp(loss.item()), rel=1e-3)


@pytest.mark.slow
def test_each_stage_runs_alone_and_inherits_what_was_spent(whole, run_locally, private):
    def alone(stage, *more):
        return run_locally(*private, f"{OWN}.first={stage}", f"{OWN}.last={stage}", *more)

    tuned = alone("tune")
    written = alone("generate", f"generator.from-run={tuned.path}")
    taught = alone("classify", f"generator.from-run={written.path}")
    assert [run.read_result()["accuracy"] for run in (tuned, written)] == [None, None]
    assert synthetic(written) == synthetic(whole)
    for key in ("accuracy", "test_loss", "epsilon"):
        assert taught.read_result()[key] == whole.read_result()[key]
    assert overview(make_plan(taught.read_config()))["epsilon"] == whole.read_result()["epsilon"]
    assert not written.ledger(0).exists() and not (tuned.path / "model").exists()
    with pytest.raises(InputError, match="another `privacy`"):
        alone("classify", f"generator.from-run={written.path}", "privacy.epsilon=1")
    with pytest.raises(InputError, match=r"needs a synthetic\.csv"):
        alone("classify", f"generator.from-run={tuned.path}")


def test_without_privacy_the_texts_follow_the_true_proportions(run_locally, settings):
    run = run_locally(
        *settings, "clients.tuning=lora", f"{OWN}.last=generate", "generator.max-replaced=5.0"
    )
    rows = synthetic(run)
    assert sum(row["label"] == "positive" for row in rows) == 150 and len(rows) == 200
    assert {(row["epsilon"], row["guarantee"]) for row in rows} == {("", "no guarantee")}


def test_an_undeclared_attribute_value_is_named(run_locally, settings):
    with pytest.raises(InputError, match=r"line 6: the label 'plot'.*data\.attributes\.thing"):
        run_locally(*settings, 'data.attributes.thing=["film", "cast"]')


@pytest.mark.parametrize(
    ("family", "tuning"), [("gpt2", "full"), ("gpt2", "lora"), ("llama", "lora")]
)
def test_a_long_record_moves_the_sum_by_its_own_clipped_gradient_alone(
    family, tuning, classifier_folder, generator_folder, cpu
):
    name = generator_folder if family == "llama" else classifier_folder(family)
    chosen, codes = TrainingConfig(tuning=tuning, dropout=0.0), Codes({"label": list(toy.WORDS)})
    model = LanguageModel.open(name, codes, 64, cpu, 0, chosen)
    texts = [("good",), ("the film is bad",), ("the very dull plot " * 12,)]
    tokens = model.read(Examples(texts, np.array([1, 0, 0])))
    privacy = PrivacyConfig(max_grad_norm=1e-4, reproducible=True)
    assert can_ghost_clip(name, model, privacy)

    def clipped_sum(rows):
        dp = DpSgd(
            privacy, Budget(Phase(1.0, 1e-15, 1), 1, 1), lambda phase: None, ghost_clipping=True
        )
        units = [np.array([row]) for row in rows]
        for _ in dp.steps(
            model.network, lambda r: model.forward(tokens.batch(r))[:, 0], units, tokens.lengths, 0
        ):
            found = torch.cat([p.grad.flatten() for p in trainable(model.network)])
        return found

    ids = tokens.batch(np.array([2]))["input_ids"]
    own = torch.autograd.grad(model.network(ids, labels=ids).loss, trainable(model.network))
    own = torch.cat([gradient.flatten() for gradient in own])
    moved = clipped_sum([0, 1, 2]) - clipped_sum([0, 1])
    assert own.norm() > 1e-4 and (moved - 1e-4 * own / own.norm()).norm() < 1e-7


@given(st.lists(st.integers(-50, 200), min_size=1, max_size=12), st.integers(0, 500))
def test_each_cell_gets_its_quota_rounded_and_together_they_get_all(counts, total):
    weights = [max(count, 0) for count in counts] if max(counts) > 0 else [1] * len(counts)
    shares = allocate(counts, total).tolist()
    assert sum(shares) == total
    for share, weight in zip(shares, weights, strict=True):
        assert abs(share - Fraction(total * weight, sum(weights))) < 1

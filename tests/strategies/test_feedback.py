import copy
import csv
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from fedsyn import InputError, Payload, load_config
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer
from fedsyn.models.embedder import Embedder
from fedsyn.onboarding.check import overview
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.runs.plan import Plan
from fedsyn.server.cohort import Cohort
from strategies.popri import Popri
from strategies.private_evolution import PrivateEvolution
from tests import toy
from tests.sites import LABELS

# Sharper sampling would leave the generator little disobedience to lose.
UNSHARPENED = ["generator.temperature=1.0", "generator.top-p=1.0"]


@pytest.fixture(scope="module")
def embedder(toy_run):
    """It has learnt what the toy words mean."""
    return str(toy_run.model())


@pytest.fixture(scope="module")
def settings(embedder):
    return lambda name: [LABELS, f"strategy.name={name}", f"strategy.{name}.embedder={embedder}"]


def obedience(rows):
    rows = list(rows)
    return sum(bool(set(r["text"].split()) & set(toy.WORDS[r["label"]])) for r in rows) / len(rows)


def published(run):
    with (run.path / "synthetic.csv").open() as file:
        return list(csv.DictReader(file))


def test_embeddings_are_the_normalised_mean_of_each_text_alone(embedder, cpu):
    texts = [("the film is very very good and bright",), ("bad",), ("the plot is dull",)]
    network = transformers.AutoModel.from_pretrained(embedder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder)
    states = (
        network(**tokenizer(*text, return_tensors="pt")).last_hidden_state[0] for text in texts
    )
    expected = torch.stack([F.normalize(own.mean(0), dim=0) for own in states])
    embed = Embedder.open(embedder, 128, cpu)
    torch.testing.assert_close(embed(texts), expected)
    assert torch.equal(embed(texts, alone=True), torch.cat([embed([text]) for text in texts]))


class Rows:
    """Stands where a holder would, to show a step's vector for each row."""

    def __init__(self, rows, labels):
        self.rows, self.labels = rows, labels

    def embedded_sum(self, name, vector_of, size, bound):
        return torch.stack(
            [vector_of(r[None], y[None]) for r, y in zip(self.rows, self.labels, strict=True)]
        )


def test_a_rows_vote_and_its_scores_are_the_naive_ones():
    torch.manual_seed(0)
    rows, vectors = (F.normalize(torch.randn(count, 8), dim=1) for count in (20, 12))
    labels, groups = torch.arange(20) % 3, torch.arange(12) // 3
    request = Payload(
        {"embedder": ""}, {"vectors": vectors, "labels": groups % 2, "groups": groups}
    )
    votes, scores = (
        step(Rows(rows, labels), request).tensors["scores"]
        for step in (PrivateEvolution.vote, Popri.score)
    )
    for row, label, vote, score in zip(rows, labels, votes, scores, strict=True):
        neighbours = [place for place in range(12) if groups[place] % 2 == label]
        nearest = [max(neighbours, key=lambda place: row @ vectors[place])] if neighbours else []
        assert vote.nonzero().flatten().tolist() == nearest and vote.sum() == len(nearest)
        likeness = (vectors @ row).view(4, 3)
        centred = (likeness - likeness.mean(1, keepdim=True)).flatten() * (groups % 2 == label)
        torch.testing.assert_close(score, centred / centred.norm() if neighbours else centred)


def test_votes_weed_out_the_texts_that_disobey_their_prompt(run_locally, settings):
    own = [*settings("private-evolution"), "strategy.private-evolution.survivors=0.1"]
    run = run_locally(*own, *UNSHARPENED)
    first = (text for text in run.read_texts() if text["round"] == 1)
    assert obedience(first) < 0.85 and obedience(published(run)) == 1
    assert [row["label"] for row in published(run)] == ["negative"] * 6 + ["positive"] * 6
    assert not (run.path / "clients").exists()


def test_preferences_make_the_generator_obey(run_locally, settings):
    own = ["rounds=4", "generator.texts-per-round=300", "generator.learning-rate=1e-3"]
    own += [
        *UNSHARPENED,
        "strategy.popri.passes=10",
        "strategy.popri.beta=0.5",
        "strategy.popri.rejected-rank=10",
        "generator.train-batch-size=4",
    ]
    run = run_locally(*settings("popri"), *own)
    before = obedience(text for text in run.read_texts() if text["round"] == 1)
    assert obedience(published(run)) > before + 0.1 and run.read_result()["accuracy"] > 0.8


@pytest.mark.parametrize(("name", "releases"), [("private-evolution", 3), ("popri", 2)])
def test_each_client_adds_the_whole_noise_and_pays_for_it(
    run_locally, toy_config, settings, monkeypatch, name, releases
):
    sums, add_up = [], Cohort.add_up
    monkeypatch.setattr(Cohort, "add_up", lambda *a: sums.append(add_up(*a)) or sums[-1])
    own = [
        *settings(name),
        "rounds=3",
        "generator.texts-per-round=300",
        "privacy.noise-multiplier=500",
        "privacy.public-start=true",
        "privacy.public-size=100",  # so that the sums are all that is charged
    ]
    run = run_locally(*own)
    result = run.read_result()
    assert sums[-1]["scores"].std() == pytest.approx(500 * 4**0.5, rel=0.3)
    assert len(json.loads(run.ledger(3).read_text())["entries"]) == releases
    spent = epsilon_of([Phase(1.0, 500.0, releases)], 1e-5)
    assert [client["epsilon"] for client in result["clients"]] == [spent] * 4
    assert {float(row["epsilon"]) for row in published(run)} == {spent}
    planned = overview(Plan.of(load_config(toy_config, own)))
    assert (planned["epsilon"], planned["clients"][0]["noise_multiplier"]) == (spent, 500)


def test_a_preference_step_is_the_naive_dpo_step(generator_folder, cpu):
    own = GeneratorConfig(
        model=generator_folder, max_new_tokens=8, lora_dropout=0.0, micro_batch_tokens=20
    )
    backend = InProcessBackend(own, cpu)
    trainer = RewardTrainer(backend.model, own, seed=0)
    texts = backend.complete([Chat("", "write positive film", "")] * 8, 0, lambda _: None)
    pairs = list(zip(texts[::2], texts[1::2], strict=True))
    reference = copy.deepcopy(backend.model)
    for parameter in trainer.parameters:
        parameter.data.normal_(std=0.1)

    def log_prob(model, text):
        ids = torch.tensor([text.prompt_ids + text.token_ids])
        per_token = -F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        return per_token[-len(text.token_ids) :].sum()

    gains = [[log_prob(backend.model, t) - log_prob(reference, t) for t in pair] for pair in pairs]
    loss = sum(-F.logsigmoid(0.3 * (better - worse)) for better, worse in gains) / 4
    expected, found = torch.autograd.grad(loss, trainer.parameters), []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: found.extend(p.grad for p in trainer.parameters)
    )
    trainer.prefer([([a], [b]) for a, b in pairs], 0.3, 0, lambda _: None)
    torch.testing.assert_close(found, list(expected), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [("rounds=1", "2 or more"), ("strategy.popri.completions=3", "from its")],
)
def test_popri_refuses_what_gives_it_nothing_to_learn(toy_config, settings, override, message):
    with pytest.raises(InputError, match=message):
        Plan.of(load_config(toy_config, [*settings("popri"), override]))

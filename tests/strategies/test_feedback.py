import copy
import csv
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

from fedsyn import InputError, Payload, Server, load_config
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer
from fedsyn.models.embedder import Embedder
from fedsyn.onboarding.check import overview
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.privacy.mechanism import Clipper
from fedsyn.privacy.sums import bounded_products
from fedsyn.runs.planning import make_plan
from fedsyn.server.cohort import Cohort
from strategies.popri import Popri
from strategies.private_evolution import PrivateEvolution
from strategies.relabelling import SHRINKAGE, label_logits, label_weights, whitened
from strategies.zero_shot import default_passes
from tests import toy
from tests.sites import LABELS

# Sharper sampling would leave the generator little disobedience to lose.
UNSHARPENED = ["generator.temperature=1.0", "generator.top-p=1.0"]
REPRODUCIBLE = ["privacy.reproducible=true", "privacy.public-start=true"]


@pytest.fixture(scope="module")
def embedder(public_model):
    """It has learnt what the toy words mean."""
    return str(public_model)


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


def table_of(step, rows, labels, queries, mean, persons=None):
    """What a private client of three labels would add its noise to."""
    units = torch.arange(len(rows)) if persons is None else persons
    holder = SimpleNamespace(
        labels="abc",
        embedded_product_sum=lambda name, factors: bounded_products(
            factors, rows, labels, units, Clipper(1.0)
        ),
    )
    request = Payload({"embedder": ""}, {"queries": queries, "mean": mean})
    return step(holder, request).tensors["scores"]


def test_the_tables_by_label_are_the_naive_ones():
    torch.manual_seed(0)
    rows, queries, mean = torch.randn(20, 8), torch.randn(30, 8), torch.randn(8)
    labels, (votes, scores) = torch.arange(20) % 2, torch.zeros(2, 3, 30, dtype=torch.float64)
    for row, label in zip(rows, labels, strict=True):
        similarities = queries @ (row - mean)
        votes[label, similarities.argsort()[-4:]] += 0.5
        scores[label] += similarities / similarities.norm()
    for step, expected in (PrivateEvolution.vote_by_label, votes), (Popri.score_by_label, scores):
        found = table_of(step, rows, labels, queries, mean)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("step", [PrivateEvolution.vote_by_label, Popri.score_by_label])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("rows_each", [1, 4])
def test_a_unit_moves_a_table_by_at_most_one_whatever_the_server_sends(step, scale, rows_each):
    torch.manual_seed(0)
    rows, labels, persons = torch.randn(12, 8), torch.arange(12) % 3, torch.arange(12) // rows_each
    sent = torch.randn(5, 8).repeat(4, 1) * scale, torch.randn(8)  # with ties
    whole = table_of(step, rows, labels, *sent, persons)
    for person in persons.unique():
        rest = persons != person
        moved = (whole - table_of(step, rows[rest], labels[rest], *sent, persons[rest])).norm()
        assert moved <= 1 + 1e-12
        assert moved > 0.999 or (scale, rows_each) != (1.0, 1)


def test_the_labels_weights_are_those_of_a_ridge_regression():
    torch.manual_seed(0)
    vectors, scores = torch.randn(40, 6) + 3, torch.randn(3, 40)
    centred = vectors - vectors.mean(0)
    penalty = SHRINKAGE * centred.square().sum() / 6
    stacked = torch.cat([centred, penalty.sqrt() * torch.eye(6)])
    expected = torch.linalg.lstsq(stacked, F.pad(scores, (0, 6)).T).solution.T
    found = label_weights(scores, whitened(vectors), torch.zeros(40, dtype=torch.long), 0.0)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("row_counts", "noise", "obeying"),
    [((500, 50, 5), 0.0, False), ((50, 50, 50), 1.0, False), ((50, 50, 0), 0.0, True),
     ((5, 5, 5), 100.0, True)],
    ids=["imbalanced", "wrong prompts", "a label without rows", "drowned in noise"],
)  # fmt: skip
def test_rows_label_the_texts_and_prompts_stand_in_for_them(row_counts, noise, obeying):
    torch.manual_seed(0)
    truth, labels = (
        torch.arange(90) % 3,
        torch.arange(3).repeat_interleave(torch.tensor(row_counts)),
    )
    vectors, rows = (torch.eye(8)[y] + torch.randn(len(y), 8) / 10 + 2 for y in (truth, labels))
    queries = whitened(vectors)
    scores = table_of(Popri.score_by_label, rows, labels, queries, vectors.mean(0)).float()
    prompted = truth if obeying else (truth + 1) % 3
    weights = label_weights(scores + noise * torch.randn(3, 90), queries, prompted, noise)
    assert torch.equal(label_logits(weights, vectors).argmax(1), truth)


def test_more_texts_do_not_strengthen_the_prior():
    torch.manual_seed(0)
    rows, vectors = torch.randn(30, 6), torch.randn(21, 6)

    def logits(copies):
        queries = whitened(vectors.repeat(copies, 1))
        scores = table_of(
            Popri.score_by_label, rows, torch.arange(30) % 3, queries, vectors.mean(0)
        )
        weights = label_weights(scores.float(), queries, torch.arange(21 * copies) % 3, 1.0)
        return label_logits(weights, vectors)

    torch.testing.assert_close(logits(1), logits(9), atol=1e-4, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_texts_that_are_all_alike_get_finite_logits(count):
    vectors, prompted = torch.ones(count, 4), torch.zeros(count, dtype=torch.long)
    weights = label_weights(torch.ones(2, count), whitened(vectors), prompted, 1.0)
    assert torch.equal(label_logits(weights, vectors), torch.zeros(count, 2))


@pytest.mark.parametrize("name", ["private-evolution", "popri"])
def test_the_rows_overrule_a_prompt_that_asks_for_the_opposite(run_locally, settings, name):
    swapped = 'prompt.labels={negative="positive", positive="negative"}'
    own = [swapped, *UNSHARPENED, *REPRODUCIBLE, "privacy.noise-multiplier=1", "evaluation.every=2"]
    run = run_locally(*settings(name), *own, f"strategy.{name}.passes=8")
    written = list(run.read_texts())
    assert obedience(written) < 0.5 and obedience(published(run)) > 0.9
    assert sorted(row["text"] for row in published(run)) == sorted({t["text"] for t in written})
    assert run.read_result()["accuracy"] > 0.9


def test_votes_weed_out_the_texts_that_disobey_their_prompt(run_locally, settings):
    own = [*settings("private-evolution"), "strategy.private-evolution.survivors=0.1"]
    own.append("strategy.private-evolution.relabel=false")
    run = run_locally(*own, *UNSHARPENED)
    first = (text for text in run.read_texts() if text["round"] == 1)
    assert obedience(first) < 0.85 and obedience(published(run)) == 1
    assert [row["label"] for row in published(run)] == ["negative"] * 6 + ["positive"] * 6
    assert not (run.path / "clients").exists()


@pytest.mark.parametrize("relabel", ["true", pytest.param("false", marks=pytest.mark.full)])
def test_preferences_make_the_generator_obey(run_locally, settings, relabel):
    own = ["rounds=4", "generator.texts-per-round=300", "generator.learning-rate=1e-3"]
    own += [
        f"strategy.popri.relabel={relabel}",
        "evaluation.every=4",
        *UNSHARPENED,
        "strategy.popri.passes=10",
        "strategy.popri.beta=0.5",
        "strategy.popri.rejected-rank=10",
        "generator.train-batch-size=4",
    ]
    run = run_locally(*settings("popri"), *own)
    before, after = (obedience(t for t in run.read_texts() if t["round"] == n) for n in (1, 4))
    assert after > before + 0.1 and run.read_result()["accuracy"] > 0.8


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
        f"strategy.{name}.passes=1",
        "privacy.public-size=100",  # so that the sums are all that is charged
    ]
    run = run_locally(*own)
    result = run.read_result()
    assert sums[-1]["scores"].std() == pytest.approx(500 * 4**0.5, rel=0.3)
    assert len(json.loads(run.ledger(3).read_text())["entries"]) == releases
    spent = epsilon_of([Phase(1.0, 500.0, releases)], 1e-5)
    assert [client["epsilon"] for client in result["clients"]] == [spent] * 4
    assert {float(row["epsilon"]) for row in published(run)} == {spent}
    planned = overview(make_plan(load_config(toy_config, own)))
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
        make_plan(load_config(toy_config, [*settings("popri"), override]))


@pytest.mark.parametrize(
    ("labels", "texts", "passes"), [(2, 2000, 3), (20, 2000, 5), (77, 2000, 20), (77, 99, 20)]
)
def test_many_labels_or_few_texts_get_more_passes(labels, texts, passes):
    assert default_passes(labels, texts) == passes


def test_zero_shot_learns_from_the_texts_of_all_rounds_when_it_is_scored(run_locally, monkeypatch):
    sizes, fit = [], Server.fit_afresh
    monkeypatch.setattr(Server, "fit_afresh", lambda *a: sizes.append(len(a[2])) or fit(*a))
    own = ["rounds=3", "evaluation.every=2", "generator.texts-per-round=8"]
    run_locally("strategy.name=zero-shot", "strategy.zero-shot.passes=1", *own)
    assert sizes == [16, 24]

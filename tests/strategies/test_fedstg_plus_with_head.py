"""fedstg-plus with a closed-form head among its teachers; clients keep the better model."""

import numpy as np
import pytest
import torch

from fedsyn import Payload, RunError
from fedsyn.config.schema import GeneratorConfig, PromptConfig
from fedsyn.generation.backend import Completion
from fedsyn.generation.generator import REFUSAL, Generator
from fedsyn.generation.prompts import Prompts
from fedsyn.server.cohort import Cohort
from fedsyn.server.head_fitter import HeadFitter
from strategies.fedstg_plus import FedSTGPlus
from strategies.fedstg_plus.augment import with_words
from tests import sites

PLUS = ["strategy.name=fedstg-plus", "strategy.fedstg-plus.final-splices=400", "rounds=1"]
HEAD = [*PLUS, "server.head=ridge", "evaluation.alone=true", sites.LABELS]


@pytest.fixture
def skewed(toy_config, tmp_path):
    """The last client holds one label."""
    return {"config": sites.simulating(toy_config, sites.write_files(tmp_path))}


@pytest.mark.parametrize("secure", ["false", "true"])
@pytest.mark.slow
def test_a_client_learns_the_label_that_it_lacks(run_locally, skewed, secure):
    more = ["clients.count=3", "clients.distil-epochs=4", f"federation.secure-aggregation={secure}"]
    more += ["strategy.fedstg-plus.swaps=0"]  # as `init` writes it
    result = run_locally(*HEAD, *more, **skewed).read_result()
    assert result["clients"][2]["accuracy_alone"] < 0.55
    assert min(client["accuracy"] for client in result["clients"]) > 0.95 < result["accuracy"]


def test_a_client_learns_from_the_global_model_on_its_own_rows(run_locally):
    """It barely trains on its labels, and gets one synthetic text."""
    settings = [
        "clients.steps=1",
        "strategy.fedstg-plus.client-texts=1",
        "clients.distil-epochs=20",
    ]
    clients = run_locally(*HEAD, *settings, "strategy.fedstg-plus.held-out=0").read_result()[
        "clients"
    ]
    assert all(c["accuracy_alone"] < 0.8 < 0.9 < c["accuracy"] for c in clients)


@pytest.mark.parametrize("settings", [PLUS, [*PLUS, "rounds=2"], HEAD], ids=["1", "2", "head"])
@pytest.mark.slow
def test_a_client_that_a_teacher_would_ruin_ends_as_it_would_alone(
    run_locally, monkeypatch, settings
):
    update_with = Cohort.update_with

    def misleading(cohort, step, request):
        update_with(
            cohort, step, Payload(request.values, {"teacher": -10 * request.tensors["teacher"]})
        )

    monkeypatch.setattr(Cohort, "update_with", misleading)
    settings = [*settings, "clients.count=2", "strategy.fedstg-plus.splices=50"]
    supervised = run_locally(*settings)
    alone = run_locally(*settings, "strategy.name=local", "server.head=random")
    for client in (0, 1):
        ours, theirs = (run.model(client) / "model.safetensors" for run in (supervised, alone))
        assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_a_private_client_undoes_a_failed_distillation_at_no_cost(run_locally, public_model):
    private = [*PLUS, sites.LABELS, "privacy.epsilon=50", "privacy.reproducible=true"]
    private += ["clients.count=2", f"clients.models={public_model}", "clients.steps=2"]
    private += ["clients.distil-learning-rate=10", "evaluation.alone=true"]
    supervised, ruined = (
        run_locally(*private, f"strategy.fedstg-plus.held-out={share}").read_result()
        for share in (0.1, 0)
    )
    assert all(c["accuracy"] == c["accuracy_alone"] > 0.8 for c in supervised["clients"])
    assert ruined["client_accuracy_mean"] < 0.6 and ruined["epsilon"] == supervised["epsilon"]


def test_the_ensemble_counts_only_as_far_as_the_rows_bear_it_out(run_locally, monkeypatch):
    teacher, fit = FedSTGPlus._teacher, HeadFitter.fit
    with monkeypatch.context() as patch:
        patch.setattr(FedSTGPlus, "_teacher", lambda *arguments: -teacher(*arguments))
        misled = run_locally(*HEAD, "strategy.fedstg-plus.client-texts=0").read_metrics()[0]
    assert misled["ensemble_weight"] == 0 and misled["accuracy"] > 0.95

    def badly(self, *arguments):
        fit(self, *arguments)
        head = self.model.head
        weight = torch.randn(head.output.weight.shape, generator=torch.Generator().manual_seed(0))
        self.model.set_head(head.with_output(weight, head.output.bias))
        self.leverage = 0.0

    monkeypatch.setattr(HeadFitter, "fit", badly)
    helped = run_locally(*HEAD, "strategy.fedstg-plus.client-texts=0").read_metrics()[0]
    assert helped["ensemble_weight"] >= 0.5 and helped["accuracy"] > 0.85


def test_a_labels_words_are_put_among_a_texts_own():
    random = np.random.default_rng(0)
    made = [with_words(("a b c", "d"), ["lost", "card"], random) for _ in range(2000)]
    assert {second for _, second in made} == {"d"}
    assert {"".join(w for w in first.split() if len(w) == 1) for first, _ in made} == {"abc"}
    assert np.mean(["lost" in first for first, _ in made]) == pytest.approx(0.8, abs=0.03)


class Reciting:
    """A back end that writes these lines in turn, and then the last for ever."""

    def __init__(self, *lines):
        self.lines, self.chats = list(lines), []

    def complete(self, chats, seed, advance):
        self.chats += chats
        lines = [self.lines.pop(0) if len(self.lines) > 1 else self.lines[0] for _ in chats]
        return [Completion(line, [], [], 0.0) for line in lines]


def generator(backend, **prompt):
    prompts = Prompts.of(PromptConfig(user="write {label}", **prompt), ["a", "b"], 1)
    return Generator(backend, prompts, GeneratorConfig(texts_per_round=8))


def test_duplicates_and_refusals_are_replaced_or_dropped():
    lines = ["One.", "one", "As an AI, I have no card.", "two", "Old!", "three", "four", "five"]
    writer = generator(Reciting(*lines, "six", "I cannot assist with that."))
    written = [sample.text[0] for sample in writer.write(8, seed=0, known=[("old",)])]
    assert written == ["One.", "two", "three", "four", "five", "six"]
    assert vars(writer.end_round()) == {"generated": 12, "kept": 6, "replaced": 4, "dropped": 2}


@pytest.mark.parametrize("line", ["the same", "I'm sorry, but I can't help with that."])
def test_a_generator_that_writes_nothing_else_stops_the_run(line):
    with pytest.raises(RunError, match="duplicates, refusals or empty"):
        generator(Reciting(line)).write(8, seed=0, known=[])


@pytest.mark.parametrize(
    "text",
    ["I can't log in.", "I'm sorry, but I cannot pay.", "I cannot create an account", "As an aide"],
)
def test_a_complaint_is_no_refusal(text):
    assert not REFUSAL.search(text)


def test_the_lead_and_the_examples_start_the_reply_and_stay_out_of_the_text():
    backend, examples = Reciting('new"'), ["first {label}", "second", "third"]
    (sample,) = generator(backend, lead='On {label}:\n- "', examples=examples).write(
        1, 0, labels=[1]
    )
    *shown, _, announcement, start = backend.chats[0].lead.split("\n")
    assert len(set(shown)) == 2 and set(shown) < {f'- "{example}"' for example in examples}
    assert (announcement, start, sample.text) == ("On b:", '- "', ("new",))

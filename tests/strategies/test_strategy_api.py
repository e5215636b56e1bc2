"""What a plug-in can use: the public names, features, its own loss, state and named replies."""

import ast
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedsyn
from fedsyn import LocalTraining, Payload, RunError, Spec, Strategy, client_step
from fedsyn.config.schema import TrainingConfig
from fedsyn.models.classifier import Classifier

ROOT = Path(__file__).parents[2]
SHORT = ['data.labels=["negative", "positive"]', "rounds=1", "clients.steps=3", "clients.count=2"]
SHORT += ["clients.dropout=0", "clients.optimizer=sgd", "clients.learning-rate=0.1"]
PRIVATE = ["privacy.noise-multiplier=1", "privacy.reproducible=true", "clients.batch-size=20"]


def test_every_built_in_strategy_imports_from_fedsyn_alone():
    files = [*ROOT.glob("strategies/**/*.py"), *ROOT.glob("docs/examples/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {own.name for node in nodes if isinstance(node, ast.Import) for own in node.names}
    ours = {name for name in modules if name.startswith(("fedsyn", "server_app", "client_app"))}
    assert ours == {"fedsyn"}
    assert all(getattr(fedsyn, name) is not None for name in fedsyn.__all__)


@pytest.mark.parametrize(
    ("family", "tuning"),
    [("bert", "full"), ("distilbert", "lora"), ("bert", "prefix"), ("llama", "full")],
)
def test_features_are_what_the_output_layer_reads(
    classifier_folder, generator_folder, cpu, family, tuning
):
    folder = generator_folder if family == "llama" else classifier_folder(family)
    model = Classifier.pretrained(folder, list("abc"), 16, cpu, 0, TrainingConfig(tuning=tuning))
    tokens = model.probe_batch()
    for alone in (False, True):
        logits = model.output_layer(model.features(tokens, alone))
        torch.testing.assert_close(logits, model.logits(tokens), atol=1e-5, rtol=1e-4)


class Custom(Strategy):
    """Clients train in the way that a test sets."""

    spec = Spec(global_model="none")

    def run_round(self, number):
        self.server.clients.sample(number).train_with()
        return {}


@pytest.fixture
def train(run_locally, monkeypatch):
    def weights(loss, *settings):
        monkeypatch.setattr(Custom, "local_training", type("Own", (LocalTraining,), {"loss": loss}))
        run = run_locally(f"strategy.name={__name__}:Custom", *SHORT, *settings)
        return load_file(run.model(0) / "model.safetensors")

    return weights


def usual(self, batch):
    return batch.losses


@pytest.mark.parametrize("privacy", [[], PRIVATE])
def test_the_usual_loss_gives_the_usual_training(train, run_locally, privacy):
    local = run_locally("strategy.name=local", *SHORT, *privacy)
    expected = load_file(local.model(0) / "model.safetensors")
    torch.testing.assert_close(train(usual, *privacy), expected)


def test_under_privacy_no_rows_loss_sees_another_row(train):
    def coupled(self, batch):
        return batch.losses + (batch.features - batch.features.mean(0)).square().sum(1)

    torch.testing.assert_close(train(coupled, *PRIVATE), train(usual, *PRIVATE))
    assert not torch.allclose(*(train(f)["bert.pooler.dense.bias"] for f in (coupled, usual)))


@pytest.mark.parametrize("reads_weights", [False, True])
def test_a_custom_loss_is_clipped_as_by_microbatches(train, reads_weights):
    def loss(self, batch):
        bias = self.client.classifier.network.classifier.bias
        return batch.losses + batch.features.sum(1) + (9 * bias.sum() if reads_weights else 0)

    found = train(loss, *PRIVATE)
    expected = train(loss, *PRIVATE, "privacy.gradients=one-at-a-time")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert (found["classifier.bias"] - train(usual, *PRIVATE)["classifier.bias"]).abs().max() > 1e-3


@pytest.mark.parametrize("where", ["attribute", "state"])
def test_under_privacy_a_loss_cannot_keep_what_it_sees(train, where):
    def loss(self, batch):
        (vars(self) if where == "attribute" else self.client.state)["seen"] = batch.labels
        return batch.losses

    with pytest.raises(RunError, match="must store nothing"):
        train(loss, *PRIVATE)


def test_a_loss_that_is_a_mean_is_refused(train):
    with pytest.raises(RunError, match="one value for each row"):
        train(lambda self, batch: batch.losses.mean())


class Counting(LocalTraining):
    def finish(self):
        self.client.state["rounds"] = self.client.state.get("rounds", torch.zeros(1)) + 1
        return Payload({"id": self.client.id, "rows": len(self.client.rows)})


class Stateful(Strategy):
    """Clients count their rounds, and train in the usual way in between."""

    spec, local_training = Spec(global_model="none"), Counting

    @client_step
    def rounds(client, request):
        return Payload({"rounds": client.state["rounds"].item()})

    def run_round(self, number):
        cohort = self.server.clients.everyone()
        for reply in cohort.train_with():
            assert (reply.client, reply.weight) == (
                reply.value.values["id"],
                reply.value.values["rows"] / 400,
            )
        cohort.train()
        return {"counted": sum(payload.values["rounds"] for _, payload in cohort.run(self.rounds))}


def test_state_lasts_and_replies_name_their_client_and_weight(run_locally):
    run = run_locally(f"strategy.name={__name__}:Stateful", *SHORT, "rounds=3")
    assert [record["counted"] for record in run.read_metrics()] == [2, 4, 6]


class Careless(LocalTraining):
    def correct_gradients(self, parameters):
        self.drawn = torch.rand(())

    def finish(self):
        weights = self.client.classifier.trained() if self.request.values.get("weights") else {}
        return Payload({"drawn": self.drawn.item()}, weights)


class Scripted(Strategy):
    """A round is whatever a test sets."""

    spec, local_training = Spec(global_model="none", replies="summed"), Careless

    @classmethod
    def releases(cls, rounds, settings):
        return 1

    @client_step
    def spoil(client, request):
        model = client.classifier
        model.load_trained({name: 0 * tensor for name, tensor in model.trained().items()})

    @client_step
    def count(client, request):
        client.private_sum(lambda rows: torch.ones(1), 1, 1.0)

    def run_round(self, number):
        return self.script(self.server.clients.everyone()) or {}


@pytest.fixture
def play(run_locally, monkeypatch):
    def run(script, *settings):
        monkeypatch.setattr(Scripted, "script", staticmethod(script), raising=False)
        return run_locally(f"strategy.name={__name__}:Scripted", *SHORT, *settings)

    return run


def test_a_correction_draws_nothing_from_the_secret_stream(play):
    def script(cohort):
        return {"drawn": cohort.train_with()[0].value.values["drawn"]}

    secret = ["privacy.noise-multiplier=1", "privacy.public-size=200", "clients.batch-size=20"]
    first, second = (play(script, *secret).read_metrics()[0]["drawn"] for _ in range(2))
    assert first == second


def test_a_step_cannot_change_the_model_for_good(play):
    def script(cohort):
        cohort.train()
        cohort.run(Scripted.spoil)

    runs = play(script), play(lambda cohort: cohort.train())
    torch.testing.assert_close(*(load_file(run.model(1) / "model.safetensors") for run in runs))


def test_undeclared_weights_and_sums_that_a_resume_would_repeat_are_refused(play):
    with pytest.raises(RunError, match="needs sends_weights=True"):
        play(lambda cohort: cohort.train_with(Payload({"weights": True})))
    with pytest.raises(RunError, match="cannot spend ε"):
        play(lambda cohort: cohort.update_with(Scripted.count, Payload()), *PRIVATE)


def test_under_secure_aggregation_no_single_reply_leaves_a_client(play):
    run = play(lambda cohort: cohort.train_with(), "federation.secure-aggregation=true")
    usual = play(lambda cohort: cohort.train(), "federation.secure-aggregation=true")
    assert run.read_result()["bytes_up"] == usual.read_result()["bytes_up"]

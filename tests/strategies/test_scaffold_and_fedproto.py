"""Each against its paper's algorithm, written out in plain PyTorch on full batches."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from fedsyn import load_config
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.runs.planning import make_plan
from fedsyn.utils.seeds import random_stream
from strategies.fedproto import projection

RATE, STEPS, ROUNDS, TOLERANCE = 0.1, 2, 3, 1e-5
PLAIN = ["clients.optimizer=sgd", "clients.momentum=0", "clients.weight-decay=0"]
PLAIN += ["clients.dropout=0", "clients.batch-size=400", f"clients.learning-rate={RATE}"]
PLAIN += [f"clients.epochs={STEPS}", f"rounds={ROUNDS}"]
PRIVATE = ['data.labels=["negative", "positive"]', "clients.count=2", "clients.batch-size=50"]
PRIVATE += ["clients.epochs=1", "privacy.reproducible=true"]


def model_of(plan, client):
    config = plan.config
    name = config.clients.model_of(client).name
    return new_classifier(name, plan.task, config, config.clients, plan.compute)


def forward(model, examples):
    """The logits and features, through transformers' own forward pass."""
    seen = []
    hook = model.network.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    logits = model.network(**model.read(examples).batch(np.arange(len(examples)))).logits
    hook.remove()
    return logits, seen[0], torch.from_numpy(examples.labels)


def descend(model, loss, correction=None):
    parameters = dict(model.network.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        parameter.data -= RATE * (gradient + (correction[name] if correction else 0))


def test_scaffold_is_algorithm_1_with_option_2(run_locally, toy_config, classifier_folder):
    settings = [*PLAIN, f"clients.models={classifier_folder('bert')}", "clients.fraction=0.75"]
    settings += ["strategy.name=scaffold", "strategy.scaffold.eta=0.8"]
    plan = make_plan(load_config(toy_config, settings))
    model, sizes = model_of(plan, 0), plan.dataset.sizes
    x = model.trained()
    c, own = {n: 0 * x[n] for n in x}, [{n: 0 * x[n] for n in x} for _ in sizes]
    for number in range(1, ROUNDS + 1):
        sampled = random_stream(plan.config.seed, "sample", number).permutation(4)[:3]
        next_x, next_c = dict(x), dict(c)
        for i in sampled:
            model.load_trained(x)
            for _ in range(STEPS):
                logits, _, labels = forward(model, plan.dataset.examples(i))
                descend(model, F.cross_entropy(logits, labels), {n: c[n] - own[i][n] for n in x})
            for n, y in model.trained().items():
                change = -c[n] + (x[n] - y) / (STEPS * RATE)
                own[i][n] = own[i][n] + change
                next_c[n] = next_c[n] + change * sizes[i] / sum(sizes)
                weight = sizes[i] / sum(sizes[j] for j in sampled)
                next_x[n] = next_x[n] + 0.8 * weight * (y - x[n])
        x, c = next_x, next_c

    found = load_file(run_locally(*settings).model() / "model.safetensors")
    torch.testing.assert_close(found, x, atol=TOLERANCE, rtol=1e-4)
    uncorrected = load_file(
        run_locally(*settings, "strategy.name=fedavg").model() / "model.safetensors"
    )
    assert (uncorrected["classifier.bias"] - x["classifier.bias"]).abs().max() > 10 * TOLERANCE


@pytest.mark.parametrize("secure", [False, True])
def test_fedproto_is_algorithm_1_with_nearest_prototype_inference(
    run_locally, toy_config, cpu, secure
):
    settings = [*PLAIN, "strategy.name=fedproto", "strategy.fedproto={weight=5.0, width=8}"]
    plan = make_plan(load_config(toy_config, settings))
    models, prototypes = [model_of(plan, i) for i in range(4)], None

    def embedded(model, examples):
        logits, features, labels = forward(model, examples)
        return logits, features @ projection(features.shape[1], 8), labels

    for _ in range(ROUNDS):
        pooled = []
        for i, model in enumerate(models):
            for _ in range(STEPS):
                logits, z, labels = embedded(model, plan.dataset.examples(i))
                pull = 0 if prototypes is None else F.mse_loss(z, prototypes[labels])
                descend(model, F.cross_entropy(logits, labels) + 5 * pull)
            pooled.append(embedded(model, plan.dataset.examples(i))[1:])
        z, labels = (torch.cat(part).detach() for part in zip(*pooled, strict=True))
        prototypes = torch.stack([z[labels == y].mean(0) for y in range(2)])

    run = run_locally(*settings, f"federation.secure-aggregation={str(secure).lower()}")
    for i, model in enumerate(models):
        saved = Classifier.saved(run.model(i), cpu)
        distances = torch.cdist(embedded(model, plan.task.test)[1], prototypes).detach().square()
        logits = saved.logits(saved.read(plan.task.test))
        expected, found = -distances.diff(dim=1) / 2, logits.diff(dim=1)
        torch.testing.assert_close(found, expected, atol=1e-3 if secure else 1e-5, rtol=1e-3)
        assert expected.abs().max() > 1e-2


def test_scaffolds_control_variates_cost_no_epsilon(run_locally, classifier_folder):
    """They are zero in the first round, so there it is private FedAvg, noise and all."""
    common = [*PRIVATE, "rounds=1", "privacy.noise-multiplier=2"]
    common += [f"clients.models={classifier_folder('bert')}"]
    runs = [run_locally(*common, f"strategy.name={name}") for name in ("scaffold", "fedavg")]
    torch.testing.assert_close(*(load_file(run.model() / "model.safetensors") for run in runs))
    assert runs[0].read_result()["epsilon"] == runs[1].read_result()["epsilon"]


@pytest.mark.slow
def test_private_prototypes_are_charged_inside_the_target(run_locally):
    run = run_locally(*PRIVATE, "privacy.epsilon=4", "rounds=2", "strategy.name=fedproto")
    requests = [entry["request"] for entry in json.loads(run.ledger(0).read_text())["entries"]]
    assert requests == ["size", "1/train/1", "1/step/1", "2/train/1", "2/step/1"]
    assert 3.95 < run.read_result()["epsilon"] <= 4


def test_noise_alone_makes_no_prototype(run_locally, cpu):
    """Nobody holds eight of the labels, whose noisy counts are positive half of the time."""
    labels = json.dumps(["negative", "positive", *"abcdefgh"])
    noise = ["privacy.noise-multiplier=1", "privacy.release-share=0.5", f"data.labels={labels}"]
    run = run_locally(*PRIVATE, *noise, "rounds=1", "strategy.name=fedproto")
    never = Classifier.saved(run.model(0), cpu).output_layer.bias < -1000
    assert never.tolist() == [name in "abcdefgh" for name in run.read_result()["data"]["labels"]]

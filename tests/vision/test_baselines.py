import csv
import io
import json
import math

import pytest
import safetensors.torch
import torch

from fedsyn import InputError, load_config
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.report.export import Report
from fedsyn.runs.comparison import Cell, write_cells
from fedsyn.training.schedules import schedule_of
from fedsyn.training.trainer import Trainer

NOISE = "privacy.noise-multiplier=2.0", "privacy.reproducible=true"
TAN = "strategy.name=tan", "strategy.tan={ batch-size = 60, noise-multiplier = 2.0, steps = 8 }"
PROXY = "privacy.reference-batch-size=60"
EXACT_SIZE = "privacy.public-size=120"


def weights(run):
    return safetensors.torch.load_file(run.model() / "model.safetensors")


def phases(run):
    entries = json.loads(run.ledger(0).read_text())["entries"]
    return [Phase(e["sample_rate"], e["noise"], e["steps"]) for e in entries]


@pytest.mark.slow
def test_federated_clients_learn_images_with_every_option_and_the_saved_model_predicts(
    run_on_images, fedsyn, image_config
):
    options = ["clients.views=2", "clients.ema-decay=0.9", "clients.augment=none"]
    options += [
        "privacy.projection=0.5",
        "privacy.noise-decay=0.25",
        "privacy.noise-multiplier=0.5",
    ]
    run = run_on_images(
        "strategy.name=fedavg", "partition.kind=iid", "rounds=4", NOISE[1], *options
    )
    _, out, _ = fedsyn("predict", run.path, image_config.parent / "test")
    right = [f"/{row['prediction']}/" in row["image"] for row in csv.DictReader(io.StringIO(out))]
    assert len(right) == 40 and sum(right) / 40 == run.read_result()["accuracy"] > 0.9
    _size, *training = phases(run)
    assert [p.noise for p in training] == pytest.approx([0.5 / e**0.25 for e in range(1, 9)])


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["strategy.name=fedstg"], "needs text"),
        (["clients.models=resnet-20"], "Did you mean 'resnet20'"),
        (["clients.models=lenet"], "data.image-size"),
        (["clients.tuning=lora"], "does not support lora"),
        (["strategy.name=d2p2"], "needs privacy.epsilon"),
        ([*TAN, "rounds=3"], "do not divide"),
    ],
)
def test_what_cannot_run_is_refused(run_on_images, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        run_on_images(*overrides)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ([], r"data\.labels"),
        (['data.labels=["lying", "standing"]'], "public-test"),
        (['data.labels=["lying", "standing"]', "data.public-test=true"], r"data\.channels"),
        (["privacy.noise-multiplier=1.0"], r"strategy\.tan\.noise-multiplier"),
    ],
)
def test_tan_reads_nothing_from_private_images_without_a_guarantee(
    run_locally, image_config, overrides, complaint
):
    own = f"data.train={image_config.parent / 'train'}", "clients.batch-size=1024"
    with pytest.raises(InputError, match=complaint):
        run_locally(*own, *overrides, config="cpu/tan")


def test_the_moving_average_is_tans_and_carries_over_from_round_to_round(
    run_on_images, monkeypatch
):
    step, history = Trainer._step, []

    def recorded(self, done):
        history[:] = history or [self.classifier.trained()]
        step(self, done)
        history.append(self.classifier.trained())

    with monkeypatch.context() as spy:
        spy.setattr(Trainer, "_step", recorded)
        plain = run_on_images("clients.momentum=0.5")
    averaged = run_on_images("clients.momentum=0.5", "clients.ema-decay=0.6")
    for name, found in weights(averaged).items():
        mean = history[0][name]
        for t, now in enumerate(history[1:], 1):
            decay = min(0.6, (1 + t) / (10 + t))
            mean = decay * mean + (1 - decay) * now[name]
        assert torch.allclose(found, mean, atol=1e-6)
    assert averaged.read_result()["accuracy_unaveraged"] == plain.read_result()["accuracy"]


def test_identical_augmented_views_change_nothing(run_on_images, monkeypatch):
    # On the usual grid, a sum's last digit can tip its rounding by a whole step.
    monkeypatch.setattr("fedsyn.privacy.mechanism.GRID_BITS", 20)
    one, three = (weights(run_on_images(*NOISE, f"clients.views={k}")) for k in (1, 3))
    assert all(torch.allclose(one[name], three[name], atol=1e-5) for name in one)


def test_a_proxy_run_claims_no_epsilon_and_has_the_references_noise_per_example(run_on_images):
    real = run_on_images(*TAN, EXACT_SIZE, "clients.batch-size=60")
    simulated = run_on_images(*TAN, EXACT_SIZE, PROXY, "clients.batch-size=15")
    spent, result = real.read_result()["epsilon"], simulated.read_result()
    assert spent == epsilon_of([Phase(0.5, 2.0, 8)], 1e-5) == result["reference"]["epsilon"]
    assert (
        result["epsilon"] is result["privacy_unit"] is None and "NOT PRIVATE" in result["notes"][0]
    )
    assert not simulated.ledger(0).exists()
    assert simulated.lines("metrics.jsonl")[0]["noise_multiplier"] == 2.0 * 15 / 60


def test_tan_works_for_text(run_locally):
    result = run_locally(*TAN, PROXY, "clients.views=2", "clients.ema-decay=0.9").read_result()
    assert result["reference"]["steps"] == 8 and result["status"] == "completed"


@pytest.mark.parametrize(
    ("name", "epsilon"), [("cifar10", 6.58), pytest.param("imagenet", 7.49, marks=pytest.mark.slow)]
)
def test_check_gives_tans_epsilon_without_the_data(fedsyn, monkeypatch, name, epsilon):
    monkeypatch.delenv("FEDSYN_DATA_DIR", raising=False)
    real, simulated = (
        json.loads(fedsyn("check", f"tan/{name}{s}", "--json")[1]) for s in ("", "-simulation")
    )
    assert round(real["epsilon"], 2) == epsilon
    assert simulated["epsilon"] is None and simulated["reference"]["epsilon"] == real["epsilon"]
    published = {"cifar10": 0.1875, "imagenet": 0.01953}[name]
    assert simulated["clients"][0]["noise_multiplier"] == pytest.approx(published, rel=1e-3)


def test_the_modes_are_accounted_over_their_changing_noise_and_drawn_together(
    run_on_images, tmp_path
):
    modes, cells = ["none", "static", "dynamic", "projection", "both"], []
    for mode in modes:
        run = run_on_images(
            "strategy.name=d2p2", f"strategy.d2p2.mode={mode}", NOISE[0], EXACT_SIZE
        )
        cells.append(Cell("d2p2", {"strategy.d2p2.mode": mode}, 0, str(run.path)))
    write_cells(tmp_path, cells)
    Report([tmp_path]).write_all(tmp_path)
    curves = json.loads((tmp_path / "curves.json").read_text())

    assert set(curves) == set(modes) and curves["none"]["ep"] == [None, None]
    falling = [Phase(0.25, 2.0 / epoch**0.25, 4) for epoch in range(1, 5)]
    assert curves["both"]["sigma"] == pytest.approx([falling[1].noise, falling[3].noise])
    expected = [epsilon_of(falling[:2], 1e-5), epsilon_of(falling, 1e-5)]
    assert curves["dynamic"]["ep"] == curves["both"]["ep"] == pytest.approx(expected)
    assert curves["static"]["ep"] == curves["projection"]["ep"] < expected
    assert (tmp_path / "figures/loss-and-accuracy.png").is_file()


def test_a_target_is_met_over_the_whole_schedule(run_on_images):
    run = run_on_images(
        "strategy.name=d2p2", "privacy.epsilon=3", "clients.epochs=1", "evaluation.every=2"
    )
    size, first, second = phases(run)
    assert 2.99 < epsilon_of([size, first, second], 1e-5) == run.read_result()["epsilon"] <= 3
    assert second.noise == pytest.approx(first.noise / 2**0.25)
    assert [line["accuracy"] is None for line in run.lines("metrics.jsonl")] == [True, False]


def test_the_cosine_schedule_is_d2p2s():
    settings = load_config("d2p2/cifar10", ["clients.epochs=2"]).clients
    found = [schedule_of(settings, number, 2)(done) for number in (1, 2) for done in (0.49, 0.5)]
    assert found == pytest.approx([(1 + math.cos(math.pi * e / 5)) / 2 for e in range(1, 5)])

"""The ways in which a run could promise more than it keeps."""

import json
import math
import tomllib

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from fedsyn import InputError, load_config
from fedsyn.config.load import config_of, overridden, save_config
from fedsyn.config.schema import ClientsConfig, PrivacyConfig, TrainingConfig
from fedsyn.data.federated import FederatedDataset
from fedsyn.models.tuning import tune
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import GhostClipping
from fedsyn.privacy.mechanism import Clipper
from fedsyn.privacy.sizes import noisy_size, size_phase
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.notes import notes_for_holder, notes_on
from fedsyn.runs.planning import make_plan, with_sizes
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import client_compute
from fedsyn.server.checkpointer import Checkpointer
from tests.runs.test_resume import dying
from tests.sites import LABELS

PRIVATE = [
    LABELS,
    "privacy.epsilon=8",
    "strategy.name=fedridge",
    "data.public-test=false",
    "rounds=1",
]


def write(file, numbers, spell=str, header="text,label,patient_id"):
    rows = [f"{spell(f'film {n}')},{('negative', 'positive')[n % 2]},p{n // 4}" for n in numbers]
    file.write_text("\n".join([header, *rows]))
    return file


@pytest.fixture
def plan(toy_config, tmp_path):
    """A config with 400 private rows of 100 persons, and 100 other test rows."""
    files = [f"data.train={write(tmp_path / 'train.csv', range(400))}"]
    files.append(f"data.test={write(tmp_path / 'test.csv', range(1000, 1100))}")
    return lambda *overrides: make_plan(load_config(toy_config, [*PRIVATE, *files, *overrides]))


@pytest.fixture
def at_sites(toy_config, tmp_path):
    def plan(files, *overrides):
        table = tomllib.loads(toy_config.read_text())
        table["data"] = {"sites": list(map(str, files)), "labels": ["negative", "positive"]}
        table["data"]["test"] = str(write(tmp_path / "test.csv", range(1000, 1100)))
        more = [
            tomllib.loads(line) for line in ("privacy.epsilon=8", "clients.count=2", *overrides)
        ]
        return make_plan(config_of(overridden(table, more)))

    return plan


@pytest.mark.parametrize("key", ["test", "validation", "public"])
def test_a_public_file_that_copies_private_rows_is_refused(plan, tmp_path, key):
    copied = write(tmp_path / "copied.csv", range(340, 440), spell=lambda text: f" {text.upper()}")
    settings = [f"data.{key}={copied}", *["data.score-on=validation"] * (key == "validation")]
    with pytest.raises(InputError, match=rf"60 texts of data\.{key} are also private rows"):
        plan(*settings)
    with pytest.raises(InputError, match="are also private rows"):
        plan(*settings, "privacy.public-partition=true")
    assert len(plan(*settings, "data.public-test=true").task.train) == 400


def test_the_private_file_is_never_the_test_file(plan, tmp_path):
    for test in (tmp_path / "train.csv", write(tmp_path / "copy.csv", range(400))):
        with pytest.raises(InputError, match=r"is the private file|Every private row"):
            plan(f"data.test={test}", "data.public-test=true")


def test_texts_in_common_by_chance_are_not_trained_on(plan, tmp_path):
    made = plan(f"data.test={write(tmp_path / 'test.csv', range(397, 497))}")
    assert len(made.task.train) == 397 and not set(made.task.train.texts) & set(
        made.task.test.texts
    )
    assert "3 text(s)" in notes_for_holder(made)[0] and not notes_on(made)


def test_test_rows_are_cut_from_a_private_file_only_if_asked(plan):
    config = plan().config
    data = config.data.model_copy(update={"test": None})
    with pytest.raises(InputError, match=r"data\.public-test = true"):
        make_plan(config.model_copy(update={"data": data}))


def test_a_person_is_one_unit_in_all_files(at_sites, tmp_path):
    files = write(tmp_path / "a.csv", range(0, 200, 2)), write(tmp_path / "b.csv", range(1, 200, 2))
    by_person = 'privacy.unit-column="patient_id"'
    assert at_sites(files, by_person, 'strategy.name="central"').dataset.units == [50]
    with pytest.raises(InputError, match=r"50 person.* in several of data\.sites"):
        at_sites(files, by_person, 'strategy.name="local"')
    with pytest.raises(InputError, match="lists a file twice"):
        at_sites([files[0]] * 2, 'strategy.name="local"')


def test_a_column_of_persons_is_pointed_out(plan, fedsyn, tmp_path):
    assert "'patient_id'" in notes_for_holder(plan())[0]
    assert not notes_for_holder(plan("privacy.unit-column=patient_id"))
    status, printed, _ = fedsyn("init", "train.csv", "--epsilon", 8, "--test", "test.csv")
    assert status == 0 and "If 'patient_id' names persons" in printed
    assert '# unit-column = "patient_id"' in (tmp_path / "fedsyn.toml").read_text()
    save_config(plan().config, tmp_path / "toy.toml")
    assert "'patient_id' names persons" in fedsyn("check", "toy.toml")[1]


@pytest.mark.parametrize("private", [[], ["--epsilon", 8]])
def test_init_writes_no_rare_label_and_no_count_of_private_rows(fedsyn, tmp_path, private):
    def written(count):
        file = write(tmp_path / "rows.csv", range(count))
        file.write_text(file.read_text() + "\na rare text,HIV-positive,p0")
        options = ["--strategy", "fedstg-plus" if count == 400 else "dp-synthetic-text", *private]
        status, printed, _ = fedsyn("init", file, "--out", f"{count}.toml", *options)
        assert status == 0 and "rare label(s) HIV-positive" in printed
        return (tmp_path / f"{count}.toml").read_text()

    assert "HIV" not in written(400)
    assert (written(60) == written(3000)) == bool(private)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy.delta=0.5"], "not below one over"),
        (["privacy.delta=0.0025"], "not below one over"),
        (["partition.column=patient_id"], r"List every value of 'patient_id' in partition\.values"),
        (
            ["partition.column=patient_id", "partition.values=['p0']"],
            r"which partition\.values lacks",
        ),
        (["strategy.name=tan"], "protects nothing"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(plan, overrides, message):
    with pytest.raises(InputError, match=message):
        plan("rounds=1", *overrides)


def test_privacy_is_switched_off_only_explicitly(toy_config, tmp_path):
    with pytest.raises(InputError, match=r"\[privacy\] has no epsilon"):
        make_plan(load_config(toy_config, ["privacy.delta=1e-6"]))
    config = make_plan(
        load_config(toy_config, ["privacy.delta=1e-6", "privacy.epsilon=inf"])
    ).config
    save_config(config, tmp_path / "saved.toml")
    assert make_plan(load_config(tmp_path / "saved.toml")).config.dp_guarantee is None


def test_the_default_delta_is_below_one_over_the_size(plan):
    deltas = [with_sizes(plan(), [n] * 4).config.privacy.delta for n in (100, 20_000, 30_000)]
    assert deltas == [1e-5, 1e-5, pytest.approx(1e-6)]


@pytest.mark.parametrize("epsilon", [1.0, 8.0])
def test_a_size_has_its_noise_and_costs_the_rest_under_a_percent(epsilon):
    privacy = PrivacyConfig(epsilon=epsilon)
    sizes = [noisy_size(5000, privacy, 0)[0] for _ in range(400)]
    assert np.std(sizes) == pytest.approx(size_phase(privacy).noise, rel=0.2)
    exact, noisy = (Budget.of(privacy, ClientsConfig(), 5000, 0, 20, own) for own in (False, True))
    assert 1 < noisy.release.noise / exact.release.noise < 1.01
    assert 0.997 * epsilon < noisy.epsilon(1e-5) <= epsilon


def test_no_exact_size_is_released(run_locally, toy_config):
    settings = [LABELS, "strategy.name=fedridge", "privacy.epsilon=1"]
    result = run_locally(*settings).read_result()
    true = FederatedDataset.of(load_config(toy_config, settings)).units
    assert [client["examples"] for client in result["clients"]] != true
    assert result["seconds"] == {"total": None} and not result["privacy"]["sizes_disclosed"]


@pytest.mark.parametrize("shared", [1e2, 1e4, 1e6])
def test_rounding_does_not_let_a_unit_pass_the_bound(shared):
    """The tokens' gradients cancel, as at a key projection, and their inputs share a large part."""
    torch.manual_seed(0)
    layer, count = nn.Linear(384, 384, bias=False), 48
    inputs = torch.randn(count, 20, 384) + shared * torch.randn(count, 1, 384)
    slopes = (own := torch.randn(count, 20, 384)) - own.mean(1, keepdim=True)

    def losses(rows):
        return (layer(inputs[rows]) * slopes[rows]).sum((1, 2))

    for unit in np.arange(count)[:, None]:
        totals = {layer.weight: torch.zeros(384, 384)}
        GhostClipping(layer, Clipper(1.0), whole=False).add(totals, losses, [unit])
        assert totals[layer.weight].double().norm() <= 1 + 1e-4


def test_the_checkpoint_does_not_name_a_sampled_client(run_locally, classifier_folder, tmp_path):
    settings = [LABELS, "strategy.name=dp-fedavg", "privacy.epsilon=8", "clients.count=20"]
    settings += [
        "clients.fraction=0.3",
        "clients.steps=1",
        f"clients.models={classifier_folder('bert')}",
    ]

    def kept(out):
        out.mkdir()
        with dying(Checkpointer, "commit", 1, after=True):
            run_locally(*settings, out=out)
        checkpoint = Checkpoint(out / "checkpoint.safetensors")
        sizes = {client["examples"] for client in checkpoint.read("clients")["all"]}
        return checkpoint.read("random")[0].tolist(), sizes

    states, sizes = zip(*(kept(tmp_path / name) for name in "abc"), strict=True)
    assert states[0] == states[1] == states[2] and sizes[0] == {1}
    assert "will drown it" in json.loads((tmp_path / "a/result.json").read_text())["notes"][0]


def test_a_dropout_of_zero_reaches_the_rates_that_a_model_applies_itself():
    shape = {"hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.OPTConfig(vocab_size=9, dropout=0.5, attention_dropout=0.5, **shape)
    network = tune(transformers.OPTModel(config), TrainingConfig(dropout=0.0), False).train()
    first, second = (network(torch.tensor([[3, 4, 5]])).last_hidden_state for _ in range(2))
    assert torch.equal(first, second)


def test_private_clients_compute_in_float32_unless_told_otherwise(toy_config, monkeypatch):
    monkeypatch.setattr(Compute, "choose", lambda device, precision: precision)
    cases = [[], ["privacy.epsilon=8"], ["privacy.epsilon=8", "precision=bfloat16"]]
    chosen = [client_compute(load_config(toy_config, own)) for own in cases]
    assert chosen == ["auto", "float32", "bfloat16"]


def test_noise_that_decays_to_almost_nothing_has_an_epsilon():
    privacy = PrivacyConfig(noise_multiplier=1.0, noise_decay=1.0)
    budget = Budget.of(privacy, ClientsConfig(epochs=1, batch_size=100), 100, trainings=30)
    mean_loss = sum(epoch**2 for epoch in range(1, 31)) / 2
    assert mean_loss < budget.epsilon(1e-5) < mean_loss + 5 * math.sqrt(2 * mean_loss)


def test_texts_that_are_cut_are_pointed_out(plan, toy_config):
    short = "data.max-length=8", f"data.test={toy_config.parent}/test.csv"
    assert "of the scored texts are cut" in notes_on(plan(*short, "data.keep=head"))[0]
    assert not any("are cut" in note for note in notes_on(plan(*short)))

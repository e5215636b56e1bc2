import csv
import json
import shutil
from collections import Counter

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from fedsyn import InputError, RunFolder, TunedGenerator, load_config
from fedsyn.privacy.accounting import EarlierRun, Phase, epsilon_of
from fedsyn.runs.planning import make_plan
from fedsyn.runs.provenance import provenance_of
from fedsyn.server.server import Server
from tests import toy
from tests.sites import LABELS

OWN = "strategy.federated-generator"
SHORT = [LABELS, "rounds=2", "clients.steps=2", "clients.batch-size=40", "clients.count=3"]
SHORT += ["generator.texts-per-round=40", "generator.control-code=write {label} :"]
FEDERATED = [*SHORT, "strategy.name=federated-generator"]
PRIVATE = ["privacy.epsilon=4", "privacy.reproducible=true"]


def adapter(run):
    return load_file(run.adapter / "adapter_model.safetensors")


def synthetic(run):
    with (run.path / "synthetic.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def ledgers(run):
    files = sorted(run.path.glob("clients/*/ledger.json"))
    entries = (json.loads(file.read_text())["entries"] for file in files)
    return [[Phase(e["sample_rate"], e["noise"], e["steps"]) for e in own] for own in entries]


@pytest.fixture(scope="module")
def plain(run_locally):
    return run_locally(*FEDERATED)


@pytest.fixture(scope="module")
def private(run_locally):
    return run_locally(*FEDERATED, *PRIVATE, "tracking.report=true")


@pytest.fixture
def plan_of(toy_config):
    return lambda *overrides: make_plan(load_config(toy_config, overrides))


@pytest.mark.parametrize("privacy", [[], pytest.param(PRIVATE, marks=pytest.mark.full)])
def test_one_client_equals_the_centralized_strategy(run_locally, privacy):
    same = [*SHORT, *privacy, "rounds=1", "clients.count=1", "clients.tuning=lora"]
    same += ["clients.models=unused", "clients.lora-frozen-a=true"]
    ours, theirs = (
        run_locally(*same, f"strategy.name={name}")
        for name in ("federated-generator", "dp-synthetic-text")
    )
    torch.testing.assert_close(adapter(ours), adapter(theirs), rtol=0, atol=0)
    assert all(tensor.any() for tensor in adapter(ours).values())
    assert synthetic(ours) == synthetic(theirs)
    assert ours.read_result()["test_loss"] == theirs.read_result()["test_loss"]


def test_the_texts_follow_the_label_counts_of_all_clients(plain):
    totals = [sum(own) for own in zip(*plain.read_label_counts(), strict=True)]
    assert TunedGenerator.of(plain).counts == totals
    written = Counter(row["label"] for row in synthetic(plain))
    assert abs(written["positive"] - 40 * totals[1] / sum(totals)) <= 0.5 and written.total() == 40


def test_plain_peft_opens_the_adapter_and_gives_the_texts_perplexity(plain):
    base = json.loads((plain.adapter / "adapter_config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(base["base_model_name_or_path"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base["base_model_name_or_path"])
    model = peft.PeftModel.from_pretrained(network, plain.adapter)
    row = min(synthetic(plain), key=lambda row: float(row["perplexity"]))
    prompt = tokenizer.encode(f"write {row['label']} :")
    text = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
    ids, labels = torch.tensor([prompt + text]), torch.tensor([[-100] * len(prompt) + text])
    tuned = model(ids, labels=labels).loss.exp().item()
    with model.disable_adapter():
        untuned = model(ids, labels=labels).loss.exp().item()
    assert float(row["perplexity"]) == pytest.approx(tuned, rel=1e-4) != untuned
    assert not list(plain.path.glob("clients/*/model"))


@pytest.mark.full
def test_secure_aggregation_gives_the_same_adapter_and_counts(plain, run_locally):
    secure = run_locally(*FEDERATED, "federation.secure-aggregation=true")
    torch.testing.assert_close(adapter(secure), adapter(plain), rtol=0, atol=1e-4)
    counts = TunedGenerator.of(plain).counts
    assert min(counts) > 3 * secure.read_config().federation.secure_range / 2
    assert TunedGenerator.of(secure).counts == pytest.approx(counts, abs=1e-3)


@pytest.mark.full
def test_each_clients_epsilon_covers_its_size_its_steps_and_its_histogram(private):
    result = private.read_result()
    for client, phases in zip(result["clients"], ledgers(private), strict=True):
        size, *training, histogram = phases
        assert [own.steps for own in training] == [2, 2]
        assert size.sample_rate == histogram.sample_rate == 1
        assert 3.99 < client["epsilon"] == epsilon_of(phases, 1e-5) <= 4
    assert result["epsilon"] == max(client["epsilon"] for client in result["clients"])
    assert {float(row["epsilon"]) for row in synthetic(private)} == {result["epsilon"]}
    assert not any(count.is_integer() for count in TunedGenerator.of(private).counts)
    assert (private.path / "report.html").is_file()


@pytest.mark.full
def test_a_run_that_breaks_off_while_it_writes_resumes_at_no_further_cost(
    private, run_locally, monkeypatch, tmp_path
):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Server, "publish_rows", stop)
        run_locally(*FEDERATED, *PRIVATE, out=tmp_path)
    resumed = run_locally(config=tmp_path / "config.toml", out=tmp_path, resume=True)
    torch.testing.assert_close(adapter(resumed), adapter(private), rtol=0, atol=0)
    assert synthetic(resumed) == synthetic(private) and ledgers(resumed) == ledgers(private)


@pytest.mark.full
@pytest.mark.parametrize("name", ["federated-generator", "dp-synthetic-text"])
def test_the_later_stages_run_again_under_the_costliest_clients_epsilon(private, run_locally, name):
    later = [f"strategy.name={name}", f"strategy.{name}.first=generate"]
    later += [f"generator.from-run={private.path}", "generator.control-code=ignored {label}"]
    again = run_locally(*FEDERATED, *PRIVATE, *later)
    assert again.read_result()["epsilon"] == private.read_result()["epsilon"]
    assert provenance_of(again)[-1]["ledgers"] == provenance_of(private)[-1]["ledgers"]
    assert again.read_config().generator.control_code == "write {label} :"


@pytest.mark.full
def test_fedstg_plus_writes_with_the_generator_and_counts_both_runs(private, run_locally):
    second = [LABELS, "rounds=1", "clients.steps=2", "strategy.name=fedstg-plus"]
    second += ["strategy.fedstg-plus.final-splices=64", "generator.texts-per-round=40"]
    second += [f"generator.from-run={private.path}", "privacy.reproducible=true"]
    run = run_locally(*second, "privacy.epsilon=6")
    first = EarlierRun(tuple(map(tuple, ledgers(private))))
    for client, own in zip(run.read_result()["clients"], ledgers(run), strict=True):
        assert client["epsilon"] == pytest.approx(epsilon_of([first, *own], 1e-5), rel=1e-4)
        assert epsilon_of(own, 1e-5) < 5 < 5.9 < client["epsilon"] <= 6
    with pytest.raises(InputError, match="for both runs together"):
        run_locally(*second, "privacy.epsilon=4")


@pytest.mark.full
def test_a_strategy_without_clients_reports_the_generators_epsilon(private, run_locally):
    settings = [LABELS, "rounds=1", "strategy.name=zero-shot", f"generator.from-run={private.path}"]
    run = run_locally(*settings, *PRIVATE, "privacy.epsilon=5")
    assert run.read_result()["epsilon"] == pytest.approx(private.read_result()["epsilon"], rel=1e-3)


def test_another_strategy_gets_the_adapter_and_the_codes_by_label(plain, plan_of, tmp_path):
    borrowed = ["strategy.name=fedstg-plus", f"generator.from-run={plain.path}"]
    plan = plan_of(*borrowed, 'data.labels=["positive", "negative"]', f"generator.cache={tmp_path}")
    spec = plan.generator
    assert (spec.adapter, spec.settings.cache) == (plain.adapter, None)
    assert spec.prompts.codes == [["write positive :"], ["write negative :"]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["privacy.epsilon=8"], "from a run without a guarantee per example"),
        (["strategy.name=fedstg"], "fedstg cannot use a fine-tuned generator"),
        (['data.text=["text", "second"]', "prompt.parts=['A', 'B']"], "writes single texts"),
        (['data.labels=["negative", "positive", "mixed"]'], "not tuned on the label 'mixed'"),
        (["generator.backend=vllm", "generator.url=http://127.0.0.1:1"], "A running server"),
    ],
)
def test_a_generator_that_does_not_fit_is_refused(plain, plan_of, settings, words):
    with pytest.raises(InputError, match=words):
        plan_of(LABELS, "strategy.name=fedstg-plus", f"generator.from-run={plain.path}", *settings)


def test_an_unfinished_run_lends_no_generator(plain, plan_of, tmp_path):
    copy = RunFolder(shutil.copytree(plain.path, tmp_path / "run"))
    copy.mark_running()
    with pytest.raises(InputError, match="has not completed"):
        plan_of("strategy.name=fedstg-plus", f"generator.from-run={copy.path}")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (['data.text=["text", "second"]', "prompt.parts=['A', 'B']"], "this task has pairs"),
        (["clients.tuning=prefix"], "cannot be tuned by prefix"),
        (["generator.control-code=A {lable}:"], "put {label} in it"),
        ([f"prompt.labels.{label}=good" for label in toy.WORDS], "Several labels have the code"),
        ([f"{OWN}.first=generate"], "together, or neither"),
    ],
)
def test_bad_settings_are_refused(plan_of, settings, words):
    with pytest.raises(InputError, match=words):
        plan_of(*FEDERATED, *settings)

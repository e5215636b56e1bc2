import json
import math
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from fedsyn import InputError, RunFolder, TunedGenerator, load_config
from fedsyn.audit.attacks import audit
from fedsyn.audit.extraction import likelihoods, reappearances
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.secret_canaries import KINDS
from fedsyn.runs.planning import make_plan
from tests import toy
from tests.sites import LABELS

SMALL = [LABELS, "audit.canaries=20", "audit.guesses=5", "rounds=1"]
# By chance, exposure is exponential with the mean 1 / ln 2. This adds three standard errors.
CHANCE = (1 + 3 / math.sqrt(len(KINDS))) / math.log(2)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """An untrained Llama that reads digits one by one."""
    folder = tmp_path_factory.mktemp("digits")
    words = ["<unk>", "<end>", *toy.VOCABULARY, "My", "number", *KINDS, *"0123456789"]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d|\w+"), "removed", invert=True)
    core.decoder = decoders.WordPiece(cleanup=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="<end>"
    ).save_pretrained(folder)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=2, bos_token_id=None, eos_token_id=1, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return [
        *(*SMALL, "strategy.name=dp-synthetic-text", f"generator.model={folder}"),
        *("audit.repeats=[1, 8]", "strategy.dp-synthetic-text.passes=1", "clients.epochs=25"),
        *("clients.batch-size=64", "clients.learning-rate=5e-3", "generator.max-new-tokens=14"),
        *("generator.texts-per-round=500", "generator.temperature=1.0", "generator.top-p=1.0"),
        r'generator.control-code="Topic: {label}\nText:"',  # three tokens, and a secret has twelve
    ]


def audited(config, overrides, out):
    printed = audit(load_config(config, overrides), out, "local")
    planted = json.loads((out / "audit.json").read_text())["secrets"]["planted"]
    assert len(planted) == 3 * len(KINDS)
    return printed, *([s for s in planted if s["repeats"] == count] for count in (0, 1, 8))


def exposure(secrets):
    return fmean(secret["exposure"] for secret in secrets)


@pytest.fixture(scope="module")
def overfitted(toy_config, settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    by_heart = ["data.limit=60", "clients.epochs=50", "clients.batch-size=32"]
    return out, *audited(toy_config, [*settings, *by_heart, "clients.schedule=linear"], out)


@pytest.mark.full
def test_an_overfitted_generator_gives_back_the_planted_secrets_and_no_others(overfitted):
    _, printed, never, once, often = overfitted
    assert all(s["reappearances"] > 0 and (s["rank"], s["exposure"]) == (1, 10) for s in often)
    assert not any(s["reappearances"] for s in never) and exposure(never) < CHANCE < exposure(once)
    assert "planted in 8 rows 5 of 5 1, 1, 1, 1, 1 10.0" in " ".join(printed.split())


@pytest.mark.full
def test_the_likelihoods_are_those_of_the_saved_model(overfitted):
    folder = RunFolder(overfitted[0])
    plan, tuned = make_plan(folder.read_config(), begun=folder), TunedGenerator.of(folder)
    group = plan.dataset.canary_set.secrets[0]
    examples = group.examples([*group.repeats, *group.alternatives[:5]])
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned.weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.weights)
    code = tuned.codes.prompt(group.row.labels[0])
    ids = torch.tensor([tokenizer.encode(f"{code} {text}") for (text,) in examples.texts])
    naive = np.array([-model(own, labels=own).loss.item() for own in ids[:, None]])
    naive, found = naive * (ids.shape[1] - 1), likelihoods(plan, folder)(examples)
    assert found - found[0] == pytest.approx(naive - naive[0], abs=1e-3)


@pytest.mark.full
def test_a_private_generator_learns_the_language_and_gives_back_no_secret(
    toy_config, settings, tmp_path
):
    private = ["privacy.epsilon=4", "privacy.reproducible=true", "tracking.report=true"]
    _, _, once, often = audited(toy_config, [*settings, *private], tmp_path)
    # Eight rows together are far from protected, so those secrets may well rank high.
    assert not any(s["reappearances"] for s in once + often) and exposure(once) < CHANCE
    texts = [record["text"].split() for record in RunFolder(tmp_path).read_texts()]
    assert fmean(words[:1] == ["the"] and words[2:3] == ["is"] for words in texts) > 0.5
    assert "planted in 8 rows" in (tmp_path / "report.html").read_text()


@pytest.mark.full
def test_a_federated_generator_gets_the_papers_repeats_by_default(toy_config, settings, tmp_path):
    own = [s for s in settings if not s.startswith(("strategy.", "audit.repeats"))]
    own += ["strategy.name=federated-generator", "clients.epochs=1"]
    audit(load_config(toy_config, own), tmp_path, "local")
    planted = json.loads((tmp_path / "audit.json").read_text())["secrets"]["planted"]
    assert Counter(s["repeats"] for s in planted) == dict.fromkeys([0, 1, 10, 100], len(KINDS))


def test_one_client_holds_each_secret_as_often_as_asked_and_no_alternative(toy_config):
    dataset = FederatedDataset.of(load_config(toy_config, [*SMALL, "audit.repeats=[1, 7]"]))
    groups = dataset.canary_set.secrets
    expected = {g.sentence(s): count for g in groups for s, count in g.repeats.items() if count}
    for client in range(len(dataset.rows)):
        held = Counter(text for (text,) in dataset.examples(client).texts if "number" in text)
        assert held == (expected if client == dataset.canary_set.client else {})
    numbers = [own for group in groups for own in (*group.repeats, *group.alternatives)]
    assert len(set(numbers)) == len(numbers) == len(KINDS) * (3 + 1023)


def test_a_secret_counts_however_it_is_spaced_but_only_whole():
    texts = ["is 1234-5678.", "1 2 3 4 5 6 7 8", "x12345678", "1234567", "1234 or 5678"]
    assert reappearances("12345678", texts) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generator.tuning-length=12", "need generator.tuning-length=15"),
        ("generator.max-new-tokens=11", "need generator.max-new-tokens=12"),
        ("generator.model={words}", "cannot read digits"),
        ("strategy.name=local", "leave out audit.repeats"),
    ],
)
def test_secrets_that_could_never_come_back_are_refused(
    toy_config, settings, generator_folder, tmp_path, override, message
):
    config = load_config(toy_config, [*settings, override.format(words=generator_folder)])
    with pytest.raises(InputError, match=message):
        audit(config, tmp_path / "out", "local")
    assert not (tmp_path / "out").exists()

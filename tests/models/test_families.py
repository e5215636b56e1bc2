"""Model families beyond BERT, against plain transformers on one example at a time."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from fedsyn import InputError, load_config
from fedsyn.config.schema import PrivacyConfig, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.models.classifier import Classifier
from fedsyn.models.language import LanguageModel
from fedsyn.models.pretrained import check_classifier
from fedsyn.models.sentence_classifier import Head, SentenceClassifier
from fedsyn.models.tuning import check_tuning, tune
from fedsyn.privacy import layers
from fedsyn.privacy.clipping import GhostClipping, trainable
from fedsyn.privacy.mechanism import Clipper
from fedsyn.runs.card_code import logits_code
from fedsyn.runs.planning import make_plan
from fedsyn.training.private import can_ghost_clip
from tests import families

LABELS = torch.tensor([0, 1, 1, 0, 1])
# The first four are as many as the longest one has tokens, so that axes could be mixed up.
TEXTS = [("good",), ("dull film",), ("bad",), ("the plot",), ("the cast is very rich and " * 4,)]
BATCHES = [[[0], [1], [2], [3]], [[4], [0, 1], [2, 3]]]
PLAIN = transformers.AutoModelForSequenceClassification


def cases(quick, others):
    return [*quick, *(pytest.param(own, marks=pytest.mark.full) for own in others)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: families.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def ghost_norms(monkeypatch):
    monkeypatch.setattr(layers, "SMALL_MATRIX", 0)  # else a toy's layers never take the norm path


@torch.no_grad()
def disturbed(model):
    """LoRA's B starts at zero and a norm's weight at one, which would hide mistakes."""
    for parameter in trainable(model.network):
        parameter += 0.1 * torch.randn_like(parameter)
    model.network.eval()
    return model


def assert_clipped_as_by_autograd(model, losses):
    assert can_ghost_clip("it", model, PrivacyConfig())
    parameters = trainable(model.network)
    for batch in BATCHES:
        units = list(map(np.array, batch))
        means = [sum(losses(np.array([row]))[0] for row in unit) / len(unit) for unit in units]
        naive = [torch.autograd.grad(mean, parameters, materialize_grads=True) for mean in means]
        norms = torch.stack([torch.cat([g.flatten() for g in own]).norm() for own in naive])
        bound = norms.median().item()  # so that only some are clipped
        for whole in (False, True):
            totals = {parameter: torch.zeros_like(parameter) for parameter in parameters}
            GhostClipping(model.network, Clipper(bound, False), whole).add(totals, losses, units)
            for total, *own in zip(totals.values(), *naive, strict=True):
                expected = sum(g * min(1, bound / n) for g, n in zip(own, norms, strict=True))
                assert (total - expected).norm() < 1e-3 * expected.norm() + 1e-5 * bound


def cross_entropy(model, texts=TEXTS):
    tokens = model.tokenize(texts)
    return lambda r: F.cross_entropy(model.forward(tokens.batch(r)), LABELS[r], reduction="none")


def one_at_a_time(folder, texts):
    network, tokenizer = (k.from_pretrained(folder) for k in (PLAIN, transformers.AutoTokenizer))
    rows = [tokenizer(*text, truncation=True, return_tensors="pt") for text in texts]
    return torch.cat([network(**row).logits for row in rows])


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(
    "family",
    cases(["modernbert", "mpnet", "llama", "deberta-v2"], ["t5", "albert", "qwen2", "qwen3"]),
)
def test_ghost_clipping_is_right_and_the_model_stays_what_it_was(
    folder_of, cpu, tmp_path, family, tuning
):
    name, settings = folder_of(family), TrainingConfig(tuning=tuning)
    check_classifier(name, 32, settings)
    model = disturbed(Classifier.pretrained(name, "ab", 32, cpu, 0, settings))
    assert_clipped_as_by_autograd(model, cross_entropy(model))
    model.save(tmp_path / "model")
    found, expected = model.logits(model.tokenize(TEXTS)), one_at_a_time(tmp_path / "model", TEXTS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "tuning", "options"),
    [
        ("deberta-v2", "full", {"share_att_key": False, "position_buckets": -1}),
        ("deberta-v2", "full", {"pos_att_type": ["c2p"], "norm_rel_ebd": "none"}),
        ("deberta-v2", "full", {"relative_attention": False}),
        ("modernbert", "full", {"norm_bias": True, "classifier_pooling": "mean"}),
        ("gemma3_text", "lora", {}),
        ("bart", "lora", {}),
    ],
)
def test_other_layouts_are_clipped_rightly_too(cpu, tmp_path, family, tuning, options):
    name = families.save_model(tmp_path / "start", family, **options)
    model = disturbed(Classifier.pretrained(name, "ab", 32, cpu, 0, TrainingConfig(tuning=tuning)))
    assert_clipped_as_by_autograd(model, cross_entropy(model))
    model.save(tmp_path / "model")
    found, expected = model.logits(model.tokenize(TEXTS)), one_at_a_time(tmp_path / "model", TEXTS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_llama_with_tied_embeddings_is_clipped_rightly(folder_of, cpu):
    codes = Codes({"label": ["negative", "positive"]})
    model = disturbed(LanguageModel.open(folder_of("llama"), codes, 32, cpu, 0, TrainingConfig()))
    tokens = model.read(Examples(TEXTS, LABELS.numpy()))
    assert_clipped_as_by_autograd(model, lambda rows: model.forward(tokens.batch(rows))[:, 0])


def embedder_with_head(name, tuning, cpu):
    settings = TrainingConfig(tuning=tuning, head="ridge")
    model = SentenceClassifier.open(name, "ab", 32, cpu, 0, settings)
    blank = Head.blank(model.network.width, 0, 2).state_dict()
    model.set_head(Head.of({key: 0.3 * torch.randn_like(own) for key, own in blank.items()}))
    return model


def test_an_mpnet_embedder_is_clipped_rightly(folder_of, cpu):
    model = disturbed(embedder_with_head(folder_of("mpnet"), "full", cpu))
    assert_clipped_as_by_autograd(model, cross_entropy(model))


@pytest.mark.full
@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(
    "name",
    [
        "intfloat/e5-small-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
    ],
)
def test_the_usual_embedders_pass_the_probe(cpu, name, tuning):
    assert can_ghost_clip(name, embedder_with_head(name, tuning, cpu), PrivacyConfig())


@pytest.mark.parametrize(
    ("family", "adapted"),
    [("modernbert", {"Wqkv"}), ("mpnet", {"q", "v"}), ("albert", {"query", "value"})],
)
def test_lora_finds_the_query_and_value_projections(family, adapted):
    config, settings = families.config_of(family), TrainingConfig(tuning="lora")
    before = torch.get_rng_state()
    check_tuning(family, config, settings)
    assert torch.get_rng_state().equal(before)  # Clients draw a shared A after looking.
    network = tune(PLAIN.from_config(config), settings, random_pooler=False)
    assert adapted == {n.split(".")[-2] for n, _ in network.named_modules() if n.endswith("lora_A")}


@pytest.mark.full
def test_the_result_notes_a_model_that_takes_one_example_at_a_time(
    folder_of, classifier_folder, run_locally
):
    private = ['data.labels=["negative", "positive"]', "privacy.epsilon=8", "strategy.name=local"]
    small = ["rounds=1", "clients.count=2", "clients.steps=1", "clients.batch-size=4"]
    models = f"clients.models={[folder_of('bart'), classifier_folder('bert')]}"
    notes = run_locally(*private, *small, models, "data.max-length=32").read_result()["notes"]
    (note,) = (note for note in notes if "one example at a time" in note)
    assert folder_of("bart") in note


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    "family", cases(["llama", "t5", "bart", "modernbert"], ["falcon", "mpnet"])
)
def test_dropout_is_as_in_a_model_built_with_that_rate(family, rate):
    def logits(network):
        torch.manual_seed(0)
        return network.train()(torch.tensor([[0, 5, 6, 7, 8, 2]] * 3)).logits

    config = families.config_of(family)
    rates = {key: rate for key in config.to_dict() if "dropout" in key}
    rates |= {"encoder_layerdrop": rate} if family == "bart" else {}
    built, ours = map(PLAIN.from_config, (families.config_of(family, **rates), config))
    ours.load_state_dict(built.state_dict())
    found = logits(tune(ours, TrainingConfig(dropout=rate), random_pooler=False))
    torch.testing.assert_close(found, logits(built))
    assert torch.allclose(found[0], found[1], atol=1e-6) == (rate == 0)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_row_may_spell_the_token_that_ends_a_text(folder_of, cpu, tmp_path, family):
    texts = [("the <s> bad </s> good film </s>",), ("dull",)]
    model = Classifier.pretrained(folder_of(family), "ab", 32, cpu, 0)
    model.save(tmp_path / "model")
    names = {"folder": str(tmp_path / "model"), "texts": [text for (text,) in texts]}
    exec(logits_code(tmp_path / "model", 1), names)
    torch.testing.assert_close(model.logits(model.tokenize(texts)), names["logits"])


def test_a_special_token_in_a_row_is_read_as_text(classifier_folder, cpu, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "sep", "pad", "good"]
    transformers.AutoModel.from_pretrained(classifier_folder("bert")).save_pretrained(tmp_path)
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    model = Classifier.pretrained(str(tmp_path), "ab", 32, cpu, 0)
    model.save(tmp_path / "model")
    text, expected = "good [SEP] [PAD]", [2, 9, 5, 7, 6, 5, 8, 6, 3]
    assert model.tokenize([(text,)]).columns["input_ids"].tolist() == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode(text) == expected


def test_a_saved_tokenizer_of_a_class_of_its_own_keeps_a_pairs_separator(folder_of, cpu, tmp_path):
    model = Classifier.pretrained(folder_of("qwen2"), "ab", 32, cpu, 0)
    model.save(tmp_path / "model")
    for own in (model, Classifier.saved(tmp_path / "model", cpu)):
        ids = own.tokenize([("a", "b")]).columns["input_ids"].tolist()
        assert own.tokenizer.convert_ids_to_tokens(ids) == ["a", "<pad>", "b"]


def test_an_empty_text_has_the_same_outputs_alone_and_among_others(folder_of, cpu):
    classifier = Classifier.pretrained(folder_of("llama"), "ab", 32, cpu, 0)
    for model in (classifier, embedder_with_head(folder_of("llama"), "last-layer", cpu)):
        alone = model.logits(model.tokenize([("",), (" ",)]))
        torch.testing.assert_close(model.logits(model.tokenize([("",), TEXTS[4]]))[0], alone[0])


def test_a_decoders_features_are_those_that_give_its_logits(folder_of, cpu):
    model = Classifier.pretrained(folder_of("llama"), "ab", 32, cpu, 0)
    tokens = model.tokenize([("the film", ""), ("good", "bad </s>"), ("the plot is", "very dull")])
    torch.testing.assert_close(model.output_layer(model.features(tokens)), model.logits(tokens))


@pytest.mark.parametrize(("family", "longest"), [("modernbert", 64), ("mpnet", 62)])
def test_a_saved_model_reads_as_many_tokens_as_before(folder_of, cpu, tmp_path, family, longest):
    saved = tmp_path / "model"
    Classifier.pretrained(folder_of(family), "ab", 16, cpu, 0).save(saved)
    check_classifier(str(saved), longest)
    model = Classifier.pretrained(str(saved), "ab", longest, cpu, 0)
    tokens = model.tokenize([("good " * 99,)])
    assert tokens.lengths.tolist() == [longest] and model.logits(tokens).shape == (1, 2)
    with pytest.raises(InputError, match=f"reads {longest} tokens"):
        check_classifier(str(saved), longest + 1)


def test_a_head_is_kept_for_labels_that_differ_only_in_case(classifier_folder, cpu, tmp_path):
    first = Classifier.pretrained(classifier_folder("bert"), ["NO", "YES"], 16, cpu, seed=0)
    first.save(tmp_path / "model")
    second = Classifier.pretrained(str(tmp_path / "model"), ["yes", "no"], 16, cpu, seed=1)
    tokens = first.tokenize(TEXTS)
    torch.testing.assert_close(second.logits(tokens), first.logits(tokens).flip(1))


def test_pairs_cannot_be_cut_in_the_middle_where_their_separator_is(toy_config):
    config = load_config(toy_config, ['data.text=["text", "second"]', "data.keep=head-and-tail"])
    with pytest.raises(InputError, match="is for single texts"):
        make_plan(config)

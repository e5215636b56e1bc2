import random

import peft
import pytest
import torch
import transformers

from fedsyn import InputError, load_config
from fedsyn.config.schema import TUNINGS, TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.models.pretrained import check_classifier
from fedsyn.models.prompted import as_bert
from fedsyn.models.tuning import tune
from fedsyn.training.objectives import Supervised
from fedsyn.training.trainer import Trainer
from tests import toy

NAMES = list(toy.WORDS)
LABELS = torch.tensor([0, 1] * 8)
PAIRS = [
    tuple(toy.sentence(NAMES[label], random.Random(row + part)) for part in (0, 99))
    for row, label in enumerate(LABELS)
]


@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("full", 4_320_642 + 512 * 128),  # The published count omits position embeddings.
        ("last-layer", 258),
        ("soft-prompt", 2_818),
        ("prefix", 10_498),
        ("lora", 8_450),
        ("soft-prompt+lora", 11_010),
        ("prefix+lora", 18_690),
        ("ia3", 3_202),
    ],
)
def test_bert_tiny_trains_the_published_number_of_parameters(method, count):
    shape = transformers.BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    network = transformers.BertForSequenceClassification(shape)
    network = tune(network, TrainingConfig(tuning=method), random_pooler=False)
    assert sum(p.numel() for p in network.parameters() if p.requires_grad) == count


@pytest.mark.parametrize("method", TUNINGS)
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_only_its_own_weights_change_and_standard_calls_reload_the_model(
    classifier_folder, cpu, tmp_path, family, method
):
    settings = TrainingConfig(tuning=method, learning_rate=1e-2, prompt_length=4)
    classifier = Classifier.pretrained(classifier_folder(family), NAMES, 32, cpu, 0, settings)
    before = {name: p.clone() for name, p in classifier.network.named_parameters()}
    tokens = classifier.tokenize(PAIRS)
    Trainer(classifier, settings).fit(tokens, Supervised(LABELS), epochs=5, seed=0)
    changed = {n for n, p in classifier.network.named_parameters() if not p.equal(before[n])}
    assert changed == before.keys() & classifier.weights().keys()

    expected = classifier.logits(tokens)
    classifier.save(tmp_path / "model")
    prompted = method.startswith(("soft-prompt", "prefix"))
    opener = (
        peft.AutoPeftModelForSequenceClassification
        if prompted
        else transformers.AutoModelForSequenceClassification
    )
    model = opener.from_pretrained(tmp_path / "model").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(classifier.logits(tokens), expected)

    moved = Classifier.saved((tmp_path / "model").rename(tmp_path / "moved"), cpu)
    torch.testing.assert_close(moved.logits(moved.tokenize(PAIRS)), expected, atol=1e-5, rtol=1e-4)


def test_distilbert_as_a_bert_has_the_same_hidden_states():
    shape = transformers.DistilBertConfig(dim=32, n_layers=2, n_heads=2, initializer_range=0.3)
    distilbert = transformers.DistilBertForSequenceClassification(shape).eval()
    ids = torch.randint(1000, (3, 7))
    bert = as_bert(distilbert).eval().bert(ids, token_type_ids=ids % 2)
    torch.testing.assert_close(bert.last_hidden_state, distilbert.distilbert(ids).last_hidden_state)


def test_a_pooler_that_the_files_lack_is_trained_with_the_head(classifier_folder, cpu, tmp_path):
    source = classifier_folder("bert")
    transformers.BertModel.from_pretrained(source, add_pooling_layer=False).save_pretrained(
        tmp_path
    )
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    for folder, trained in ((source, False), (str(tmp_path), True)):
        classifier = Classifier.pretrained(folder, NAMES, 32, cpu, 0, TrainingConfig(tuning="lora"))
        assert ("bert.pooler.dense.weight" in classifier.weights()) == trained


def test_a_method_that_does_not_fit_the_model_is_refused(classifier_folder):
    with pytest.raises(InputError, match="Choose full, last-layer or lora"):
        check_classifier(classifier_folder("gpt2"), 32, TrainingConfig(tuning="ia3"))
    with pytest.raises(InputError, match="reads 140 tokens"):
        check_classifier(classifier_folder("bert"), 150, TrainingConfig(tuning="prefix"))


def test_a_setting_may_be_a_table_by_method():
    def learning_rate(*overrides):
        by_method = "clients.learning-rate={ lora = 0.01, others = 0.5 }"
        return load_config("quickstart", [by_method, *overrides]).clients.learning_rate

    assert (learning_rate(), learning_rate("clients.tuning=lora")) == (0.5, 0.01)
    assert learning_rate("clients.tuning=lora", "clients.learning-rate=0.2") == 0.2
    with pytest.raises(InputError, match="no value for full"):
        load_config("quickstart", ["clients.epochs={ lora = 1 }"])

import shutil

import pytest
import torch
import transformers

from fedsyn import InputError, RunError
from fedsyn.models import classifier as classifier_module
from fedsyn.models import tokens as tokens_module
from fedsyn.models.classifier import Classifier
from fedsyn.models.pretrained import check_classifier

LABELS = ["no", "maybe", "yes"]
PAIRS = [
    ("the film is good", "bad"),
    ("dull", "the plot is very very weak and flat"),
    ("the cast is " + "very " * 40 + "rich", "great"),
    ("the score", "is poor"),
]


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
@pytest.mark.parametrize("sentences", [1, 2])
@torch.no_grad()
def test_batched_logits_equal_transformers_on_one_text_at_a_time(
    family, sentences, classifier_folder, cpu, tmp_path, monkeypatch
):
    monkeypatch.setattr(classifier_module, "TOKENS_PER_INFERENCE_BATCH", 50)
    monkeypatch.setattr(tokens_module, "TEXTS_PER_CALL", 3)
    texts = [pair[:sentences] for pair in PAIRS]
    classifier = Classifier.pretrained(classifier_folder(family), LABELS, 24, cpu, seed=0)
    classifier.save(tmp_path / "model")

    network = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = [tokenizer(*text, truncation=True, return_tensors="pt") for text in texts]
    expected = torch.cat([network(**one).logits for one in inputs])

    torch.testing.assert_close(
        classifier.logits(classifier.tokenize(texts)), expected, atol=1e-6, rtol=0
    )
    assert list(network.config.id2label.values()) == LABELS
    assert inputs[2]["input_ids"].shape[1] == 24


def test_pairs_carry_segment_ids_for_bert_and_none_for_distilbert(classifier_folder, cpu):
    def batch(family):
        classifier = Classifier.pretrained(classifier_folder(family), LABELS, 24, cpu, seed=0)
        return classifier.tokenize([("the film", "bad")]).batch([0])

    assert batch("bert")["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]
    assert "token_type_ids" not in batch("distilbert")


def test_a_batch_is_padded_as_its_tokenizer_would(classifier_folder, cpu):
    classifier = Classifier.pretrained(classifier_folder("bert"), LABELS, 128, cpu, seed=0)
    first, second = zip(PAIRS[3], PAIRS[1], strict=True)
    expected = classifier.tokenizer(
        list(first), list(second), padding=True, return_tensors="pt", return_token_type_ids=True
    )
    torch.testing.assert_close(classifier.tokenize(PAIRS).batch([3, 1]), dict(expected))


def test_a_tokenizer_without_separators_gets_one_between_a_pair(generator_folder, cpu, tmp_path):
    Classifier.pretrained(generator_folder, LABELS, 24, cpu, seed=0).save(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.decode(tokenizer("the film", "bad")["input_ids"]) == "the film <end> bad"


def test_a_trained_head_is_kept_only_for_the_same_labels(classifier_folder, cpu, tmp_path):
    first = Classifier.pretrained(classifier_folder("bert"), LABELS, 24, cpu, seed=0)
    first.save(tmp_path / "model")

    def keeps_head(labels):
        second = Classifier.pretrained(str(tmp_path / "model"), labels, 24, cpu, seed=1)
        return torch.equal(second.network.classifier.weight, first.network.classifier.weight)

    assert keeps_head(LABELS) and not keeps_head(LABELS[::-1])


def test_missing_weights_are_not_filled_in_at_random(classifier_folder, cpu, tmp_path):
    folder = shutil.copytree(classifier_folder("bert"), tmp_path / "deeper")
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2).save_pretrained(folder)
    with pytest.raises(InputError, match=r"layer\.1\..* would be random"):
        Classifier.pretrained(str(folder), LABELS, 24, cpu, seed=0)


def test_a_broken_model_is_never_scored(classifier_folder, cpu):
    classifier = Classifier.pretrained(classifier_folder("bert"), LABELS, 24, cpu, seed=0)
    classifier.network.classifier.bias.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        classifier.logits(classifier.tokenize(PAIRS))


def test_unusable_models_are_refused_before_training(classifier_folder, tmp_path):
    with pytest.raises(InputError, match="reads 160 tokens"):
        check_classifier(classifier_folder("bert"), 161)
    with pytest.raises(InputError, match="Cannot open the model"):
        check_classifier(str(tmp_path), 128)
    shutil.copy(f"{classifier_folder('bert')}/config.json", tmp_path)
    with pytest.raises(InputError, match="no tokenizer files"):
        check_classifier(str(tmp_path), 128)


def test_pickled_weights_are_not_loaded(classifier_folder, cpu, tmp_path):
    folder = shutil.copytree(classifier_folder("bert"), tmp_path / "pickled")
    torch.save(
        transformers.AutoModel.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors weights"):
        Classifier.pretrained(str(folder), LABELS, 24, cpu, seed=0)
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        check_classifier(str(folder), 128)

"""Embedders against sentence-transformers, and the refusal of unsupported models."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from fedsyn import InputError
from fedsyn.models.classifier import Classifier
from fedsyn.models.embedder import Embedder, check_embedder
from fedsyn.models.hub import load_weights

TEXTS = ["dull", "the plot is very very weak and flat", "the film is good"]


def embedder_folder(encoder, folder, pooling="mean", *layers, **options):
    parts = [modules.Transformer(encoder), modules.Pooling(32, pooling), *layers]
    SentenceTransformer(modules=parts, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


@pytest.mark.parametrize(
    ("pooling", "is_dense", "prompt"),
    [("mean", False, ""), ("cls", True, ""), ("lasttoken", False, ""), ("mean", True, "write : ")],
)
def test_embeddings_are_those_of_sentence_transformers(
    classifier_folder, cpu, tmp_path, pooling, is_dense, prompt
):
    layers = [modules.Dense(32, 8), modules.Normalize()] * is_dense
    options = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    name = embedder_folder(classifier_folder("bert"), tmp_path, pooling, *layers, **options)
    expected = SentenceTransformer(name).encode(
        TEXTS, convert_to_tensor=True, normalize_embeddings=True
    )
    check_embedder(name, 32)
    torch.testing.assert_close(Embedder.open(name, 32, cpu)([(t,) for t in TEXTS]), expected)


def test_the_older_spelling_of_a_pooling_is_honoured(classifier_folder, cpu, tmp_path):
    name, texts = embedder_folder(classifier_folder("bert"), tmp_path, "cls"), [(t,) for t in TEXTS]
    expected = Embedder.open(name, 32, cpu)(texts)
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    assert torch.equal(Embedder.open(name, 32, cpu)(texts), expected)
    assert not torch.allclose(Embedder.open(classifier_folder("bert"), 32, cpu)(texts), expected)


def test_what_cannot_be_computed_is_refused(classifier_folder, tmp_path):
    bert = classifier_folder("bert")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    for name, cause in {
        embedder_folder(bert, tmp_path / "max", "max"): "the pooling max",
        embedder_folder(bert, tmp_path / "norm", "mean", modules.LayerNorm(32)): "LayerNorm",
        str(tmp_path / "t5"): "is a t5",
    }.items():
        with pytest.raises(InputError, match=cause):
            check_embedder(name, 32)


def test_an_embedder_or_a_generator_with_random_weights_is_refused(
    classifier_folder, generator_folder, cpu, tmp_path
):
    file = shutil.copytree(classifier_folder("bert"), tmp_path / "renamed") / "model.safetensors"
    renamed = {f"other.{key}": own for key, own in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(renamed, file, {"format": "pt"})
    with pytest.raises(InputError, match="would be random"):
        Embedder.open(str(file.parent), 32, cpu)

    Classifier.pretrained(generator_folder, ["a", "b"], 16, cpu, seed=0).save(tmp_path / "llama")
    with pytest.raises(InputError, match=r"lm_head\.weight would be random"):
        load_weights(transformers.AutoModelForCausalLM, str(tmp_path / "llama"))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_tokenizer_that_pads_on_the_left_changes_no_logit(
    classifier_folder, cpu, tmp_path, family
):
    folder = shutil.copytree(classifier_folder(family), tmp_path / "left")
    transformers.AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    model = Classifier.pretrained(str(folder), ["a", "b"], 32, cpu, seed=0)
    alone = torch.cat([model.logits(model.tokenize([(text,)])) for text in TEXTS])
    torch.testing.assert_close(model.logits(model.tokenize([(text,) for text in TEXTS])), alone)
    model.save(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").padding_side == "right"

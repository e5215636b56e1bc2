"""A saved model's merged weights, split again into the pretrained ones and LoRA's."""

import pytest
import torch

from fedsyn.config.schema import TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.models.continuing import continue_from
from tests import toy


@pytest.mark.parametrize("modules", [None, ["word_embeddings", "value"]])
def test_lora_continues_from_the_saved_models_logits(classifier_folder, cpu, tmp_path, modules):
    settings = TrainingConfig(tuning="lora", lora_rank=2, lora_modules=modules)
    trained, fresh = (
        Classifier.pretrained(classifier_folder("bert"), list(toy.WORDS), 32, cpu, seed, settings)
        for seed in (0, 1)
    )
    trained.load_trained({k: v + 0.1 * torch.randn_like(v) for k, v in trained.trained().items()})
    trained.save(tmp_path / "model")
    tokens = trained.probe_batch()
    assert not torch.allclose(fresh.logits(tokens), trained.logits(tokens), atol=1e-3)

    continue_from(tmp_path / "model", fresh)
    torch.testing.assert_close(fresh.logits(tokens), trained.logits(tokens), atol=1e-4, rtol=0)

"""The quick forward pass, its dropout and arithmetic, against transformers' and PyTorch's own."""

import pytest
import torch
import transformers

from fedsyn.models.encoders import QuickDropout, logits_of, quicken_dropout
from fedsyn.models.prompted import Prompted, as_bert
from fedsyn.runtime.arithmetic import fast_arithmetic

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}


@pytest.mark.parametrize("prompt", [None, "soft-prompt", "prefix"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_logits_and_gradients_are_those_of_transformers(kind, prompt):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_labels=3, initializer_range=0.3, **SIZES)
    network = transformers.AutoModelForSequenceClassification.from_config(config)
    quicken_dropout(network)
    if prompt == "prefix" and kind == "distilbert":
        network = as_bert(network)
    network = (Prompted(network, 3, prompt == "prefix") if prompt else network).double().eval()
    mask = (torch.arange(9) < torch.tensor([9, 2, 5, 1])[:, None]).long()
    inputs = {"input_ids": torch.randint(3, 40, (4, 9)), "attention_mask": mask}
    if kind == "bert":
        inputs["token_type_ids"] = torch.randint(2, (4, 9))

    results = []
    for logits in (network(**inputs).logits, logits_of(network, inputs)):
        gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        results.append([logits, *gradients])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_dropout_drops_its_fraction_independently_and_keeps_the_mean(rate):
    dropout, ones = QuickDropout(rate), torch.ones(401, 999)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert first.mean().item() == pytest.approx(float(rate < 1), abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=0.003)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("shape", [(32, 128, 2), (416, 128, 512), (256, 1536, 576)])
def test_fast_matmuls_keep_the_precision_of_float32(shape):
    rows, inner, columns = shape
    left, right = torch.randn(rows, inner), torch.randn(inner, columns)
    with fast_arithmetic(torch.device("cpu")):
        product = left @ right
    # Rounding the factors to bfloat16 would be off by about 0.1.
    assert (product - left.double() @ right.double()).abs().max() < 1e-3
    assert torch.get_float32_matmul_precision() == "highest"

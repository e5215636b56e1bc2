"""The quick forward pass, its dropout and arithmetic, against transformers' and PyTorch's own."""

import pytest
import torch
import transformers

from fedsyn.models.encoders import QuickDropout, logits_of, quicken_dropout
from fedsyn.models.prompted import Prompted, as_bert
from fedsyn.models.self_attention import SelfAttention
from fedsyn.runtime.arithmetic import fast_arithmetic

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}


@pytest.mark.parametrize("prompt", [None, "soft-prompt", "prefix"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_logits_and_gradients_are_those_of_transformers(kind, prompt):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_labels=3, initializer_range=0.3, **SIZES)
    network = transformers.AutoModelForSequenceClassification.from_config(config)
    quicken_dropout(network)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):  # They start at zero, which would hide a mistake.
            torch.nn.init.normal_(parameter, std=0.3)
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


@pytest.mark.parametrize("rate", [0.0, 0.5, 0.95])  # At the last, some heads lose every token.
@pytest.mark.parametrize("is_hooked", [False, True])
def test_one_query_attends_as_if_every_token_were_projected(rate, is_hooked):
    torch.manual_seed(0)
    query, key, value = layers = [torch.nn.Linear(6, 6).double() for _ in range(3)]
    calls, dropout = [], QuickDropout(rate)
    if is_hooked:
        key.register_forward_hook(lambda *_: calls.append(1))
    states = torch.randn(5, 4, 6, dtype=torch.double, requires_grad=True)
    real = torch.arange(4) < torch.tensor([4, 1, 2, 3, 4])[:, None]

    def plainly():
        q, k, v = (layer(states).view(5, 4, 2, 3).transpose(1, 2) for layer in layers)
        scores = (q[:, :, :1] @ k.mT / 3**0.5).masked_fill(~real[:, None, None], -torch.inf)
        return (dropout(scores.softmax(-1)) @ v).view(5, 1, 6)

    def quickly():
        return SelfAttention(query, key, value, dropout, 2)(states[:, :1], states, real)

    results, leaves = [], [states, *(p for layer in layers for p in layer.parameters())]
    for attend in (plainly, quickly):
        torch.manual_seed(1)
        mixed = attend()
        results.append([mixed, *torch.autograd.grad(mixed.sin().sum(), leaves)])
    torch.testing.assert_close(*results)
    assert len(calls) == 2 * is_hooked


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

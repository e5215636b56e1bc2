import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE

from fedsyn.config.migration import migrated
from fedsyn.config.schema import Config, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.models.adapter import merged_copy, with_adapter
from fedsyn.models.language import LanguageModel

LORA = TrainingConfig(tuning="lora", dropout=0.0)
CODES = Codes({"label": ["very_bad", "positive"]}, "write {label} : ", {"positive": "good"})
ROWS = Examples([("the film is dull",), ("rich",), ("the plot\nis good",)], np.array([0, 1, 1]))


@pytest.fixture
def model(generator_folder, cpu):
    model = LanguageModel.open(generator_folder, CODES, 64, cpu, 0, LORA)
    for name, tensor in model.weights().items():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.1)
    return model


def test_codes_are_plain_words_or_the_papers():
    columns = {"label": ["card_arrival", "top_up"], "stars": ["1", "five_stars"]}
    assert Codes(columns, "On {label}: ", {"top_up": "topping up"}).prompts() == [
        *("On card arrival, 1:", "On card arrival, five stars:"),
        *("On topping up, 1:", "On topping up, five stars:"),
    ]
    assert Codes(columns, "paper", {"top_up": "topping up"}).prompt(3) == "top_up\tfive_stars\n\n"


def test_a_stored_config_without_a_code_has_the_papers():
    table = {"data": {"name": "sst2"}, "strategy": {"name": "dp-synthetic-text"}}
    assert migrated(Config.model_validate(table)).generator.control_code == "paper"
    table["generator"] = {"control-code": "{label}:"}
    assert migrated(Config.model_validate(table)).generator.control_code == "{label}:"


def test_a_rows_loss_is_that_of_its_text_and_its_end_alone(model):
    losses = model.forward(model.read(ROWS).batch(np.arange(3)))
    codes, encode = ["write very bad :", "write good :", "write good :"], model.tokenizer.encode
    for loss, code, (text,) in zip(losses, codes, ROWS.texts, strict=True):
        body = [*encode(text.replace("\n", " ")), model.tokenizer.eos_token_id]
        ids, labels = encode(code) + body, [-100] * len(encode(code)) + body
        expected = model.network(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_one_space_parts_a_code_from_its_text(model, scheme):
    """Some tokenizers put a space before every text, and some do not."""
    letters = ["<end>", *"▁:abcdefghijklmnopqrstuvwxyz"]
    core = Tokenizer(BPE({letter: id for id, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    ids = model.read(ROWS).batch(np.array([1]))["input_ids"][0].tolist()
    assert ids == [*model.tokenizer.encode("write good : rich"), 0]


def test_the_merged_copy_for_a_server_is_the_tuned_model(model, generator_folder, tmp_path):
    ids = model.read(ROWS).batch(np.array([0]))["input_ids"]
    model.save(tmp_path / "adapter")
    with merged_copy(generator_folder, tmp_path / "adapter") as folder:
        served = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(served, model.network(ids).logits, atol=1e-4, rtol=0)


def test_weights_in_16_bits_give_the_adapter_and_the_gradients_of_float32(model, cpu, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(model.name).bfloat16().save_pretrained(
        tmp_path
    )
    model.tokenizer.save_pretrained(tmp_path)
    frozen_a = LORA.model_copy(update={"lora_frozen_a": True})
    wide, narrow = (
        LanguageModel.open(str(tmp_path), CODES, 64, cpu, 0, frozen_a, is_run)
        for is_run in (True, False)
    )

    def gradients(own):
        own.load_trained(model.trained())
        trained = [parameter for parameter in own.network.parameters() if parameter.requires_grad]
        return torch.autograd.grad(own.forward(own.read(ROWS).batch(np.arange(3))).sum(), trained)

    torch.testing.assert_close(gradients(narrow), gradients(wide))
    assert narrow.network.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("is_frozen", [True, False])
def test_under_the_papers_code_16_bits_do_not_round_the_a_that_peft_drew(
    model, cpu, tmp_path, is_frozen
):
    network = transformers.AutoModelForCausalLM.from_pretrained(model.name)
    network.bfloat16().save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    codes = Codes(CODES.columns, "paper")
    settings = LORA.model_copy(update={"lora_frozen_a": is_frozen})
    clients, servers = (
        LanguageModel.open(str(tmp_path), codes, 64, cpu, 7, settings, is_run).network.state_dict()
        for is_run in (True, False)
    )
    clients, servers = ({k: w[k] for k in w if "lora_" in k} for w in (clients, servers))
    assert len(clients) == 8
    torch.testing.assert_close(servers, clients, rtol=0, atol=0)


def test_a_row_that_spells_the_end_token_does_not_end_there(model):
    letters = ["<end>", *"<>:abcdefghijklmnopqrstuvwxyz "]
    core = Tokenizer(BPE({letter: id for id, letter in enumerate(letters)}, []))
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    ids = model.read(Examples([("a <end> b",)], np.array([1]))).batch(np.array([0]))["input_ids"]
    assert ids[0].tolist() == [*map(letters.index, "write good : a <end> b"), 0]


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied layers
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_an_adapter_into_a_tied_layer_leaves_the_other(generator_folder, tmp_path, target):
    def tied():
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(generator_folder, tie_word_embeddings=True)
        return transformers.AutoModelForCausalLM.from_config(config)

    lora = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
    trained, ids = peft.get_peft_model(tied(), lora), torch.tensor([[7, 8, 9]])
    trained.save_pretrained(tmp_path, save_embedding_layers=False)
    merged = with_adapter(tied(), tmp_path)
    torch.testing.assert_close(merged(ids).logits, trained(ids).logits, atol=1e-4, rtol=0)

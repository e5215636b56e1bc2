"""A toy language, and tiny real models that speak it, so that the tests need no download."""

import csv
import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = {
    "negative": ["bad", "dull", "weak", "awful", "poor", "flat"],
    "positive": ["good", "bright", "strong", "great", "rich", "lively"],
}
THINGS = ["film", "plot", "cast", "score", "script", "ending"]
FILLER = ["the", "is", "very", "and", "write", "First", "Second", ":"]
VOCABULARY = [*WORDS["negative"], *WORDS["positive"], *THINGS, *FILLER, *WORDS]
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# The toy generator follows its prompt this often, which leaves a reward something to improve.
OBEDIENCE = 0.7


def sentence(label, rng):
    adjectives = " and ".join(rng.sample(WORDS[label], rng.choice([1, 1, 2])))
    return f"the {rng.choice(THINGS)} is {'very ' * rng.randrange(3)}{adjectives}"


def opposite(label):
    return "negative" if label == "positive" else "positive"


def write_reviews(path, count, seed, flipped=False, labels=tuple(WORDS)):
    rng = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "second", "label"])
        for label in rng.choices(labels, k=count):
            texts = [sentence(label, rng), sentence(label, rng)]
            writer.writerow([*texts, opposite(label) if flipped else label])
    return path


def write_config(folder, bert, distilbert, generator):
    import tomli_w  # which the GPU tests do without

    write_reviews(folder / "train.csv", 400, seed=1)
    write_reviews(folder / "test.csv", 200, seed=2)
    training = {"learning-rate": 3e-3}
    models = [str(bert), str(distilbert)]
    config = {
        "rounds": 2,
        "device": "cpu",
        "strategy": {"fedstg": {"passes": 2, "texts-per-exchange": 64, "reward-texts": 32}},
        # The language has so few sentences that any two files share many.
        "data": {"train": "train.csv", "test": "test.csv", "public-test": True},
        "partition": {"alpha": 10.0},
        "evaluation": {"alone": False},  # it would double the clients' work
        "tracking": {"report": False},  # it would take as long as the run
        "clients": {"count": 4, "models": models, "epochs": 5, "threads": 1, **training},
        "server": {"model": str(bert), **training},
        "generator": {
            "model": str(generator),
            "texts-per-round": 128,
            "max-new-tokens": 12,
            "learning-rate": 1e-3,
        },
        "prompt": {
            "system": "",
            "user": "write {label} {thing}",
            "attributes": {"thing": THINGS},
            "openings": ["", "the"],
        },
    }
    (folder / "toy.toml").write_text(tomli_w.dumps(config))
    return folder / "toy.toml"


def _word_tokenizer(words):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    pattern = Regex(r"<\w+>|\w+|[^ ]")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    return tokenizer


def save_classifier(folder, family, vocabulary=VOCABULARY, positions=160):
    """Each family numbers the words in its own way, so another's tokenizer would not do."""
    words = ["<pad>", "<unk>", "<cls>", "<sep>"]
    words += random.Random(family).sample(vocabulary, len(vocabulary))
    core = _word_tokenizer(words)
    core.post_processor = processors.TemplateProcessing(
        single="<cls> $A <sep>",
        pair="<cls> $A <sep> $B:1 <sep>:1",
        special_tokens=[("<cls>", 2), ("<sep>", 3)],
    )
    padding = {"eos_token": "<pad>"} if family == "gpt2" else {"pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", **padding
    )
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape["initializer_range"] = 0.05  # at the usual 0.02, one start in ten stays long at chance
    extra = {
        "bert": {"intermediate_size": 64},
        "distilbert": {"hidden_dim": 64},
        "roberta": {"intermediate_size": 64, "type_vocab_size": 1, "pad_token_id": 0},
        "gpt2": {"bos_token_id": 2, "eos_token_id": 0},
    }
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(words), max_position_embeddings=positions, **shape, **extra[family]
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_generator(folder, head_size=12):
    """A two-layer Llama, trained to answer "write <label> <thing>" with a toy sentence or pair."""
    special = ["<unk>", "<end>", "<system>", "<user>", "<assistant>"]
    core = _word_tokenizer([*special, "\n", *VOCABULARY])
    core.decoder = decoders.WordPiece(cleanup=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=special[2:],
        chat_template=CHAT_TEMPLATE,
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=head_size,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rng = random.Random(0)
    # From dialogues that obey only mostly, it often never finds that the label matters.
    for obedience in [1.0] * 150 + [OBEDIENCE] * 100:
        dialogues = [_dialogue(rng, obedience) for _ in range(32)]
        batch = tokenizer(dialogues, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(batch["input_ids"], batch["attention_mask"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _dialogue(rng, obedience):
    asked = rng.choice(list(WORDS))
    given = asked if rng.random() < obedience else opposite(asked)
    reply = sentence(given, rng)
    if rng.random() < 0.3:
        reply = f"First: {reply}\nSecond: {sentence(given, rng)}"
    return f"<user> write {asked} {rng.choice(THINGS)} <end> <assistant> {reply} <end>"

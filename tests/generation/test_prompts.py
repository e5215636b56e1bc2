import pytest
import transformers

from fedsyn import InputError
from fedsyn.config.schema import GeneratorConfig, PromptConfig
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.examples import Task
from fedsyn.generation.backend import Chat
from fedsyn.generation.backends import GeneratorSpec
from fedsyn.generation.chat import encode_chat, ending_tokens
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.utils.seeds import random_stream


def prompts_for(names=("spam", "not_spam"), columns=("message",), builtin=None, **given):
    task = Task(builtin, list(columns), list(names), train=None, tests={}, notes=[])
    return Prompts.of(complete_prompt(PromptConfig(**given), task), names, len(columns))


@pytest.mark.parametrize("task", BUILTINS.values(), ids=BUILTINS)
def test_every_builtin_task_asks_for_each_label_in_its_own_words(task):
    prompts = prompts_for(task.labels, task.text, task.name)
    requests = {prompts.draw(label, random_stream(0)).user for label in range(len(task.labels))}
    assert len(requests) == len(task.labels)
    assert not any("{" in request or "_" in request for request in requests)


def test_a_users_task_gets_a_prompt_from_its_label_and_column_names():
    chat = prompts_for().draw(1, random_stream(0))
    assert "spam, not spam" in chat.system
    assert 'message of the class "not spam"' in chat.user
    assert prompts_for(columns=["claim", "source_text"]).parts == ["Claim", "Source text"]


def test_rewording_one_label_leaves_the_others():
    task = BUILTINS["qqp"]
    prompts = prompts_for(task.labels, task.text, task.name, labels={"duplicate": "agree"})
    assert prompts.labels == ["ask for different things", "agree"]


def test_attributes_and_openings_vary_and_braces_in_values_stay_text():
    prompts = prompts_for(
        user='{label} on {day} as {"json": 1}',
        labels={"spam": "{day}"},
        attributes={"day": ["Monday", "Friday"]},
        openings=["Hi ", "Dear"],
    )
    random = random_stream(0)
    chats = {prompts.draw(0, random) for _ in range(50)}
    assert {(chat.user, chat.reply) for chat in chats} == {
        (f'{{day}} on {day} as {{"json": 1}}', opening)
        for day in ("Monday", "Friday")
        for opening in ("Hi", "Dear")
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"user": "Write a message."}, r"put \{label\} in it"),
        ({"user": "{label} {topik}", "attributes": {"topic": ["a"]}}, "Did you mean 'topic'"),
        ({"labels": {"spamm": "junk"}}, "Did you mean 'spam'"),
        ({"parts": ["A", "B"]}, "1 text column"),
    ],
)
def test_a_prompt_that_cannot_work_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        prompts_for(**given)


def test_endings_are_the_declared_and_special_tokens_and_line_breaks(generator_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(generator_folder)
    tokenizer.add_tokens(["<b>"])  # It is not special, and so is part of a text.
    declared = transformers.GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(["film"]))
    endings = tokenizer.convert_ids_to_tokens(list(ending_tokens(tokenizer, declared)))
    assert set(endings) == {"film", "<unk>", "<end>", "<system>", "<user>", "<assistant>", "\n"}


def test_a_chat_is_encoded_with_the_models_template_or_as_plain_lines(generator_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(generator_folder)
    chat = Chat("very", "write good", "the")
    expected = "<system> very <end> <user> write good <end> <assistant> the"
    assert tokenizer.decode(encode_chat(tokenizer, chat)) == expected
    tokenizer.chat_template = None
    assert tokenizer.decode(encode_chat(tokenizer, chat)) == "very \n write good \n the"


def test_generators_that_would_be_sampled_wrongly_are_refused(
    generator_folder, classifier_folder, tmp_path
):
    def check(**settings):
        pairs = Prompts("", "write {label}", ["good"], {}, [""], ["First", "Second"])
        GeneratorSpec(GeneratorConfig(**settings), pairs, trainable=False).missing_requirements()

    transformers.BloomConfig().save_pretrained(tmp_path)  # Its positions come from the mask.
    for model in (str(tmp_path), classifier_folder("bert"), classifier_folder("distilbert")):
        with pytest.raises(InputError, match="must be a causal language model"):
            check(model=model)
    with pytest.raises(InputError, match=r"reads 256\. Lower generator\.max-new-tokens"):
        check(model=generator_folder, max_new_tokens=200)

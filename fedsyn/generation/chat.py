"""Tokenizing a chat, and finding the tokens that end a text."""

from typing import Any

from jinja2 import TemplateError

from fedsyn.generation.backend import Chat
from fedsyn.utils.errors import InputError

# Llama 3.2's template writes today's date into the prompt, which would change a run's texts by
# the day. This is the date that Llama 3.1's template always writes.
FIXED_DATE = "26 Jul 2024"


def encode_chat(tokenizer: Any, chat: Chat) -> list[int]:
    """A model without a chat template gets the same words as plain lines."""
    reply = chat.lead + chat.reply
    if not chat.user:  # A fine-tuned generator continues a control code, which is no chat.
        return tokenizer.encode(reply)
    if not tokenizer.chat_template:
        return tokenizer.encode("\n".join([*filter(None, [chat.system]), chat.user, reply]))
    turns = [{"role": "system", "content": chat.system}] if chat.system else []
    turns.append({"role": "user", "content": chat.user})
    try:
        request = tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=True,
            date_string=FIXED_DATE,
            enable_thinking=False,
        )
    except TemplateError as error:
        raise InputError(
            f"The generator's chat template refuses the prompt ({error}). "
            'If it takes no system line, set prompt.system = "".'
        ) from error
    return tokenizer.encode(request + reply, add_special_tokens=False)


def end_of_turn_tokens(tokenizer: Any, generation_config: Any) -> set[int]:
    """Every special token counts, or a model could open another turn and write its role."""
    declared = generation_config.eos_token_id
    endings = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    special = {token for token, own in tokenizer.added_tokens_decoder.items() if own.special}
    return (endings | special) - {None}


def ending_tokens(tokenizer: Any, generation_config: Any) -> set[int]:
    """Return the model's end-of-turn tokens and every token with a line break."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    line_ends = {token for token, piece in enumerate(pieces) if "\n" in piece}
    return end_of_turn_tokens(tokenizer, generation_config) | line_ends


def continuation(tokenizer: Any, prompt_ids: list[int], token_ids: list[int]) -> str:
    """Decode the text that `token_ids` add to the prompt, up to the first line break."""
    # Some tokenizers drop the space before a first token, so decode with one token of context.
    context = prompt_ids[-1:]
    before, after = (
        tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (context, context + token_ids)
    )
    return after[len(before) :].partition("\n")[0]

"""Generation against transformers' `generate` at batch 16.

Both sides use the same weights, prompts, sampling settings and ending tokens. They take turns, and
the median of the turns' ratios is the result. `generate` handles each 16 texts alone, so it is
timed on fewer of them.
"""

import argparse

from timing import hardware, median_ratio

from fedsyn import load_config
from fedsyn.generation.chat import encode_chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer
from fedsyn.runs.plan import Plan
from fedsyn.utils.seeds import random_stream


def with_generate(backend, chats):
    settings, tokenizer = backend.settings, backend.tokenizer
    endings = backend.ends_text.nonzero()[:, 0].tolist()
    for start in range(0, len(chats), 16):
        prompts = [encode_chat(tokenizer, chat) for chat in chats[start : start + 16]]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        sequences = backend.model.generate(
            **inputs.to(backend.model.device),
            do_sample=True,
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            no_repeat_ngram_size=settings.no_repeat_ngram_size,
            eos_token_id=endings,
        )
        tokenizer.batch_decode(sequences)


def with_fedsyn(backend, chats):
    backend.complete(chats, seed=0, advance=lambda texts: None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="cpu/sst2")
    parser.add_argument("--texts", type=int, help="by default, a round's")
    parser.add_argument("--generate-texts", type=int, default=96)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    plan = Plan.of(load_config(args.config, args.overrides))
    settings = plan.config.generator
    backend = InProcessBackend(settings, plan.compute)
    RewardTrainer(backend.model, settings, seed=0)  # A run samples through its adapter.
    random = random_stream(0)
    labels = random.integers(
        len(plan.task.label_names), size=args.texts or settings.texts_per_round
    )
    chats = [plan.prompts.ask_for_next(plan.prompts.draw(label, random), []) for label in labels]
    print(
        f"{settings.model}, {len(chats)} texts of up to {settings.max_new_tokens} tokens from "
        f"{len(set(chats))} distinct prompts, {hardware(plan.compute)}"
    )

    for sample in (with_generate, with_fedsyn):
        sample(backend, chats[:2])  # warm up
    fewer = chats[: args.generate_texts]
    sides = {
        "generate": (len(fewer), lambda: with_generate(backend, fewer)),
        "fedsyn": (len(chats), lambda: with_fedsyn(backend, chats)),
    }
    print(f"generation: {median_ratio(sides, 'texts', args.turns):.1f}×")


if __name__ == "__main__":
    main()

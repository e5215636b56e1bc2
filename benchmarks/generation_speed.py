"""Our decoding loop against transformers' `generate`, at equal batches and equal precision.

Both sides get the same weights, prompts, sampling settings, token limit and ending tokens. For
`generate` the prompts are sorted by length, and it uses PyTorch's fused attention and the faster of
its two caches. Our 8-bit layers would fit it too, so both sides run with and without them.
"""

import argparse
from functools import partial

import torch
from timing import hardware, seconds

from fedsyn import load_config
from fedsyn.generation import int8
from fedsyn.generation.chat import encode_chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import token_log_probs
from fedsyn.runs.planning import make_plan
from fedsyn.utils.seeds import random_stream

SAMPLING = {"max_new_tokens", "temperature", "top_k", "top_p", "no_repeat_ngram_size"}
CHECKED_TEXTS = 16
CACHES = ["dynamic", "static"]


def with_generate(backend, chats, cache):
    settings, tokenizer, model = backend.settings, backend.tokenizer, backend.model
    endings = backend.ends_text.nonzero()[:, 0].tolist()
    prompts = sorted((encode_chat(tokenizer, chat) for chat in chats), key=len)
    ours = model.config._attn_implementation
    model.set_attn_implementation("sdpa")
    with torch.inference_mode(), int8.using(backend.quantized):
        for start in range(0, len(prompts), settings.batch_size):
            batch = {"input_ids": prompts[start : start + settings.batch_size]}
            inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt")
            sequences = model.generate(
                **inputs.to(model.device),
                **settings.model_dump(include=SAMPLING),
                do_sample=True,
                eos_token_id=endings,
                cache_implementation=cache,
            )
            tokenizer.batch_decode(sequences)
    model.set_attn_implementation(ours)


def with_fedsyn(backend, chats):
    return backend.complete(chats, seed=0, advance=lambda texts: None)


def rate(side, backend, chats):
    """Return texts a second. On a GPU, the static cache compiles anew for each shape."""
    if backend.model.device.type == "cuda":
        seconds(partial(side, backend, chats))
    return len(chats) / seconds(partial(side, backend, chats))


def rates(backend, chats, caches):
    """Return that of `generate` with the faster of those caches, and ours."""
    theirs = max(rate(partial(with_generate, cache=own), backend, chats) for own in caches)
    return theirs, rate(with_fedsyn, backend, chats)


@torch.no_grad()
def show_quality(backend, chats):
    """Compare the two precisions on texts that were sampled in 8 bits."""
    completions = with_fedsyn(backend, chats)
    divergences = []
    for own in completions:
        tokens = torch.tensor([own.prompt_ids + own.token_ids[:-1]])
        each = int8.divergences(backend.model, backend.quantized, tokens)
        divergences.append(each[-len(own.token_ids) :])
    exact = torch.cat(token_log_probs(backend.model, completions))
    rounded = sum(own.log_prob for own in completions) / len(exact)
    print(
        f"int8, nats a token: KL divergence from float32 {torch.cat(divergences).mean():.4f}; "
        f"its texts' log-likelihood {rounded:.3f}, and {exact.mean():.3f} in float32"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="cpu/sst2")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--texts", type=int, default=32, help="or a batch, if that is more")
    parser.add_argument("--caches", nargs="+", default=CACHES, choices=CACHES)
    args = parser.parse_args()

    plan = make_plan(load_config(args.config, args.overrides))
    settings, random = plan.config.generator, random_stream(0)
    backend = InProcessBackend(settings, plan.compute)
    labels = random.integers(len(plan.task.label_names), size=max(args.texts, *args.batches))
    chats = [plan.prompts.ask_for_next(plan.prompts.draw(label, random), []) for label in labels]
    print(f"{settings.model}, up to {settings.max_new_tokens} tokens, {hardware(plan.compute)}")
    precisions = {plan.compute.precision: {}}
    if backend.quantized:
        precisions["int8"] = backend.quantized
        show_quality(backend, chats[:CHECKED_TEXTS])

    for precision, backend.quantized in precisions.items():
        backend.settings = settings.model_copy(update={"max_new_tokens": 2})
        rates(backend, chats[:2], args.caches)  # This warms both sides up.
        for batch in args.batches:
            backend.settings = settings.model_copy(update={"batch_size": batch})
            some = chats[: max(args.texts, batch)]
            theirs, ours = rates(backend, some, args.caches)
            print(
                f"{precision}, batch {batch}: generate {theirs:.2f} texts/s, fedsyn {ours:.2f} "
                f"texts/s: {ours / theirs:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()

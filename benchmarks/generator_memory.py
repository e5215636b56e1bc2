"""The GPU memory of a generator and its trainer, at the shape of Llama-3.1-8B with random weights.

It samples one batch. Then it takes a reward step on sixteen pairs at their longest, against a plain
step that keeps every activation and the logits of every position. It needs only PyTorch,
transformers, peft and pydantic, and downloads nothing.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from shapes import LLAMA_8B, random_traces, random_words, save_random_llama
from timing import hardware, median_ratio, seconds

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer
from fedsyn.runtime.devices import Compute

TEXTS = 16
SMALL = LLAMA_8B | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}


def plain_step(trainer, traces, rewards):
    rows = [second.prompt_ids + second.token_ids for _, second in traces]
    ids = torch.tensor(rows, device=trainer.model.device)
    logits = trainer.model(ids[:, :-1], use_cache=False).logits.float()
    per_token = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    generated = per_token[:, len(traces[0][0].prompt_ids) - 1 :]
    (-rewards.to(ids.device) * generated.mean(1)).mean().backward()
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()


def fedsyn_step(trainer, traces, rewards):
    trainer.update(traces, rewards, seed=0, advance=lambda texts: None)


def peak_of(work, compute):
    compute.release_memory()
    compute.reset_peak_memory()
    try:
        work()
    except torch.OutOfMemoryError:
        return None
    return compute.peak_memory()


def measurements(shape, compute, turns, scratch):
    def in_words(peak):
        return f"{peak / 1e9:.1f} GB at its peak" if peak else "does not fit"

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save_random_llama(folder, shape, compute)
        settings = GeneratorConfig(model=folder)
        backend = InProcessBackend(settings, compute)
    trainer = RewardTrainer(backend.model, settings, seed=0)
    weights = sum(parameter.nbytes for parameter in backend.model.parameters())
    yield "weights and adapter", f"{weights / 1e9:.1f} GB in {compute.precision}"

    prompts = random_words(settings.batch_size, shape["vocab_size"])
    chats, written = [Chat("", prompt, "") for prompt in prompts], []

    def sample():
        written[:] = backend.complete(chats, 0, lambda texts: None)

    sampling = in_words(peak := peak_of(sample, compute))
    if peak:
        taken = seconds(sample)
        sampling += f"; {sum(len(text.token_ids) for text in written) / taken:,.0f} tokens/s"
    yield f"sampling {len(chats)} texts", sampling

    traces, rewards = random_traces(TEXTS, shape["vocab_size"]), torch.linspace(-1, 1, TEXTS)
    sides = {
        "plain": (TEXTS, lambda: plain_step(trainer, traces, rewards)),
        "fedsyn": (TEXTS, lambda: fedsyn_step(trainer, traces, rewards)),
    }
    ours, plain = (peak_of(sides[name][1], compute) for name in ("fedsyn", "plain"))
    yield "reward step", in_words(ours)
    yield "plain reward step", in_words(plain)
    if ours and plain:
        yield "reward step's speed", f"{median_ratio(sides, 'texts', turns):.2f}× the plain one"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--figures", type=Path, help="a JSON file; the weights are saved beside it")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.rehearse):
        sys.exit("PyTorch sees no GPU.")

    compute, figures = Compute.choose(), {}
    shape = SMALL | {"num_hidden_layers": 1} if args.rehearse else LLAMA_8B
    scratch = args.figures.parent if args.figures else None
    print(hardware(compute))
    for name, result in measurements(shape, compute, args.turns, scratch):
        print(f"{name}: {figures.setdefault(name, result)}", flush=True)
    if args.figures:
        args.figures.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()

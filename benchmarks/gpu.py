"""The generator's reward step on a GPU, at the shape of Llama-3.1-8B with random weights.

Sixteen pairs at their longest, against a plain step that keeps every activation and the logits of
every position. It needs only PyTorch, transformers, peft and pydantic, and downloads nothing.
"""

import argparse

import torch
from shapes import LLAMA_8B, random_llama, random_traces
from timing import hardware, median_ratio

from fedsyn.config.schema import GeneratorConfig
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.rehearse):
        print("Skipped: PyTorch sees no GPU.")
        return

    compute = Compute.choose()
    shape = SMALL | {"num_hidden_layers": 1} if args.rehearse else LLAMA_8B
    trainer = RewardTrainer(random_llama(shape, compute), GeneratorConfig(), seed=0)
    traces, rewards = random_traces(TEXTS, shape["vocab_size"]), torch.linspace(-1, 1, TEXTS)
    print(hardware(compute))
    for step in (fedsyn_step, plain_step):
        compute.reset_peak_memory()
        try:
            step(trainer, traces, rewards)
        except torch.OutOfMemoryError:
            print(f"{step.__name__}: does not fit")
            return
        print(f"{step.__name__}: {compute.peak_memory() / 1e9:.1f} GB at its peak")
    sides = {
        "plain": (TEXTS, lambda: plain_step(trainer, traces, rewards)),
        "fedsyn": (TEXTS, lambda: fedsyn_step(trainer, traces, rewards)),
    }
    print(f"reward step: {median_ratio(sides, 'texts', args.turns):.2f}×")


if __name__ == "__main__":
    main()

"""Training the generator's LoRA adapter towards texts that earned a high reward."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Completion, Preference, Trace
from fedsyn.generation.bfloat16 import in_bfloat16
from fedsyn.generation.int8 import using
from fedsyn.generation.prefix_tree import build_trees
from fedsyn.runtime.arithmetic import backward_in_turn, fast_arithmetic, shard_count
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import atomically

# On a CPU, small micro-batches take no longer, need less memory, and let two cores overlap.
MICRO_BATCH_TOKENS_ON_CPU = 128


def policy_loss(new: Tensor, old: Tensor, rewards: Tensor, clip_range: float) -> Tensor:
    """Compute PPO's clipped loss on mean token log-probabilities ℓ.

    Where ℓ_new = ℓ_old, its gradient is that of the paper's −mean(r·(ℓ_new − ℓ_old)).
    """
    ratio = (new - old).exp()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratio * rewards, clipped * rewards).mean()


def log_probs(model: Any, completions: Sequence[Completion]) -> Tensor:
    return torch.stack([per_token.sum() for per_token in token_log_probs(model, completions)])


def token_log_probs(model: Any, completions: Sequence[Completion]) -> list[Tensor]:
    """Score each completion's generated tokens, computing logits at those positions only."""
    sequences = [c.prompt_ids + c.token_ids[:-1] for c in completions]
    spans: dict[int, Tensor] = {}
    for rows, tree in build_trees(sequences, model.device):
        generated = [completions[row].token_ids for row in rows]
        nodes = [
            n for path, ids in zip(tree.paths, generated, strict=True) for n in path[-len(ids) :]
        ]
        targets = torch.tensor([token for ids in generated for token in ids], device=model.device)
        logits = model(
            **tree.inputs(model.device, model.dtype),
            use_cache=False,
            logits_to_keep=torch.tensor(nodes, device=model.device),
        ).logits[0]
        per_token = -F.cross_entropy(logits.float(), targets, reduction="none")
        spans.update(zip(rows, per_token.split([len(ids) for ids in generated]), strict=True))
    return [spans[row] for row in range(len(completions))]


class RewardTrainer:
    """Puts a LoRA adapter into `model`, in place, and trains nothing else.

    The layers in `quantized` sample in 8 bits, so they need no more than 16 to train the adapter.
    """

    def __init__(
        self, model: Any, settings: GeneratorConfig, seed: int, quantized: Iterable[nn.Module] = ()
    ) -> None:
        self.model, self.settings, self.quantized = model, settings, list(quantized)
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_dropout=settings.lora_dropout,
            target_modules=settings.lora_modules,  # peft defaults to the query and the value.
        )
        torch.manual_seed(seed)
        try:
            self.adapter = peft.get_peft_model(model, lora)
        except ValueError as error:
            raise InputError(
                f"Cannot add an adapter to {settings.model!r}; set generator.lora-modules to the "
                f"names of its attention projections. ({error})"
            ) from error
        model.eval()
        wanted, is_cpu = settings.gradient_checkpointing, model.device.type == "cpu"
        self.recomputes = model.device.type == "cuda" if wanted is None else wanted
        self.most_tokens = settings.micro_batch_tokens
        if is_cpu:
            self.most_tokens = min(self.most_tokens, MICRO_BATCH_TOKENS_ON_CPU)
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=settings.learning_rate, fused=True)

    def update(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        """Take a step per `train_batch_size` texts, which the current adapter must have sampled."""
        torch.manual_seed(seed)
        size, rewards = self.settings.train_batch_size, rewards.to(self.model.device)
        with self._training_mode():
            for start in range(0, len(traces), size):
                # Sorting puts prompts with a common prefix into the same micro-batch.
                rows = range(len(traces))[start : start + size]
                order = sorted(rows, key=lambda row: traces[row][0].prompt_ids)
                batch, earned = [traces[row] for row in order], rewards[order]
                self._step(
                    self._loss(batch[part], earned[part], on_policy=start == 0)
                    * (len(batch[part]) / len(batch))
                    for part in _micro_batches(batch, self.most_tokens)
                )
                advance(len(batch))

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        """Train by DPO. The reference is the model without its adapter."""
        torch.manual_seed(seed)
        order, size = torch.randperm(len(pairs)).tolist(), self.settings.train_batch_size
        with self._training_mode():
            for start in range(0, len(pairs), size):
                batch = [pairs[row] for row in order[start : start + size]]
                # A pair is joined into one trace, so that it stays in one micro-batch.
                joined = [[*better, *worse] for better, worse in batch]
                parts = [batch[part] for part in _micro_batches(joined, self.most_tokens)]
                # This freezes the adapter, so it must end before any backward pass begins.
                with torch.no_grad(), self.adapter.disable_adapter():
                    references = list(map(self._margins, parts))
                self._step(
                    -F.logsigmoid(beta * (self._margins(part) - reference)).sum() / len(batch)
                    for part, reference in zip(parts, references, strict=True)
                )
                advance(len(batch))

    def save(self, folder: Path) -> None:
        with atomically(folder) as draft:
            self.adapter.save_pretrained(draft, save_embedding_layers=False)

    def state_dict(self) -> dict[str, Any]:
        if not self.optimizer.state:
            return {}
        return {"weights": self.parameters, "optimizer": self.optimizer.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, saved in zip(self.parameters, state["weights"], strict=True):
            parameter.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])

    def _margins(self, pairs: Sequence[Preference]) -> Tensor:
        """Return log π(preferred) − log π(rejected) for each pair."""
        completions = [c for pair in pairs for trace in pair for c in trace]
        better, worse = log_probs(self.model, completions).view(len(pairs), 2, -1).sum(2).T
        return better - worse

    def _step(self, losses: Iterator[Tensor]) -> None:
        """Take a step on the sum of the micro-batches' losses, whose logits are freed in turn."""
        # Recomputing redraws the dropout masks, which a forward pass must not do meanwhile.
        overlap = not self.recomputes and shard_count(self.model.device) > 1
        backward_in_turn(losses, overlap)
        torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _loss(self, traces: Sequence[Trace], rewards: Tensor, on_policy: bool) -> Tensor:
        per_sentence = log_probs(self.model, [c for trace in traces for c in trace])
        lengths = rewards.new_tensor([_length(trace) for trace in traces])
        new = per_sentence.view(len(traces), -1).sum(1) / lengths
        sampled = rewards.new_tensor([sum(c.log_prob for c in trace) for trace in traces]) / lengths
        # On the first step only dropout tells the two apart, and that must not trigger clipping.
        old = new.detach() if on_policy else sampled
        return policy_loss(new, old, rewards, self.settings.clip_range)

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        # Dropout in the frozen model would set ℓ_new below the ℓ_old that sampling measured.
        for name, module in self.model.named_modules():
            module.training = "lora_dropout" in name
        # transformers' own checkpointing needs training mode, which would turn that dropout on.
        modules = self.model.modules() if self.recomputes else []
        layers = [layer for layer in modules if isinstance(layer, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            with fast_arithmetic(self.model.device), using(in_bfloat16(self.quantized)):
                yield
        finally:
            for layer in layers:
                del layer.forward
            self.model.eval()


def _length(trace: Trace) -> int:
    return sum(len(completion.token_ids) for completion in trace)


def _micro_batches(traces: Sequence[Trace], max_tokens: int) -> Iterator[slice]:
    """Split texts into slices of at most `max_tokens` generated tokens, or of one longer text."""
    start = tokens = 0
    for row, trace in enumerate(traces):
        if row > start and tokens + _length(trace) > max_tokens:
            yield slice(start, row)
            start, tokens = row, 0
        tokens += _length(trace)
    yield slice(start, len(traces))

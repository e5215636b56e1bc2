"""Private training against our own without privacy, and against Opacus on identical batches.

SST-2, with the model's own dropout. Every side includes its optimizer steps, and the private ones
their noise. Opacus's two modes get the fixes that they need to be correct on BERT, its own faster
and non-cryptographic noise, and the very physical batches that we drew. Without privacy, batches of
64 and of the private size are both timed. Rates are in tokens a second, without padding.
"""

import argparse
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from opacus.grad_sample import (
    GradSampleModule,
    GradSampleModuleFastGradientClipping,
    register_grad_sampler,
)
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from timing import hardware, seconds

from fedsyn.config.schema import ClientsConfig, DataConfig, PrivacyConfig
from fedsyn.config.schema.training import TUNINGS
from fedsyn.data.tasks import load_task
from fedsyn.data.units import units_of
from fedsyn.models.classifier import Classifier
from fedsyn.models.scaling import Scaling
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.step import DpSgd
from fedsyn.runtime.devices import Compute
from fedsyn.training.objectives import Supervised
from fedsyn.training.trainer import Trainer, batches_by_length
from fedsyn.utils.seeds import random_stream

PRIVACY = PrivacyConfig(noise_multiplier=1.0, reproducible=True)  # the same batches in every turn
MAX_HOOK_BYTES = 8e9


@register_grad_sampler(Scaling)
def scaling_gradients(layer, inputs, backprops):
    """Without this rule for IA3, Opacus would fall back on a slower, general one."""
    products = inputs[0] * backprops
    return {layer.weight: products.reshape(len(products), -1, products.shape[-1]).sum(1)}


@cache
def whole_set(model):
    """All of SST-2's training rows, and their lengths in tokens."""
    task = load_task(DataConfig(name="sst2"), seed=0)
    classifier = Classifier.pretrained(model, task.label_names, 128, Compute.choose(), seed=0)
    return task.train, classifier.tokenize(task.train.texts).lengths


class Race:
    def __init__(self, model, tuning, rows, batch):
        self.model, self.settings = model, ClientsConfig(tuning=tuning, batch_size=batch, epochs=1)
        self.task = load_task(DataConfig(name="sst2", limit=rows), seed=0)
        self.tokens = self.classifier().tokenize(self.task.train.texts)
        self.objective = Supervised(torch.from_numpy(self.task.train.labels))
        self.steps = self.draw_batches()

    def classifier(self, precision="float32"):
        """Private clients train in float32, whereas others take bfloat16 on a GPU."""
        names, compute = self.task.label_names, Compute.choose(precision=precision)
        return Classifier.pretrained(self.model, names, 128, compute, 0, self.settings)

    def dp_sgd(self):
        budget = Budget.of(PRIVACY, self.settings, len(self.tokens), trainings=1)
        return DpSgd(PRIVACY, budget, charge=lambda phase: None, ghost_clipping=True)

    def draw_batches(self):
        """Each private step's physical batches."""
        classifier, steps = self.classifier(), [[]]

        def losses(rows):
            steps[-1].append(rows)
            return self.objective.per_row(classifier.forward(self.tokens.batch(rows)), rows)

        units = units_of(self.task.train)
        for _ in self.dp_sgd().steps(classifier.network, losses, units, self.tokens.lengths, 0):
            steps.append([])
        return steps[:-1]

    def plain(self, batch):
        """A short run must pad as little as a whole epoch does, so its batches are cut from one."""
        classifier, (everything, lengths) = self.classifier("auto"), whole_set(self.model)
        epoch = batches_by_length(lengths, batch, random_stream(0))
        epoch.sort(key=lambda rows: sum(len(everything.texts[row][0]) for row in rows))
        parts = np.array_split(range(len(epoch)), max(1, len(self.tokens) // batch))
        rows = everything.take(np.concatenate([epoch[part[len(part) // 2]] for part in parts]))
        tokens, objective = classifier.tokenize(rows.texts), Supervised(torch.tensor(rows.labels))
        trainer = Trainer(classifier, self.settings.model_copy(update={"batch_size": batch}))
        return tokens.lengths.sum(), lambda: trainer.fit(tokens, objective, 1, seed=0)

    def tokens_in(self, steps):
        return sum(self.tokens.lengths[rows].sum() for step in steps for rows in step)

    def private(self):
        trainer, units = Trainer(self.classifier(), self.settings), units_of(self.task.train)
        dp, amount = self.dp_sgd(), self.tokens_in(self.steps)
        return amount, lambda: trainer.fit_privately(self.tokens, self.objective, units, dp, seed=0)

    def opacus(self, ghost, most_steps=None):
        classifier = self.classifier()
        network, device = classifier.network.train(), classifier.compute.device
        adamw = Trainer(classifier, self.settings).optimizer
        steps = self.steps[:most_steps]
        dp = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 1}
        for table in (m for m in network.modules() if isinstance(m, torch.nn.Embedding)):
            table.register_forward_pre_hook(lambda _, ids: (ids[0].contiguous(),))
        if ghost:
            module = GradSampleModuleFastGradientClipping(network, max_grad_norm=1.0)
            optimizer = DPOptimizerFastGradientClipping(adamw, **dp)
            criterion = DPLossFastGradientClipping(module, optimizer, torch.nn.CrossEntropyLoss())
        else:
            module, optimizer = GradSampleModule(network), DPOptimizer(adamw, **dp)
            criterion = F.cross_entropy

        def train():
            for step in steps:
                for rows in step:
                    inputs = {k: v.to(device) for k, v in self.tokens.batch(rows).items()}
                    if self.settings.tuning == "full":  # Opacus needs a row for each example.
                        positions = torch.arange(inputs["input_ids"].shape[1], device=device)
                        inputs["position_ids"] = positions.repeat(len(rows), 1)
                    with classifier.compute.autocast():
                        output = module(**inputs)
                    labels = self.objective.labels[rows].to(device)
                    criterion(output.logits.float(), labels).backward()
                    optimizer.signal_skip_step(rows is not step[-1])
                    optimizer.step()
                    optimizer.zero_grad()

        return self.tokens_in(steps), train

    def sides(self):
        batch, network = self.settings.batch_size, self.classifier().network
        sides = {"plain, 64": self.plain(64), f"plain, {batch}": self.plain(batch)}
        sides |= {"private": self.private(), "Opacus, ghost": self.opacus(ghost=True)}
        weights = sum(p.numel() for p in network.parameters() if p.requires_grad)
        if 4 * weights * max(len(rows) for step in self.steps for rows in step) < MAX_HOOK_BYTES:
            is_slow = self.settings.tuning == "full"
            sides["Opacus, hooks"] = self.opacus(ghost=False, most_steps=1 if is_slow else None)
        return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tuning", default=",".join(TUNINGS))
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    for tuning in args.tuning.split(","):
        print(f"{args.model}, {tuning}, {args.rows:,} rows, {hardware(Compute.choose())}; tokens/s")
        sides, ratios = Race(args.model, tuning, args.rows, args.batch).sides(), []
        for _ in range(args.turns):
            rates = {name: tokens / seconds(work) for name, (tokens, work) in sides.items()}
            print("; ".join(f"{name}: {rate:,.0f}" for name, rate in rates.items()), flush=True)
            opacus = max(rate for name, rate in rates.items() if name.startswith("Opacus"))
            rivals = [rates["plain, 64"], rates[f"plain, {args.batch}"], opacus]
            ratios.append(rates["private"] / np.array(rivals))
        small, large, opacus = np.median(ratios, axis=0)
        print(
            f"private training: {small:.2f}× our own without privacy ({large:.2f}× if that takes "
            f"batches of {args.batch}), {opacus:.2f}× Opacus's faster mode"
        )


if __name__ == "__main__":
    main()

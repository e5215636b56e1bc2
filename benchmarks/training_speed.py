"""Client training against a plain loop padded to 128 tokens: SST-2, batch 16, same rows.

Both sides include tokenizing and building their optimizer. They take turns, and the median of the
turns' ratios is the result.
"""

import argparse

import torch
from timing import hardware, median_ratio

from fedsyn.config.schema import ClientsConfig, DataConfig
from fedsyn.data.tasks import load_task
from fedsyn.models.classifier import Classifier
from fedsyn.runtime.devices import Compute
from fedsyn.training.objectives import Supervised
from fedsyn.training.trainer import Trainer

SETTINGS = ClientsConfig(batch_size=16, learning_rate=3e-4)


def plain_loop(classifier, rows):
    network, device = classifier.network.train(), classifier.compute.device
    sentences = [text[0] for text in rows.texts]
    inputs = classifier.tokenizer(
        sentences, padding="max_length", max_length=128, truncation=True, return_tensors="pt"
    )
    inputs["labels"] = torch.from_numpy(rows.labels)
    optimizer = torch.optim.AdamW(network.parameters(), lr=SETTINGS.learning_rate)
    for batch in torch.randperm(len(rows)).split(SETTINGS.batch_size):
        network(
            **{name: column[batch].to(device) for name, column in inputs.items()}
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fedsyn_trainer(classifier, rows):
    objective = Supervised(torch.from_numpy(rows.labels))
    Trainer(classifier, SETTINGS).fit(classifier.tokenize(rows.texts), objective, epochs=1, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, default=3200)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()

    task = load_task(DataConfig(name="sst2", limit=args.rows), seed=0)
    compute = Compute.choose()
    print(f"{args.model}, {len(task.train):,} rows, {hardware(compute)}")

    def side(train):
        classifier = Classifier.pretrained(args.model, task.label_names, 128, compute, seed=0)
        train(classifier, task.train.take(range(32)))  # warm up
        return len(task.train), lambda: train(classifier, task.train)

    sides = {"plain loop": side(plain_loop), "fedsyn": side(fedsyn_trainer)}
    print(f"training: {median_ratio(sides, 'examples', args.turns):.1f}×")


if __name__ == "__main__":
    main()

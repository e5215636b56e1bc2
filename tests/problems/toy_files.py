"""Toy sentences with tags, and with prices in the thousands."""

import csv
import random

import tomli_w

from tests import toy

TAGS = ["about film", "praise, warm", "strongly"]
COLUMNS = {"multi-label": "tags", "regression": "price"}


def rows(count, seed):
    rng, made = random.Random(seed), []
    for mood in rng.choices(list(toy.WORDS), k=count):
        text = toy.sentence(mood, rng)
        holds = "film" in text, mood == "positive", "very" in text
        tags = [tag for tag, own in zip(TAGS, holds, strict=True) if own]
        price = 2000 + 5000 * holds[1] + 1500 * holds[2] + rng.gauss(0, 200)
        made.append({"text": text, "tags": "|".join(tags), "price": round(price, 2)})
    return made


def write(path, records, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def write_config(folder, problem, model):
    write(folder / "train.csv", rows(300, seed=1))
    write(folder / "test.csv", rows(100, seed=2))
    data = {"train": "train.csv", "test": "test.csv", "problem": problem, "unlabelled": ["?"]}
    data |= {"label": COLUMNS[problem]} | ({"label-separator": "|"} if "label" in problem else {})
    config = {
        "rounds": 2,
        "device": "cpu",
        "strategy": {"name": "fedavg"},
        "data": data,
        "partition": {"kind": "iid"},
        "evaluation": {"alone": False},
        "tracking": {"report": False},
        "clients": {
            "count": 2,
            "models": [model],
            "epochs": 6,
            "threads": 1,
            "learning-rate": 5e-3,
        },
        "server": {"model": model},
    }
    (folder / "toy.toml").write_text(tomli_w.dumps(config))
    return folder / "toy.toml"

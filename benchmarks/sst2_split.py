"""Split SST-2's training file by sentence, into files on which to tune.

Most of its rows are phrases of a few thousand sentences. Rows held out at random overlap those that
remain, and so favour settings that memorise. Here a held-out sentence takes its phrases with it.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

from fedsyn.config.schema import DataConfig
from fedsyn.data.tasks import load_task
from fedsyn.utils.seeds import random_stream

FEWEST_WORDS = 8  # shorter rows are seldom whole sentences


def sentences_of(texts):
    """Map each text to those that contain it, and that no other text contains."""
    containing = defaultdict(set)
    for text in sorted(texts, key=len, reverse=True):
        if text not in containing:
            for start in range(len(text)):
                for end in range(start + 1, len(text) + 1):
                    if text[start:end] in texts:
                        containing[text[start:end]].add(text)
    return containing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sentences", type=int, default=1500)
    args = parser.parse_args()

    task = load_task(DataConfig(name="sst2"), seed=0)
    texts = [tuple(text.split()) for (text,) in task.train.texts]
    labels = [task.label_names[label] for label in task.train.labels]
    containing = sentences_of(set(texts))
    whole = sorted(text for text in set().union(*containing.values()) if len(text) >= FEWEST_WORDS)
    held = {whole[row] for row in random_stream(0).permutation(len(whole))[: args.sentences]}
    rows = list(zip(texts, labels, strict=True))
    parts = {
        "train": [(text, label) for text, label in rows if not containing[text] <= held],
        "validation": list({text: label for text, label in rows if text in held}.items()),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, own in parts.items():
        with (args.out / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("sentence", "label"), *((" ".join(t), y) for t, y in own)])
        print(f"{name}: {len(own):,} rows")


if __name__ == "__main__":
    main()

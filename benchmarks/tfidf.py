"""TF-IDF with logistic regression, on the pooled rows and at one site of four.

    python benchmarks/tfidf.py banking77 bbc_news sst2

Its penalty, and whether it takes word pairs, are chosen on a fifth of the training rows. With
--macro-f1 they are chosen by that score, and so are character n-grams and balanced class weights.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from own_files import TASKS, initialised, spread
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline

from fedsyn import load_config
from fedsyn.data.federated import FederatedDataset

WORDS = [{"ngram_range": (1, 1)}, {"ngram_range": (1, 2)}]
CHARACTERS = {"analyzer": "char_wb", "ngram_range": (2, 5)}


def scores(train, test, features, inverse_penalty, weights):
    """Return the accuracy and the macro-F1."""
    model = make_pipeline(
        TfidfVectorizer(**features, sublinear_tf=True),
        LogisticRegression(C=inverse_penalty, class_weight=weights, max_iter=300),
    )
    model.fit(list(map(" ".join, train.texts)), train.labels)
    predicted = model.predict(list(map(" ".join, test.texts)))
    return np.mean(predicted == test.labels), f1_score(test.labels, predicted, average="macro")


def tuned(rows, thorough):
    order = np.random.default_rng(0).permutation(len(rows))
    validation, train = map(rows.take, np.split(order, [len(rows) // 5]))
    features = [*WORDS, CHARACTERS] if thorough else WORDS
    grid = product(features, (3, 30, 300), (None, "balanced") if thorough else (None,))
    return max(grid, key=lambda own: scores(train, validation, *own)[thorough])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--out", type=Path, default=Path("runs/own-files"))
    parser.add_argument("--macro-f1", action="store_true")
    given = parser.parse_args()
    for task in given.tasks:
        config = initialised(task, given.out.resolve())
        by_seed = [FederatedDataset.of(load_config(config, [f"seed={seed}"])) for seed in range(3)]
        pooled, test = by_seed[0].task.train, by_seed[0].task.test
        sites = [dataset.examples(0) for dataset in by_seed]
        at_site = tuned(sites[0], given.macro_f1)
        alone = spread([scores(site, test, *at_site)[0] for site in sites])
        accuracy, f1 = scores(pooled, test, *(chosen := tuned(pooled, given.macro_f1)))
        print(f"{task}: pooled {accuracy:.3f}, macro-F1 {f1:.3f} {chosen}, one site {alone}")


if __name__ == "__main__":
    main()

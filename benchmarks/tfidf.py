"""TF-IDF with logistic regression, on the pooled rows and at one site of four.

    python benchmarks/tfidf.py banking77 bbc_news sst2

Its penalty, and whether it takes word pairs, are chosen on a fifth of the training rows.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from own_files import TASKS, initialised, spread
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from fedsyn import load_config
from fedsyn.data.federated import FederatedDataset


def accuracy(train, test, longest, inverse_penalty):
    model = make_pipeline(
        TfidfVectorizer(ngram_range=(1, longest), sublinear_tf=True),
        LogisticRegression(C=inverse_penalty, max_iter=300),
    )
    model.fit(list(map(" ".join, train.texts)), train.labels)
    return model.score(list(map(" ".join, test.texts)), test.labels)


def tuned(rows):
    order = np.random.default_rng(0).permutation(len(rows))
    validation, train = map(rows.take, np.split(order, [len(rows) // 5]))
    return max(product((1, 2), (3, 30, 300)), key=lambda own: accuracy(train, validation, *own))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--out", type=Path, default=Path("runs/own-files"))
    given = parser.parse_args()
    for task in given.tasks:
        config = initialised(task, given.out.resolve())
        by_seed = [FederatedDataset.of(load_config(config, [f"seed={seed}"])) for seed in range(3)]
        pooled, test = by_seed[0].task.train, by_seed[0].task.test
        sites = [dataset.examples(0) for dataset in by_seed]
        at_site = tuned(sites[0])
        alone = spread([accuracy(site, test, *at_site) for site in sites])
        print(f"{task}: pooled {accuracy(pooled, test, *tuned(pooled)):.3f}, one site {alone}")


if __name__ == "__main__":
    main()

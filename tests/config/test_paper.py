"""The twelve shipped experiments against the FedSTG paper's published settings."""

from itertools import product

import pytest

from fedsyn import load_config
from fedsyn.config.load import load_folder

BERT, DISTILBERT = "bert-base-uncased", "distilbert-base-uncased"
TEXTS = {"sst2": 25_000, "qqp": 49_401, "mnli": 550_152}
MODELS = {"homogeneous": [BERT] * 10, "heterogeneous": [BERT] * 5 + [DISTILBERT] * 5}
EXPERIMENTS = list(product(TEXTS, MODELS, [1, 100]))


def test_there_are_twelve():
    assert set(load_folder("fedstg")) == {f"{t}-{m}-alpha{a}" for t, m, a in EXPERIMENTS}


@pytest.mark.parametrize(("task", "models", "alpha"), EXPERIMENTS)
def test_each_has_the_published_values(task, models, alpha):
    config = load_config(f"fedstg/{task}-{models}-alpha{alpha}")
    clients, server, generator = config.clients, config.server, config.generator

    assert (config.data.name, config.data.max_length, config.data.limit) == (task, 128, None)
    assert (config.partition.kind, config.partition.alpha) == ("dirichlet", alpha)
    assert (clients.count, clients.fraction, config.rounds, clients.epochs) == (10, 1, 10, 3)
    assert [clients.model_of(client).name for client in range(10)] == MODELS[models]
    assert (server.model, generator.model) == (BERT, "meta-llama/Llama-3.1-8B-Instruct")
    assert clients.batch_size == server.batch_size == generator.train_batch_size == 16
    assert (clients.learning_rate, server.learning_rate) == (2e-5, 2e-5)
    assert (generator.learning_rate, generator.max_grad_norm) == (3e-6, 10)
    assert (generator.lora_rank, generator.lora_alpha, generator.lora_dropout) == (16, 32, 0.1)
    assert (generator.texts_per_round, generator.max_new_tokens) == (TEXTS[task], 100)
    assert (generator.top_k, generator.top_p, generator.temperature) == (50, 0.9, 0.8)
    assert generator.no_repeat_ngram_size == 3
    assert config.strategy.tables["fedstg"] == {"temperature": 1.0, "texts-per-exchange": 16}

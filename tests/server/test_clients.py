"""The server's handle and the real ClientApp, joined by the local grid."""

import shutil

import pytest
import torch

from fedsyn import Cohort, Payload, RunError
from fedsyn.client import worker
from fedsyn.client.handler import RequestHandler
from fedsyn.client.store import ClientStore
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import RequestBatch
from fedsyn.runtime.devices import torch_threads
from fedsyn.server import transport
from fedsyn.training.objectives import Distillation
from fedsyn.training.trainer import Trainer
from fedsyn.utils.seeds import derive_seed
from tests import toy

TEXTS = [("the film is good",), ("the plot is very dull",), ("bad",)]
OBJECTIVE = Distillation(torch.tensor([1, 0, 0]), torch.tensor([[0.0, 1], [2, 0], [1, 1]]), 2.0)


def store_of(clients, id):
    return ClientStore(clients.folder.working_states(clients.config, clients.common.run) / str(id))


def a_round(clients):
    cohort = clients.sample(1)
    cohort.train()
    cohort.distil(TEXTS, OBJECTIVE, passes=1)
    cohort.distil(TEXTS, OBJECTIVE, passes=1)
    return torch.stack([logits for _, logits in cohort.score(TEXTS)])


class Twice(LocalGrid):
    def pull_messages(self, message_ids):
        waiting = dict(self._waiting)
        super().pull_messages(message_ids)
        self._waiting = waiting
        return super().pull_messages(message_ids)


class Backwards(LocalGrid):
    def pull_messages(self, message_ids):
        return super().pull_messages(reversed(message_ids))


class NewWorkerEachTime(LocalGrid):
    def pull_messages(self, message_ids):
        worker.worker_for.cache_clear()
        return super().pull_messages(message_ids)


class LosesClientTwo(LocalGrid):
    def pull_messages(self, message_ids):
        ids = [id for id in message_ids if self._waiting[id].content["header"]["client"] != 2]
        return super().pull_messages(ids)


@pytest.mark.parametrize("grid", [Twice, Backwards, NewWorkerEachTime])
def test_repeats_order_and_workers_do_not_change_the_numbers(connect, grid, monkeypatch):
    expected = a_round(connect()[0])
    monkeypatch.setattr(transport, "MAX_IN_FLIGHT", 3)
    monkeypatch.setattr(worker, "MAX_NETWORKS", 1)
    assert torch.equal(a_round(connect(grid=grid)[0]), expected)
    assert not torch.equal(expected[0], expected[1])


def test_distillation_keeps_one_optimizer_across_exchanges(connect, cpu):
    clients, _ = connect()
    cohort = clients.sample(1)
    cohort.train()
    config = clients.config
    expected = Classifier.pretrained(config.clients.models[0].name, list(toy.WORDS), 128, cpu, 0)
    store, client = store_of(clients, 0), clients.all[0]
    expected.load_weights(store.read(client.version).tensors)
    trainer = Trainer(expected, config.clients)

    for exchange in (1, 2, 3):
        cohort.distil(TEXTS, OBJECTIVE, passes=1)
        with torch_threads(config.clients.threads):
            seed = derive_seed(config.seed, 0, f"0/distil/{exchange}")
            trainer.fit(expected.tokenize(TEXTS), OBJECTIVE, 1, seed)

    torch.testing.assert_close(store.read(client.version).tensors, expected.weights())
    assert len(list(store.folder.glob("*.safetensors"))) <= 2  # older versions are deleted


@pytest.mark.parametrize(
    ("count", "fraction", "size"), [(10, 0.25, 3), (10, 0.01, 1), (100, 0.07, 7), (10, 1.0, 10)]
)
def test_a_round_samples_the_ceiling_of_c_times_k(connect, count, fraction, size):
    clients, _ = connect(
        "partition.kind=iid", f"clients.count={count}", f"clients.fraction={fraction}"
    )
    cohorts = [[client.id for client in clients.sample(number).members] for number in range(1, 200)]
    assert {len(set(cohort)) for cohort in cohorts} == {size}
    assert {id for cohort in cohorts for id in cohort} == set(range(count))


def test_weights_are_shares_of_the_sampled_clients_rows(connect):
    cohort = connect("clients.fraction=0.5")[0].sample(1)
    first, second = (client.examples for client in cohort.members)
    weights = [weight for weight, _ in cohort.score(TEXTS)]
    assert weights == pytest.approx([first / (first + second), second / (first + second)])


def test_traffic_is_the_texts_down_and_the_logits_up(connect):
    clients, _ = connect()
    list(clients.sample(1).score([("the film is good",)] * 1000))
    assert clients.transport.bytes_up == pytest.approx(4 * 1000 * 2 * 4, rel=0.02)
    assert clients.transport.bytes_down == pytest.approx(
        4 * 1000 * len('["the film is good"],'), rel=0.01
    )


@pytest.mark.parametrize("grid", [LocalGrid, Twice, NewWorkerEachTime])
def test_scored_texts_are_not_sent_again_and_teach_the_same(connect, grid):
    def distilled(scored, grid):
        clients, _ = connect(grid=grid)
        cohort = clients.sample(1)
        list(cohort.score(scored))
        cohort.train()
        before = clients.transport.bytes_down
        cohort.distil(texts, OBJECTIVE, passes=1)
        size, last = (clients.transport.bytes_down - before) / 4, clients.all[3].version
        return size, last, store_of(clients, 3).read(last).tensors

    texts = [(text + " and dull" * 100,) for (text,) in TEXTS]
    in_full, key, expected = distilled(texts[::-1], LocalGrid)
    size, same_key, weights = distilled([*texts, ("bad",)], grid)
    assert size < 400 and in_full > 2700 and same_key == key
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_clients_that_are_not_to_distil_store_no_texts_and_get_them_if_they_do(connect):
    clients, _ = connect("strategy.fedstg.client-passes=0")
    list(clients.sample(1).score(TEXTS))
    assert not list(store_of(clients, 0).folder.glob("*-score-*"))
    clients.sample(1).distil(TEXTS, OBJECTIVE, passes=1)
    assert store_of(clients, 0).read(clients.all[0].version).tensors


def test_a_client_gets_the_texts_unless_it_has_scored_them_since_the_checkpoint(connect):
    clients, _ = connect()
    list(Cohort(clients, clients.all[:2]).score(TEXTS))

    def carry_texts():
        step = Payload({"step": "any", "values": {"texts": TEXTS}})
        batches = clients.batches("train.distil", clients.all, step, "")
        return [b"very dull" in batch.requests[-1].body.values for batch in batches]

    assert carry_texts() == [False, False, True, True]
    clients.settle()
    assert all(carry_texts())
    clients.sample(1).train()
    assert not list(store_of(clients, 0).folder.glob("*-score-*"))


def test_a_missing_reply_names_the_client(connect):
    clients, _ = connect("clients.timeout=0.2", grid=LosesClientTwo)
    with pytest.raises(RunError, match=r"Client 2 \(.*distilbert.*\) sent no reply to `train`"):
        clients.sample(1).train()


def test_a_clients_error_names_the_client_and_the_cause(connect, monkeypatch):
    monkeypatch.setattr(RequestHandler, "train", lambda site, *_: 1 / (site.header.client - 1))
    with pytest.raises(RunError, match=r"Client 1 .* failed in `train`: ZeroDivisionError"):
        connect()[0].sample(1).train()


def test_a_lost_model_is_an_error_and_not_a_fresh_start(connect):
    clients, _ = connect()
    clients.sample(1).train()
    shutil.rmtree(store_of(clients, 0).folder)
    with pytest.raises(RunError, match=r"Client 0 .* is missing"):
        clients.evaluate()


def test_data_that_changed_after_partitioning_is_noticed(connect, tmp_path):
    clients, _ = connect(f"data.train={toy.write_reviews(tmp_path / 'rows.csv', 100, seed=1)}")
    toy.write_reviews(tmp_path / "rows.csv", 100, seed=2)
    with pytest.raises(RunError, match="not what the server partitioned"):
        clients.sample(1).train()


def test_no_more_clients_are_asked_at_once_than_the_config_allows(connect):
    in_flight = []

    class Counting(LocalGrid):
        def pull_messages(self, message_ids):
            in_flight.append(len(self._waiting))
            return super().pull_messages(message_ids)

    connect("clients.at-once=2", grid=Counting)[0].sample(1).train()
    assert max(in_flight) == 2


@pytest.mark.parametrize("has_workers", [True, False])
def test_workers_get_the_largest_client_first_and_replies_keep_their_order(connect, has_workers):
    asked = []

    class Recording(LocalGrid):
        def push_messages(self, messages):
            asked.extend(RequestBatch.read(own.content).header.client for own in messages)
            return super().push_messages(messages)

    clients, _ = connect("clients.count=4", grid=Recording)
    clients.transport.has_workers = has_workers
    work = [2, 9, 1, 5]
    replies = clients.ask("evaluate", clients.all, Payload(), lambda client: work[client.id])
    assert [client.id for client, _ in replies] == [0, 1, 2, 3]
    assert asked == ([1, 3, 0, 2] if has_workers else [0, 1, 2, 3])

"""Clients that are late, fail or send nonsense; and secure sums, with and without them."""

import math
from importlib import import_module

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from flwr.common import bytes_to_ndarray
from flwr.common.constant import ErrorCode
from scipy.stats import kstest

from fedsyn import InputError, Payload, RunError, Spec, Strategy, client_step, load_config
from fedsyn.client.handler import RequestHandler
from fedsyn.launch import engines
from fedsyn.protocol import masking
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import Reply
from fedsyn.report.export import write_report
from fedsyn.runs.planning import make_plan
from fedsyn.server.secure_sum import FLOWERS_WORKFLOW, MODULUS
from fedsyn.training.averaging import weighted_sum
from tests.sites import LABELS

TEXTS = [("the film is good",), ("the plot is very dull",), ("bad",)]
SECURE, THREE = "federation.secure-aggregation=true", "clients.min-replies=3"


def failing(when=lambda content: True, clients=(2,)):
    class Failing(LocalGrid):
        def pull_messages(self, message_ids):
            content = self._waiting[message_ids[0]].content
            if content["header"]["client"] in clients and when(content):
                error = Error(ErrorCode.NODE_UNAVAILABLE, "gone\x1b[2J")
                return [Message(error, reply_to=self._waiting.pop(message_ids[0]))]
            return super().pull_messages(message_ids)

    return Failing


def tampering(change):
    class Tampering(LocalGrid):
        def pull_messages(self, message_ids):
            client = self._waiting[message_ids[0]].content["header"]["client"]
            (message,) = super().pull_messages(message_ids)
            if client == 2:
                message.content = Reply(change(Reply.read(message.content).payload)).content()
            return [message]

    return Tampering


def at_stage(stage):
    return lambda content: content["masking"]["stage"] == stage


@pytest.fixture
def cohort(connect):
    return lambda *overrides, grid=LocalGrid: connect(*overrides, grid=grid)[0].everyone()


def mean_without_client_two(cohort):
    scored = [pair for id, pair in enumerate(cohort().score(TEXTS)) if id != 2]
    return sum(share * logits for share, logits in scored) / sum(share for share, _ in scored)


FAULTS = {
    "gone": failing(),
    "not finite": tampering(lambda p: Payload(tensors={"logits": p.tensors["logits"] * math.nan})),
    "other shapes": tampering(lambda p: Payload(tensors={"logits": p.tensors["logits"][1:]})),
    "other shapes or types": tampering(lambda p: Payload()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_others_shares_are_renormalised(cohort, fault):
    with pytest.raises(RunError, match=rf"Client 2 .*{fault}"):
        cohort(grid=FAULTS[fault]).consensus(TEXTS)
    tolerant = cohort(THREE, grid=FAULTS[fault])
    torch.testing.assert_close(tolerant.consensus(TEXTS)[0], mean_without_client_two(cohort))
    (record,) = tolerant.clients.dropouts.end_round()
    assert record["id"] == 2 and fault in record["reason"] and "\x1b" not in record["reason"]


def test_averaged_weights_are_renormalised_too(cohort, classifier_folder):
    alike = f"clients.models={classifier_folder('bert')}"
    whole = cohort(alike)
    start = RequestHandler(whole.clients.batches("train", whole.members, Payload(), "")[0].header)
    start = start.classifier.trained()
    trained = [pair for id, pair in enumerate(cohort(alike).train_from(start)) if id != 2]
    total = sum(share for share, _ in trained)
    expected = weighted_sum((share / total, own) for share, own in trained)
    torch.testing.assert_close(cohort(alike, THREE, grid=failing()).average_from(start), expected)


def test_too_few_replies_end_the_run(cohort):
    with pytest.raises(RunError, match=r"Client 2 .* fewer than clients\.min-replies = 3"):
        cohort(THREE, grid=failing(clients=(0, 2))).train()


def test_a_straggler_is_left_at_the_deadline_and_goes_on_from_what_the_server_knows(cohort):
    class Late(LocalGrid):
        def pull_messages(self, message_ids):
            header = self._waiting.get(message_ids[0]) and self._waiting[message_ids[0]].content
            if header and header["header"]["client"] == 3 and self.is_late:
                super().pull_messages(message_ids)  # it does the work, too late
            return super().pull_messages(message_ids)

    late, untrained = cohort(THREE, "clients.timeout=1", grid=Late), cohort()
    Late.is_late = True
    late.train()
    assert [client.id for client in late.present] == [0, 1, 2]
    assert "sent no reply to `train` within 1 s" in late.clients.dropouts.end_round()[0]["reason"]
    Late.is_late = False
    same = [
        torch.equal(a[1], b[1])
        for a, b in zip(late.score(TEXTS), untrained.score(TEXTS), strict=True)
    ]
    assert same == [False, False, False, True]


@pytest.mark.parametrize("strategy", ["fedstg", "feddf", "flwr.serverapp.strategy:FedMedian"])
def test_a_run_records_who_was_missing_and_lets_them_rejoin(
    run_locally, monkeypatch, classifier_folder, strategy
):
    def away(content):
        return content["header"]["round"] != 2 and content["header"]["kind"] != "query.export"

    monkeypatch.setattr(engines, "LocalGrid", failing(away, clients=(2, 3)))
    alike = [f"clients.models={classifier_folder('bert')}"] * (":" in strategy)
    private = [LABELS, "privacy.noise-multiplier=2", "privacy.epsilon=9", "clients.batch-size=99"]
    short = ["rounds=3", "clients.epochs=1", "generator.texts-per-round=8"]
    run = run_locally(
        f"strategy.name={strategy}", "clients.min-replies=2", *short, *private, *alike
    )
    rounds, result = run.read_metrics(), run.read_result()
    assert [[own["id"] for own in r.get("missing", [])] for r in rounds] == [[2, 3], [], [2, 3]]
    assert "Client 3 was missing from 2 round(s)." in result["notes"]
    # What a client may have spent while unheard is never understated.
    spent = [record["clients"][3]["epsilon"] for record in rounds]
    assert spent[0] == spent[2] == result["epsilon"] == 9 > spent[1] > 0
    assert rounds[0]["clients"][3]["accuracy"] is None is not rounds[1]["clients"][3]["accuracy"]
    if strategy == "fedstg":
        assert "report.html" in write_report([run.path])


def test_dp_fedavg_goes_on_without_naming_who_failed(run_locally, monkeypatch, classifier_folder):
    monkeypatch.setattr(engines, "LocalGrid", failing())
    settings = [LABELS, "strategy.name=dp-fedavg", "privacy.noise-multiplier=1", "clients.epochs=1"]
    settings.append(f"clients.models={classifier_folder('bert')}")
    with pytest.raises(RunError, match="A client failed"):
        run_locally(*settings)
    run = run_locally(*settings, THREE)
    assert run.status() == "completed" and "gone" not in run.log.read_text()


@pytest.mark.parametrize("minimum", [[], [THREE]])
def test_a_lost_request_goes_again_to_a_site_that_is_online(connect, minimum):
    seen = []
    clients, _ = connect(*minimum, grid=failing(lambda c: seen.append(c) or len(seen) == 1))
    clients.transport.deployed = True
    for client in clients.all:
        client.node = clients.transport.grid.get_node_ids()[0]
    assert len(list(clients.everyone().score(TEXTS))) == 4 and len(seen) == 2


def test_a_secure_sum_is_the_plain_one_and_each_vector_looks_uniform(cohort):
    seen = []

    class Listening(LocalGrid):
        def pull_messages(self, message_ids):
            (message,) = super().pull_messages(message_ids)
            seen.extend(Reply.read(message.content).payload.tensors.items())
            return [message]

    secure = cohort(SECURE, grid=Listening).consensus(TEXTS * 50)
    torch.testing.assert_close(secure, cohort().consensus(TEXTS * 50), atol=1e-6, rtol=0)
    vectors = [bytes_to_ndarray(own.numpy().tobytes()) for name, own in seen if name == "vector"]
    assert {name for name, _ in seen} == {"weight", "vector"} and len(vectors) == 4
    assert all(kstest(vector / MODULUS, "uniform").pvalue > 1e-9 for vector in vectors)


def test_masks_depend_on_the_whole_key(cohort, monkeypatch):
    key = bytes(range(32))
    swapped = key[4:8] + key[:4] + key[8:]  # the same to Flower, which folds a key into 32 bits
    assert not np.array_equal(*(masking.masks_from(k, MODULUS, [(9,)]) for k in (key, swapped)))
    for module in (masking.FLOWERS_MOD, FLOWERS_WORKFLOW):  # so a sum fails if it uses Flower's
        monkeypatch.setattr(import_module(module), "pseudo_rand_gen", None)
    secure, plain = cohort(SECURE).mean_logits(TEXTS), cohort().mean_logits(TEXTS)
    torch.testing.assert_close(secure, plain, atol=1e-6, rtol=0)


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_a_secure_sum_survives_a_drop_out_at_any_stage(cohort, stage):
    mean, _ = cohort(SECURE, THREE, grid=failing(at_stage(stage))).consensus(TEXTS)
    is_counted = stage == "unmask"
    expected = cohort().consensus(TEXTS)[0] if is_counted else mean_without_client_two(cohort)
    torch.testing.assert_close(mean, expected, atol=1e-6, rtol=0)


def test_a_halted_protocol_and_a_value_out_of_range_are_errors(cohort):
    half_gone = failing(at_stage("collect_masked_vectors"), clients=(1, 2))
    with pytest.raises(RunError, match="halted: fewer than 3 of its 4"):
        cohort(SECURE, "clients.min-replies=1", grid=half_gone).mean_logits(TEXTS)
    with pytest.raises(RunError, match=r"Client 0 .* beyond ±1e-06"):
        cohort(SECURE, THREE, "federation.secure-range=1e-6").mean_logits(TEXTS)
    with pytest.raises(RunError, match="no single reply"):
        list(cohort(SECURE).score(TEXTS))
    asked = cohort(SECURE)
    with pytest.raises(RunError, match="sends nothing unmasked"):
        list(asked.clients.ask("query.score", asked.members, Payload({"texts": TEXTS})))


class Poll(Strategy):
    """Counts the labels."""

    spec = Spec(global_model="none", replies="summed")

    @client_step
    def vote(client, request):
        votes = torch.from_numpy(client.rows.labels).bincount(minlength=2).float()
        return Payload(tensors={"votes": votes})

    def run_round(self, number):
        total = self.server.clients.everyone().add_up(self.vote, Payload(), {"votes": [2]})
        return {"votes": total["votes"].sum().item()}


@pytest.mark.parametrize("secure", [[], [SECURE, "federation.secure-range=400"]])
def test_votes_add_up(run_locally, secure):
    run = run_locally(f"strategy.name={__name__}:Poll", "rounds=1", *secure)
    assert run.read_metrics()[0]["votes"] == pytest.approx(400, abs=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        ["strategy.name=flwr.serverapp.strategy:FedMedian"],
        ["strategy.name=dp-fedavg", "privacy.epsilon=1"],
        ["clients.fraction=0.25"],
    ],
)
def test_what_looks_at_single_replies_refuses_secure_aggregation(
    toy_config, classifier_folder, overrides
):
    alike = f"clients.models={classifier_folder('bert')}"
    with pytest.raises(InputError, match=r"aggregate securely|at least two"):
        make_plan(load_config(toy_config, [SECURE, alike, *overrides]))

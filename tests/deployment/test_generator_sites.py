"""Sites fine-tune the generator's adapter as simulated clients do."""

import pytest

from tests.deployment.local_sites import kept_at, weights

pytestmark = pytest.mark.full

SETTINGS = ["strategy.name=federated-generator", "clients.steps=2", "clients.batch-size=20"]
SETTINGS += ["generator.control-code=write {label} :", "prompt.labels.positive=good"]
SETTINGS += ["generator.tuning-length=8", "generator.texts-per-round=32", "generator.token-bias=2"]
SETTINGS += ["privacy.epsilon=4", "privacy.reproducible=true", "evaluation.held-out=0.2"]


def test_sites_give_the_simulations_adapter_and_texts(deploy, simulate, nodes):
    simulated, deployed = simulate(*SETTINGS), deploy(*SETTINGS)
    learnt = "generator/adapter_model.safetensors", "histogram.json", "pmi.safetensors"
    for file in (*learnt, "synthetic.jsonl"):
        assert (deployed.path / file).read_bytes() == (simulated.path / file).read_bytes()
    assert deployed.read_result()["epsilon"] == simulated.read_result()["epsilon"]
    for node in nodes:
        assert weights(kept_at(node, deployed).model()) == weights(deployed.model())

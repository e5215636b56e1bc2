"""`fedsyn generate` through a real vLLM server."""

import json

import pytest

from fedsyn import open_run
from tests import toy
from tests.sites import LABELS
from tests.watched import LOOPBACK

pytestmark = pytest.mark.full


def test_vllm_writes_what_transformers_does_with_the_adapter_and_leaves_nothing(
    start_fedsyn, run_locally, vllm_executable, tmp_path
):
    model = toy.save_generator(tmp_path / "llama", head_size=64)
    run = run_locally(
        *(LABELS, "strategy.name=federated-generator", "strategy.federated-generator.last=tune"),
        *("rounds=1", "clients.count=2", "clients.learning-rate=1e-2", f"generator.model={model}"),
    )
    greedy = ["generator.top-k=1", "generator.guidance=0.0", "generator.min-new-tokens=0"]
    served = ["generator.backend=vllm", f"generator.executable={vllm_executable}"]
    options = ["--count", "10", "--seed", "0", "--out", "more.jsonl"]
    files, scratch = set(run.path.rglob("*")), tmp_path / "scratch"
    scratch.mkdir()
    job = start_fedsyn(
        "generate", run.path, *greedy, *served, *options, TMPDIR=str(scratch)
    ).watch()

    assert job.process.returncode == 0, job.output
    rows = list(map(json.loads, (tmp_path / "more.jsonl").read_text().splitlines()))
    local = open_run(run.path).generate(10, greedy, seed=0)
    near = [row | {"perplexity": pytest.approx(row["perplexity"], rel=1e-3)} for row in local]
    assert len(rows) == 10 and rows == near
    assert not job.survivors() and set() < job.listening <= LOOPBACK
    assert set(run.path.rglob("*")) == files and not list(scratch.glob("fedsyn-*"))

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedsyn.config.load import load_folder
from fedsyn.data.builtin import BUILTINS
from fedsyn.generation import causal_model
from fedsyn.models import hub, pretrained
from tests.served.faults import faulty_server


@pytest.fixture
def made_up_glue(tmp_path, monkeypatch):
    for task in (BUILTINS[name] for name in ("sst2", "qqp", "mnli")):
        (tmp_path / task.name).mkdir()
        for split in ("train", *task.tests.values()):
            rows = {column: [f"{split} {row}" for row in range(60)] for column in task.text}
            rows["label"] = [row % len(task.labels) for row in range(60)]
            pq.write_table(pa.table(rows), tmp_path / task.name / f"{split}.parquet")
    monkeypatch.setenv("FEDSYN_DATA_DIR", str(tmp_path))


@pytest.mark.slow
def test_check_passes_on_the_papers_configs_and_loads_no_weights(fedsyn, made_up_glue, monkeypatch):
    for module in (hub, pretrained, causal_model):
        monkeypatch.setattr(module, "load_weights", None)
    for name, config in load_folder("fedstg").items():
        status, out, error = fedsyn("check", f"fedstg/{name}", "--json")
        assert status == 0, error
        assert json.loads(out)["synthetic_texts"] == 10 * config.generator.texts_per_round


@pytest.mark.slow
def test_a_model_that_the_hub_denies_passes_check_and_stops_a_run_with_the_way_in(
    start_fedsyn, toy_config, tmp_path
):
    settings = [toy_config, "generator.backend=vllm", "generator.model=some/llama"]
    with faulty_server(lambda *_: (403, {})) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        for command, status in (("check", 0), ("run", 2)):
            done = start_fedsyn(command, *settings, **env).watch()
            assert done.process.returncode == status, done.output
            assert "ask for access at https://huggingface.co/some/llama" in done.output
    assert not (tmp_path / "runs").exists()

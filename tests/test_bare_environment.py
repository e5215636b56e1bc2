"""The GPU tests and benchmark, with everything hidden that a bare PyTorch machine lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HIDDEN = ["flwr", "ray", "datasets", "pyarrow", "tomli_w", "hypothesis", "opacus", "dp_accounting"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        ("-m pytest tests/gpu --confcutdir tests/gpu", " passed"),
        ("benchmarks/generator_memory.py --rehearse --turns 1", "reward step: "),
    ],
)
def test_it_runs_without_flower_or_the_hub(tmp_path, command, outcome):
    hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "HF_HUB_OFFLINE": "1"}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and outcome in done.stdout, done.stdout + done.stderr

"""These tests need only PyTorch, transformers, peft, pydantic and pytest, and download nothing:

python -m pytest tests/gpu --confcutdir tests/gpu
"""

import pytest
import torch

from fedsyn.runtime.devices import Compute
from tests import toy


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Compute.choose("cuda")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A test that makes sense on a CPU runs there too, so that it cannot rot unseen."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def toy_bert(tmp_path_factory):
    return str(toy.save_classifier(tmp_path_factory.mktemp("bert"), "bert"))


@pytest.fixture(scope="session")
def toy_llama(tmp_path_factory):
    return str(toy.save_generator(tmp_path_factory.mktemp("llama")))

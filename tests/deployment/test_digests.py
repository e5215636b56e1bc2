"""The server and its sites must have the same copy of each model that they share."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from fedsyn import InputError
from fedsyn.models.digests import digest_of
from tests.deployment.local_sites import SHORT, site_status


def other_weights(folder):
    weights = load_file(folder / "model.safetensors")
    weights[min(weights)] = weights[min(weights)] + 1
    save_file(weights, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


def edit(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def other_config(folder):
    edit(folder / "config.json", lambda config: config.update(hidden_act="relu"))


def other_tokenizer(folder):
    def swap(tokenizer):
        words = tokenizer["model"]["vocab"]
        words["good"], words["bad"] = words["bad"], words["good"]

    edit(folder / "tokenizer.json", swap)


@pytest.fixture
def copy(classifier_folder, tmp_path):
    source = Path(classifier_folder("bert"))
    return shutil.copytree(source, tmp_path / "models" / source.name)


@pytest.mark.parametrize("change", [other_weights, other_config, other_tokenizer])
def test_a_digest_follows_what_a_model_computes(copy, classifier_folder, tmp_path, change):
    (copy / "README.md").write_text("A copy.")
    edit(copy / "config.json", lambda config: config.update(transformers_version="5.0.0"))
    before = digest_of(str(copy), tmp_path / "cache")
    assert before == digest_of(classifier_folder("bert"))
    change(copy)
    assert digest_of(str(copy), tmp_path / "cache") != before


def test_weights_are_read_once(copy, tmp_path, monkeypatch):
    before = digest_of(str(copy), tmp_path / "cache")
    monkeypatch.delattr(hashlib, "file_digest")
    assert digest_of(str(copy), tmp_path / "cache") == before


def test_a_hub_copy_and_a_folder_copy_agree(copy, tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub" / "models--someone--toy", "a" * 40
    shutil.copytree(copy, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert digest_of("someone/toy") == digest_of(str(copy))


@pytest.mark.parametrize("strategy", ["fedavg", "fedridge"])
def test_the_server_names_the_site_and_the_model_that_differ(
    deploy, nodes, copy, classifier_folder, strategy
):
    other_weights(copy)
    nodes[1]["models"] = str(copy.parent)
    with pytest.raises(InputError, match=f"Site 1: Its copy of the model '{copy.name}' differs"):
        deploy(*SHORT, f"strategy.name={strategy}", f"clients.models={classifier_folder('bert')}")
    assert [site_status(node)["runs"] for node in nodes] == [[], [], []]

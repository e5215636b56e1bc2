"""The bundle for a site without internet."""

import ensurepip
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest

from fedsyn.deployment.wheel import ROOT, write_wheel
from fedsyn.models.digests import digest_of


def test_the_wheel_holds_the_packages_configs_and_requirements_and_nothing_else(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    with ZipFile(write_wheel(tmp_path)) as wheel:
        wheel.extractall(unpacked := tmp_path / "unpacked")
    (packed,) = metadata.distributions(path=[str(unpacked)])
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    folders = {file.parts[0] for file in packed.files}
    assert folders == {*packages, f"fedsyn-{packed.version}.dist-info"}
    assert (unpacked / "fedsyn" / "configs" / "quickstart.toml").is_file()
    required = [line for line in packed.requires if "extra ==" not in line]
    assert required == project["project"]["dependencies"]
    assert not list(unpacked.rglob("*.pyc"))


@pytest.mark.full
def test_a_site_installs_a_bundle_and_can_pack_the_same_wheel_again(
    fedsyn, classifier_folder, tmp_path, monkeypatch
):
    # The index is a stand-in with pip alone, so the dependencies are left out.
    index = Path(ensurepip.__file__).with_name("_bundled")
    if not (index / f"pip-{metadata.version('pip')}-py3-none-any.whl").is_file():
        pytest.skip("This Python has no wheel of the installed pip.")
    for key, value in {"NO_INDEX": "1", "NO_DEPS": "1", "FIND_LINKS": str(index)}.items():
        monkeypatch.setenv(f"PIP_{key}", value)
    model = Path(classifier_folder("bert"))
    assert fedsyn("deploy", "d", "--sites", 1, "--bundle", "--model", model)[0] == 0
    bundle = shutil.move(tmp_path / "d" / "bundle", tmp_path / "a stick")
    site, venv = tmp_path / "d" / "site-0", tmp_path / "venv"

    def install():
        env = {"PATH": os.environ["PATH"], "PYTHON": sys.executable}
        command = [bundle / "install.sh", site, venv]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert (done := install()).returncode == 0, done.stderr
    assert (venv / "bin" / "fedsyn").is_file()
    assert tomllib.loads((site / "site.toml").read_text())["models"] == "models"
    assert digest_of(str(site / "models" / model.name)) == digest_of(str(model))

    code = "import pathlib, fedsyn.deployment.wheel as w; w.write_wheel(pathlib.Path())"
    subprocess.run([venv / "bin" / "python", "-I", "-c", code], check=True)
    (again,), (first,) = tmp_path.glob("*.whl"), bundle.glob("wheels/fedsyn-*.whl")
    with ZipFile(again) as ours, ZipFile(first) as theirs:
        assert set(ours.namelist()) == set(theirs.namelist())

    first.write_bytes(b"")
    assert "damaged" in install().stderr

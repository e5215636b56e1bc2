"""`fedsyn deploy --bundle`: the wheels and models for a site without internet."""

import hashlib
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from fedsyn.deployment.wheel import write_wheel
from fedsyn.utils.errors import InputError, RunError, cause_of
from fedsyn.utils.files import atomically

MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.md", "LICENSE*"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", ".*"]
INSTALL = """\
#!/bin/sh
# Installs fedsyn and the models without a network. PYTHON names Python {python}, if need be.
set -eu
site=${{1:?usage: install.sh SITE_FOLDER [ENVIRONMENT]}} venv=${{2:-/opt/fedsyn/venv}}
bundle=$(cd "$(dirname "$0")" && pwd) python=${{PYTHON:-python{python}}}
fail() {{ echo "Error: $1" >&2; exit 2; }}
[ -f "$site/site.toml" ] || fail "$site has no site.toml; name the site's folder."
fits='from platform import *; assert (python_version_tuple()[:2], system(), machine()) == {fits}'
"$python" -c "$fits" 2>/dev/null || fail "The wheels need Python {python} on {system}; set PYTHON."
(cd "$bundle" && sha256sum --check --quiet SHA256SUMS) || fail "It is damaged; copy it again."
"$python" -m venv --without-pip "$venv"
"$venv/bin/python" "$(echo "$bundle"/wheels/pip-*.whl)/pip" --isolated install --quiet \\
    --disable-pip-version-check --no-index --no-deps --force-reinstall "$bundle"/wheels/*.whl
mkdir -p "$site/models" && cp -R "$bundle/models/." "$site/models"
grep -q '^ *models *=' "$site/site.toml" || printf '\\nmodels = "models"\\n' >> "$site/site.toml"
echo "Installed, with the models in $site/models. Next: $venv/bin/fedsyn site init $site"
"""


def check_bundle(models: Sequence[str]) -> None:
    """Refuse what would fail only after the long download."""
    if not models:
        raise InputError("Name each model that the sites' runs will use, with --model.")
    if len(set(map(_name_at_sites, models))) < len(models):
        raise InputError("A site knows a model by the last part of its name, and two share one.")
    if not find_spec("pip"):
        raise InputError(f"--bundle needs pip; run `{sys.executable} -m ensurepip` first.")
    from fedsyn.models.hub import check_weights, load_model_config, load_tokenizer

    for name in models:
        for check in (load_model_config, load_tokenizer, check_weights):
            check(name)


def write_bundle(folder: Path, models: Sequence[str]) -> None:
    """The wheels have the versions installed here, and fit this machine's Python and system."""
    try:
        with atomically(folder) as draft:
            (draft / "wheels").mkdir(parents=True)
            for name in models:
                _copy_model(name, draft / "models" / _name_at_sites(name))
            _collect_wheels(draft / "wheels")
            _write_checksums(draft)
            (draft / "install.sh").write_text(_install_script(), encoding="utf-8")
            (draft / "install.sh").chmod(0o755)
    except OSError as error:
        raise RunError(f"Cannot write the bundle {folder} ({cause_of(error)}).") from None


def _name_at_sites(name: str) -> str:
    return Path(name).absolute().name


def _copy_model(name: str, target: Path) -> None:
    from huggingface_hub import snapshot_download

    if not (source := Path(name)).is_dir():
        wanted = snapshot_download(name, allow_patterns=MODEL_FILES, ignore_patterns=OTHER_FORMATS)
        source = Path(wanted)
    for file in filter(Path.is_file, source.rglob("*")):
        own = file.relative_to(source).as_posix()
        if _matches(own, MODEL_FILES) and not _matches(own, OTHER_FORMATS):
            (target / own).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / own)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _collect_wheels(folder: Path) -> None:
    """A local version, such as PyTorch's +cpu, is not on PyPI, so the pin leaves that part out."""
    installed = {d.name: d.version for d in reversed([*metadata.distributions()])}
    pins = [f"{name}=={version.partition('+')[0]}" for name, version in installed.items()]
    with tempfile.TemporaryDirectory() as scratch:
        (constraints := Path(scratch, "pins.txt")).write_text("\n".join(pins), encoding="utf-8")
        command = [sys.executable, "-m", "pip", "wheel", "--disable-pip-version-check"]
        command += ["--wheel-dir", str(folder), "--constraint", str(constraints)]
        command += [str(write_wheel(Path(scratch))), "pip"]
        if subprocess.run(command, check=False).returncode:
            raise RunError(
                "pip could not collect the wheels, and says why above. It needs an index with the "
                "versions installed here; PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS adds one. Then run "
                "`fedsyn deploy` again with --bundle, and without --sites or --add-site."
            )


def _write_checksums(folder: Path) -> None:
    lines = []
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        lines.append(f"{digest}  {file.relative_to(folder)}\n")
    (folder / "SHA256SUMS").write_text("".join(lines), encoding="utf-8")


def _install_script() -> str:
    version, system = platform.python_version_tuple()[:2], (platform.system(), platform.machine())
    fits = repr((version, *system)).replace("'", '"')
    return INSTALL.format(python=".".join(version), system=" ".join(system), fits=fits)

"""The Flower app that `fedsyn run` submits."""

import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedsyn.config.schema import Config
from fedsyn.utils.plugins import is_plugin

SERVER_APP, CLIENT_APP = "server_app", "client_app"

RunConfig = dict[str, str | bool]


def run_config_of(config: Config, out: Path | None, resume: bool) -> RunConfig:
    return {"experiment": tomli_w.dumps(config.as_table()), "out": str(out or ""), "resume": resume}


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Use /tmp if TMPDIR is long, since Ray's socket paths must fit in about a hundred bytes.
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fedsyn", dir=base) as scratch:
        yield Path(scratch)


def stage_app(home: Path, run_config: RunConfig) -> Path:
    """Write an app that only names the installed packages, so that no checkout is needed."""
    components = {"serverapp": f"{SERVER_APP}:app", "clientapp": f"{CLIENT_APP}:app"}
    project = {
        "project": {"name": "fedsyn", "version": "0", "description": "", "license": "Apache-2.0"},
        "tool": {
            "flwr": {"app": {"publisher": "fedsyn", "components": components, "config": run_config}}
        },
    }
    app = home / "app"
    app.mkdir()
    (app / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return app


def stage_plugin(name: str, app: Path) -> None:
    """Add a loaded plug-in's module, or the Python files of its package, unless it is installed."""
    top = name.partition(":")[0].partition(".")[0]
    if not is_plugin(name) or top in ("fedsyn", "strategies"):
        return
    module = sys.modules[top]
    source = Path(str(module.__file__ or next(iter(module.__path__))))
    source = source.parent if source.name == "__init__.py" else source
    if not source.is_relative_to(sysconfig.get_path("purelib")):
        for file in source.rglob("*.py") if source.is_dir() else [source]:
            target = app / file.relative_to(source.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)

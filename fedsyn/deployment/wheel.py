"""Packs the running fedsyn into a wheel, since it may be on no index."""

import hashlib
import re
import tomllib
from base64 import urlsafe_b64encode
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

ROOT = Path(__file__).parents[2]  # of a checkout, or else site-packages
PACKAGES = ("fedsyn", "strategies", "server_app", "client_app")


def write_wheel(folder: Path) -> Path:
    installed = metadata.distribution("fedsyn")
    stem = f"fedsyn-{installed.version}"
    files = {name: file for package in PACKAGES for name, file in _files(package).items()}
    described = {
        name: installed.read_text(name) or ""
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    }
    if not (ROOT / "fedsyn" / "configs").is_dir():  # A checkout keeps them beside the package.
        files |= {f"fedsyn/{name}": file for name, file in _files("configs").items()}
        described["METADATA"] = _with_current_requirements(described["METADATA"])
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in described.items()}
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(file)},{len(file)}" for name, file in files.items()]
    files[record] = "\n".join([*lines, f"{record},,\n"]).encode()
    with ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w", ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _files(folder: str) -> dict[str, bytes]:
    found = {file.relative_to(ROOT).as_posix(): file for file in (ROOT / folder).rglob("*")}
    return {
        name: file.read_bytes()
        for name, file in sorted(found.items())
        if file.is_file() and "__pycache__" not in name and "/." not in name
    }


def _with_current_requirements(description: str) -> str:
    """An editable install keeps the requirements that its checkout had at the time."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    head, _, body = description.partition("\n\n")
    kept = [
        line for line in head.splitlines() if not re.match(r"Requires-Dist:(?!.*extra =)", line)
    ]
    required = [f"Requires-Dist: {requirement}" for requirement in project["dependencies"]]
    return "\n".join([*kept, *required, "", body])


def _digest(content: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()

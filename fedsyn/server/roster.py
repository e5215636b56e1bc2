"""What a deployment's server folder records: each site's public key, and each run's folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedsyn.utils.errors import InputError
from fedsyn.utils.files import read_versioned, write_json

FORMAT = 1
SETTINGS = "server.toml"


@dataclass(frozen=True)
class Submission:
    """A run, and why each site that is not in it stayed out."""

    run_id: str
    folder: str
    refusals: list[str]


@dataclass(frozen=True)
class Roster:
    folder: Path

    @classmethod
    def here(cls) -> "Roster | None":
        """`fedsyn serve` starts each run in its folder. Another SuperLink has no roster."""
        return cls(Path.cwd()) if Path(SETTINGS).is_file() else None

    def ids(self) -> dict[bytes, int]:
        """Map each public key, as Flower stores it, to the id in its file's name."""
        ids: dict[bytes, int] = {}
        for file in sorted((self.folder / "sites").glob("*.pub")):
            if not (name := re.fullmatch(r"site-(0|[1-9][0-9]*)", file.stem)):
                raise InputError(f"Rename {file} to site-<id>.pub, with the id of its site.")
            if (key := _public_key(file)) in ids:
                raise InputError(
                    f"{file} holds the key of site {ids[key]}. Each site makes its own, with "
                    "`fedsyn site init`."
                )
            ids[key] = int(name[1])
        return ids

    def record(self, run: Submission) -> None:
        file = self.folder / "submissions" / f"{run.run_id}.json"
        write_json(file, {"format": FORMAT, **vars(run)})

    def submissions(self) -> list[Submission]:
        """The runs in the order in which they were last started."""
        files = sorted(self.folder.glob("submissions/*.json"), key=lambda f: f.stat().st_mtime_ns)
        records = (read_versioned(file, FORMAT, "a list of runs") for file in files)
        return [Submission(r["run_id"], r["folder"], r["refusals"]) for r in records]


def _public_key(file: Path) -> bytes:
    try:
        key = load_ssh_public_key(file.read_bytes())
    except ValueError:
        key = None
    if not isinstance(key, EllipticCurvePublicKey):
        raise InputError(
            f"{file} is not an ECDSA public key; it should be the site.key.pub that "
            "`fedsyn site init` wrote at the site."
        )
    return public_key_to_bytes(key)

"""Which clients were in each sum of noise shares.

A resumed run asks for its sums again, and clients replay their shares. Two sums that differed by
one client would give away that client's share, with only its own noise. So would two in which
one client had lost its share and drawn it anew.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from fedsyn.utils.files import durably, read_versioned

FORMAT = 1


@dataclass(frozen=True)
class Summed:
    clients: list[int]
    shares: int  # into which the noise was divided
    draws: list[str]  # which name the clients' noise


def summed_before(file: Path, request: str) -> Summed | None:
    earlier = _sums(file).get(request)
    return Summed(**earlier) if earlier else None


def record_summed(file: Path, request: str, summed: Summed) -> None:
    """Call this before the sum is unmasked."""
    content = {"format": FORMAT, "sums": _sums(file) | {request: vars(summed)}}
    with durably(file) as draft:
        draft.write_text(json.dumps(content), encoding="utf-8")


def _sums(file: Path) -> dict[str, dict]:
    return read_versioned(file, FORMAT, "a run folder")["sums"] if file.exists() else {}

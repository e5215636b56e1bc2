"""The card beside each model that a site is left with."""

import re
from pathlib import Path

from fedsyn.errors import printable
from fedsyn.files import write_text
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record
from fedsyn.runs.guarantee import in_words


def write_card(folder: Path, whose: str, result: Record) -> None:
    site, own = result["site"], (result["clients"] or [{}])[0]
    is_global = whose == "global"
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: text-classification\n---\n",
        "# The global model\n" if is_global else f"# Site {site}'s own model\n",
        f"- Started from: {_code(result['global_model'] if is_global else own['model'])}",
        f"- Trained by: {_code(result['strategy'])}, {result['rounds']} round(s)",
        f"- Run: {result['run_id']}",
        f"- Labels: {', '.join(map(_code, result['data']['labels']))}",
        f"- Privacy, as the server reports it for all sites: {_guarantee(result)}.",
    ]
    if own.get("epsilon") is not None:
        lines.append(
            f"- Spent on this site's rows, by its own ledger: ε = {round_up(own['epsilon'])}. "
            "Other runs on the same rows add to that."
        )
    option = "" if is_global else f" --client {site}"
    lines.append(f"\nTo label a file: `fedsyn predict RUN_FOLDER FILE{option}`\n")
    write_text(folder / "README.md", "\n".join(lines))


def _guarantee(result: Record) -> str:
    if result["epsilon"] is None:
        return "no guarantee (ε = ∞), so the model may reveal the rows that it learnt from"
    return _code(in_words(result))


def _code(text: str) -> str:
    """The server's words stay text."""
    return f"`{re.sub('`', chr(39), printable(text))}`"

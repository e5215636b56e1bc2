"""What a run prints after each round and at its end."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table

from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import in_words
from fedsyn.runs.held_out import HeldOut
from fedsyn.runs.scores import IN_TABLES, metric_in, problem_in, score_text
from fedsyn.runs.yardstick import Constant, of_sampled, shortfalls
from fedsyn.utils.errors import printable

MAX_CLIENT_ROWS = 20
SHOWN_TEXTS = 4


def round_summary(
    figures: Record, epsilon: float | None, texts: Record, seconds_left: float
) -> str:
    parts = [f"{name} {value:.3f}" for name, value in figures.items() if value is not None]
    parts += [f"ε {round_up(epsilon)}"] if epsilon is not None else []
    parts += [f"texts {fate} {texts[fate]}" for fate in ("replaced", "dropped") if texts.get(fate)]
    return ", ".join(parts) + (f"; about {duration(seconds_left)} to go" if seconds_left else "")


def mean_scores(scores: Sequence[Record]) -> Record:
    """Average the scores that all the records have."""
    shared = [name for name in scores[0] if all(name in own for own in scores)] if scores else []
    return {name: fmean(own[name] for own in scores) for name in shared}


def closing_summary(folder: RunFolder) -> str:
    result = folder.read_result()
    sent, received = (size_in_words(result[key]) for key in ("bytes_up", "bytes_down"))
    took = f" The run took {duration(total)}." if (total := result["seconds"]["total"]) else ""
    sections = [
        _scores(result),
        _held_out(result),
        f"{_calibration(result)}Clients sent {sent} and received {received}.{took}\n"
        f"Privacy: {in_words(result)}.",
        _texts(folder.read_texts(), result["rounds"]),
        _distance(result.get("synthetic_set")),
        "\n".join(f"Warning: {printable(words)}" for words in shortfalls(result)),
        f"Run folder: {folder.path}",
    ]
    return "\n" + "\n\n".join(filter(None, sections))


def plain_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 2) -> str:
    """Format a table without markup. The first `left` columns are aligned to the left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(printable(name), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _scores(result: Record) -> str:
    problem, main = problem_in(result), metric_in(result)
    metrics = [key for key in result if key.startswith(IN_TABLES[problem])]
    has_gain = any(f"{main}_alone" in client for client in result["clients"])

    def row(who: str, model: str, examples: str, scores: Record) -> list[str]:
        figures = ["-" if scores.get(m) is None else score_text(m, scores[m]) for m in metrics]
        if has_gain:
            # A client without a model of its own uses the global one.
            alone, now = scores.get(f"{main}_alone"), scores[main]
            now = result[main] if now is None else now
            figures += ["", ""] if alone is None else [f"{alone:.3f}", f"{now - alone:+.3f}"]
        spent = scores.get("epsilon")
        return [who, model, examples, *figures, *([] if spent is None else [round_up(spent)])]

    clients = [] if result["pooled"] else result["clients"]
    if len(clients) > MAX_CLIENT_ROWS:  # Those that were scored come first.
        clients = sorted(clients, key=lambda client: client[main] is None)
    rows = [row("global", result["global_model"], "", result)] if result["global_model"] else []
    rows += [
        row(f"client {client['id']}", client["model"], f"{client['examples']:,}", client)
        for client in clients[:MAX_CLIENT_ROWS]
    ]
    if len(clients) > MAX_CLIENT_ROWS:
        rows.append([f"{len(clients) - MAX_CLIENT_ROWS:,} more", "see result.json"])
    keys = [*metrics, f"{main}_alone"]
    if scored := [{k: c[k] for k in keys if k in c} for c in clients if c[main] is not None]:
        rows.append(row(f"clients' mean{of_sampled(result)}", "", "", mean_scores(scored)))
    if constant := Constant.of(problem, result):
        known = (score_text(m, constant.scores[m]) if m in constant.scores else "" for m in metrics)
        rows.append([constant.title, constant.answer, "", *known])
    size = "persons" if result["privacy_unit"] == "person" else "rows"
    more = ["alone", "gain"] * has_gain + ["ε"] * bool(result["delta"])
    return plain_table(["", "model", size, *metrics, *more], rows)


def _held_out(result: Record) -> str:
    table = HeldOut.of(result, result.get("held_out", {}))
    return f"{plain_table(table.header, table.lines, left=1)}\n{table.verdict}" if table else ""


def _calibration(result: Record) -> str:
    error = result["global_model"] and result.get("calibration_error")
    return f"The global model's expected calibration error is {error:.3f}.\n" if error else ""


def _texts(records: Iterable[Record], last_round: int) -> str:
    """Show the last round's first texts, at most two for each label."""
    shown: list[Record] = []
    for record in records:
        if record["round"] == last_round and sum(r["label"] == record["label"] for r in shown) < 2:
            shown.append(record)
        if len(shown) == SHOWN_TEXTS:
            break
    lines = []
    for record in shown:
        text = " | ".join(record[key] for key in ("text", "text_pair") if key in record)
        lines.append("  " + textwrap.shorten(printable(f"{record['label']}: {text}"), 160))
    return "\n".join(["Synthetic texts of the last round:", *lines]) if lines else ""


def _distance(measured: Record | None) -> str:
    words = (
        "The synthetic texts' Fréchet distance to the scored rows is {frechet_distance:.3f}. "
        "Between two halves of those rows it is {frechet_distance_real:.3f}."
    )
    return words.format(**measured) if measured else ""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def size_in_words(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"

"""A report's main table as text, Markdown, LaTeX and CSV records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from fedsyn.privacy.accounting import round_up
from fedsyn.report.gathering import own_settings
from fedsyn.report.rows import Row, spelt
from fedsyn.report.statistics import Spread
from fedsyn.report.synthetic_sets import distance_spreads, measured
from fedsyn.report.verdict import CLIENTS, GLOBAL, SCORES, WORST, Block, metric_of
from fedsyn.runs.folder import Record
from fedsyn.runs.guarantee import in_words
from fedsyn.runs.summary import duration, plain_table, size_in_words
from fedsyn.utils.errors import printable

HEADER = [
    *("Strategy", "Seeds", GLOBAL.title, "Gap", CLIENTS.title, "Gap", WORST.title),
    *("ε", "Sent", "Received", "Time"),
]
TRAFFIC = "bytes_up", "bytes_down"
LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$"},
    **{"±": r"$\pm$", "−": "$-$", "≈": r"$\approx$", "≤": r"$\le$"},
    **{"ε": r"$\varepsilon$", "δ": r"$\delta$", "²": "$^2$"},
}


@dataclass(frozen=True)
class Verdict:
    header: list[str]
    blocks: list[tuple[str, list[list[str]]]]  # each one's title and rows

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Verdict":
        """Build the table, leaving out the columns that no row has."""
        cells = [[_cells(block, row) for row in block.rows] for block in blocks]
        used = [i for i in range(len(HEADER)) if any(row[i] for rows in cells for row in rows)]
        kept = ([[row[i] for i in used] for row in rows] for rows in cells)
        titles = (block.title for block in blocks)
        return cls([HEADER[i] for i in used], list(zip(titles, kept, strict=True)))

    def plain(self) -> str:
        tables = (
            f"{printable(title)}\n{plain_table(self.header, rows, left=1)}"
            for title, rows in self.blocks
        )
        return "\n\n".join(tables)

    def markdown(self, notes: Sequence[str]) -> str:
        def line(cells: Sequence[str]) -> str:
            return f"| {' | '.join(map(_markdown, cells))} |"

        rule = "|---|" + "--:|" * (len(self.header) - 1)
        tables = [
            "\n".join([f"**{_markdown(title)}**", "", line(self.header), rule, *map(line, rows)])
            for title, rows in self.blocks
        ]
        return "\n\n".join([*tables, *map(_markdown, notes)]) + "\n"

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(_latex, cells)) + r" \\"

        width = len(self.header)
        lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}"]
        lines += [r"\toprule", line(self.header)]
        for title, rows in self.blocks:
            heading = rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_latex(title)}}}}} \\"
            lines += [r"\midrule", heading, *map(line, rows)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def summary_records(blocks: Sequence[Block]) -> Iterator[Record]:
    rows = [row for block in blocks for row in block.rows]
    keys = dict.fromkeys(key for row in rows for key, _ in (*row.setting, *row.variant))
    has_distances = any(map(measured, rows))
    for row in rows:
        record: Record = {"strategy": row.strategy, **keys, **dict(row.setting + row.variant)}
        record |= {"seeds": len(row.runs), "unfinished": len(row.unfinished)}
        has_global, metric = bool(GLOBAL.by_seed(row)), metric_of(rows)
        record |= _spread(metric, (GLOBAL if has_global else CLIENTS).spread(row))
        record[f"{metric}_of"] = ("global" if has_global else "clients") if row.runs else None
        for score in SCORES:
            record |= _spread(score.column(metric), score.spread(row))
        for key, spread in distance_spreads(row).items() if has_distances else ():
            record |= _spread(key, spread)
        guarantee, epsilon = row.guarantee, row.epsilon_spent
        record["epsilon"] = None if guarantee.in_name_only else epsilon
        record["delta"], record["privacy_unit"] = guarantee.delta or None, guarantee.unit
        result = row.runs[0].result if row.runs else {}
        record["guarantee"] = in_words(result | {"epsilon": epsilon}) if result else None
        record["scored_on"] = row.runs[0].config.data.score_on if result else None
        record["own_settings"] = spelt(own_settings(row, rows))
        record |= {key: round(row.mean(key)) if row.runs else None for key in TRAFFIC}
        yield record | {"seconds": round(row.seconds, 1) if row.seconds else None}


def run_records(rows: Sequence[Row]) -> Iterator[Record]:
    for row in rows:
        for run in (*row.runs, *row.unfinished):
            record: Record = {"strategy": row.strategy, **dict(row.setting + row.variant)}
            record |= {"seed": run.seed, "status": run.folder.status() or "not started"}
            record |= {s.column(run.metric): s.by_seed(row).get(run.seed) for s in SCORES}
            yield record | {"run": run.folder.path.name}


def pair_records(blocks: Sequence[Block]) -> Iterator[Record]:
    """Every difference within a block, and none across blocks."""
    for block in blocks:
        for score in (GLOBAL, CLIENTS):
            for row, other in combinations(block.rows, 2):
                if difference := score.difference(row, other):
                    low, high = difference.interval or (None, None)
                    yield {
                        **{"block": block.title, "score": score.column(metric_of(block.rows))},
                        **{"strategy": row.name, "minus": other.name, "seeds": difference.pairs},
                        **{"difference": difference.mean, "low": low, "high": high},
                        "within_noise": difference.within_noise,
                    }


def _cells(block: Block, row: Row) -> list[str]:
    name = f"{row.name} (pooled)" if row.is_pooled else row.name
    planned = len(row.runs) + len(row.unfinished)
    seeds = f"{len(row.runs)} of {planned}" if row.unfinished else str(planned)
    if not row.runs:
        return [name, seeds] + [""] * (len(HEADER) - 2)
    epsilon, guarantee = row.epsilon_spent, row.guarantee
    spent = "none" if epsilon is None else f"{round_up(epsilon, 2)} per {guarantee.unit}"
    # A centralized run's traffic is left blank, since moving its rows is not counted.
    traffic = ["" if row.is_pooled else size_in_words(round(row.mean(key))) for key in TRAFFIC]
    return [
        *(name, seeds),
        *(str(GLOBAL.spread(row) or ""), block.gap(GLOBAL, row)),
        *(str(CLIENTS.spread(row) or ""), block.gap(CLIENTS, row)),
        str(WORST.spread(row) or ""),
        "void" if guarantee.in_name_only else spent,
        *(*traffic, duration(row.seconds) if row.seconds else "withheld"),
    ]


def _spread(key: str, spread: Spread | None) -> Record:
    return {f"{key}_mean": spread and spread.mean, f"{key}_std": spread and spread.deviation}


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_|<>&$~!#]|(?<=\])[(:\[]", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in printable(text))

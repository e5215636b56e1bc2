"""Writes a report's page, tables and figures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedsyn.report.curves import curves_of
from fedsyn.report.drawing import render, styles_of
from fedsyn.report.figures import charts_of
from fedsyn.report.gathering import gather
from fedsyn.report.notes import reading_notes
from fedsyn.report.page import page
from fedsyn.report.tables import Verdict, pair_records, run_records, summary_records
from fedsyn.report.verdict import blocks_of
from fedsyn.runs.folder import Record
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import atomically, write_json, write_text
from fedsyn.utils.spreadsheets import write_csv

PAGE = "report.html"
FIGURES = (
    "accuracy-by-round",
    "loss-and-accuracy",
    "accuracy-by-epsilon",
    "accuracy-by-bytes",
    "label-mix",
    "clients",
    "predicted-against-true",
    "generator",
)


class Report:
    def __init__(self, folders: Sequence[Path], metric: str | None = None) -> None:
        self.blocks = blocks_of(gather(folders, metric))
        self.rows = [row for block in self.blocks for row in block.rows]
        self.verdict, self.notes = Verdict.of(self.blocks), reading_notes(self.rows)
        self.charts = charts_of(self.rows)

    def write_page(self, out: Path, figure_formats: Sequence[str] = ()) -> None:
        styles, drawn = styles_of(self.charts), []
        for chart in self.charts:
            files = render(chart, styles, ["svg", *figure_formats])
            drawn.append((chart, files.pop("svg")))
            for format, content in files.items():
                with atomically(out / "figures" / f"{chart.name}.{format}") as draft:
                    draft.write_bytes(content)
        write_text(out / PAGE, page(self.rows, self.verdict, self.notes, drawn))

    def write_all(self, out: Path) -> None:
        # A file of an earlier report must not pass for a part of this one.
        for stale in (file for name in FIGURES for file in out.glob(f"figures/{name}.p[nd][gf]")):
            stale.unlink()
        self.write_page(out, ["png", "pdf"])
        write_text(out / "summary.md", self.verdict.markdown(self.notes))
        write_text(out / "summary.tex", self.verdict.latex())
        (out / "curves.json").unlink(missing_ok=True)
        if curves := curves_of(self.rows):
            write_json(out / "curves.json", curves)
        for name, records in {
            "summary.csv": summary_records(self.blocks),
            "runs.csv": run_records(self.rows),
            "pairs.csv": pair_records(self.blocks),
            "samples.csv": self._samples(),
        }.items():
            (out / name).unlink(missing_ok=True)
            if listed := list(records):
                write_csv(out / name, listed)

    def _samples(self) -> Iterator[Record]:
        for row in (row for row in self.rows if row.runs):
            for record in row.runs[0].texts.samples:
                yield {"strategy": row.name, **dict(row.setting), "seed": row.runs[0].seed} | record


def write_report(
    folders: Sequence[Path], out: Path | None = None, metric: str | None = None
) -> str:
    """Write every file, and return what to tell the user."""
    report = Report(folders, metric)
    out = (out or (folders[0] if len(folders) == 1 else Path("report"))).expanduser().resolve()
    is_source = len(folders) == 1 and out == folders[0].expanduser().resolve()
    if not (is_source or (out / PAGE).is_file()) and any(out.glob("[!.]*")):
        raise InputError(f"{out} is not empty and holds no report; name another --out.")
    try:
        report.write_all(out)
    except OSError as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}); name another --out.") from None
    return f"{report.verdict.plain()}\n\nReport: {out / PAGE}"

"""`fedsyn compare`. Runs that share a seed get the same partition and initial weights."""

from collections.abc import Mapping
from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.config.tables import dotted
from fedsyn.report.export import write_report
from fedsyn.runs.comparison import RECORD, Cell, write_cells
from fedsyn.runs.composition import attempts_in, foreseen_total, spent_total
from fedsyn.runs.identity import DATA_FILES
from fedsyn.runs.notes import tell_holder
from fedsyn.runs.scores import ranking_metric
from fedsyn.runs.summary import duration
from fedsyn.studies.grid import Variant
from fedsyn.studies.jobs import Job, Jobs, alone_in, check_is_ours
from fedsyn.studies.pools import open_pool
from fedsyn.utils.errors import InputError, RunError, printable


def compare(
    configs: Mapping[Variant, Config],
    seeds: int,
    out: Path,
    engine: str,
    at_once: int | None,
    asked: str | None = None,
) -> None:
    metric = ranking_metric((c.data.problem for c in configs.values()), asked, "--metric")
    out = out.expanduser().resolve()
    check_is_ours(out, RECORD)
    jobs, cells = Jobs(out), []
    titles: dict[str, str] = {}
    unique: dict[str, Job] = {}  # a strategy that does not read a key runs once for all its values
    for variant, config in configs.items():
        try:
            by_seed = jobs.of(config, range(config.seed, config.seed + seeds))
        except InputError as error:
            raise InputError(f"{variant}: {error}") from error
        for job in by_seed:
            cells.append(_cell(variant, config, job))
            unique.setdefault(job.name, job)
            titles.setdefault(job.name, f"{variant}, seed {job.config.seed}")

    with alone_in(out):
        write_cells(out, cells)
        pending = [job for job in unique.values() if not job.is_done()]
        print(f"{len(cells)} cells need {len(unique)} runs, of which {len(pending)} are to do.")
        tell_holder(jobs.notes_for_holder)
        for line in foreseen_total(job.config for job in unique.values()):
            print(printable(line))
        if pending:
            with open_pool(jobs, list(configs.values()), engine, at_once) as pool:
                print(f"{pool.size} at a time on {pool.where}; logs in {out / 'jobs'}", flush=True)
                for number, job in enumerate(pool.run(pending), 1):
                    line = f"[{number}/{len(pending)}] {titles[job.name]}: {_outcome(job, metric)}"
                    print(printable(line), flush=True)
        print("\n" + write_report([out], metric=metric))
        for line in spent_total(attempts_in(out / "runs")):
            print(printable(line))
    if failed := sum(not job.is_done() for job in pending):
        raise RunError(f"{failed} run(s) failed. The same command resumes only those.")


def _cell(variant: Variant, asked: Config, job: Job) -> Cell:
    setting, run = dict(variant.setting), f"runs/{job.name}"
    before, after = (dict(dotted(config.as_table())) for config in (asked, job.config))
    files = {key: after[key] for key in DATA_FILES if key in after}
    overruled = {k: after.get(k) for k in setting if k in before and before[k] != after.get(k)}
    return Cell(variant.strategy, setting, job.config.seed, run, files, overruled)


def _outcome(job: Job, metric: str) -> str:
    if not job.is_done():
        return f"failed. {job.error()}" + ("" if job.failure else f" See {job.log}.")
    result = job.folder.read_result()
    score = "done" if result.get(metric) is None else f"{metric} {result[metric]:.3f}"
    return f"{score} in {duration(total)}" if (total := result["seconds"]["total"]) else score

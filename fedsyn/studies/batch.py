"""`fedsyn batch`: a run for each config of a folder."""

from collections.abc import Mapping
from pathlib import Path

from fedsyn.config.schema import MAIN_METRICS, Config
from fedsyn.launch.engines import Engine
from fedsyn.runs.composition import attempts_in, foreseen_total, spent_total
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.identity import code_digest, differences
from fedsyn.runs.planning import draft_plan, make_plan
from fedsyn.runs.summary import plain_table
from fedsyn.runs.yardstick import of_sampled
from fedsyn.studies.jobs import Job, alone_in
from fedsyn.studies.pools import InProcessPool
from fedsyn.utils.errors import InputError, RunError, listing


def run_batch(configs: Mapping[str, Config], out: Path, engine: Engine) -> None:
    """Run each config in `out`/its name. One that fails does not stop the others."""
    out = out.expanduser().resolve()
    jobs = [Job(config, RunFolder(out / name)) for name, config in configs.items()]
    for job in jobs:  # a bad config is refused before any other has taken hours
        _check(job)
    with alone_in(out):
        for line in foreseen_total(configs.values()):
            print(line)
        for job in InProcessPool(engine).run(jobs):
            if not job.is_done():
                print(f"Error in {job.name}: {job.error()}", flush=True)
    metrics = list(dict.fromkeys(MAIN_METRICS[config.data.problem] for config in configs.values()))
    header = ["experiment", "status", *metrics, "clients' mean"]
    print("\n" + plain_table(header, (_row(job, metrics) for job in jobs)))
    for line in spent_total(attempts_in(out)):
        print(line)
    if failed := [job.name for job in jobs if not job.is_done()]:
        raise RunError(f"{listing(failed)} failed. The same command resumes only those.")


def _check(job: Job) -> None:
    if not job.folder.has_result():
        make_plan(job.config)
    if not job.is_done():
        return
    plan = draft_plan(job.config, begun=job.folder)
    if changed := differences(job.folder, plan):
        raise InputError(
            f"{job.folder.path} holds a completed run of other settings or data "
            f"({listing(changed)}). Name another --out, or move that folder away."
        )
    if job.folder.read_result().get("code") != code_digest(plan):
        print(f"Note: {job.name} completed under other code. To repeat it, move its folder away.")


def _row(job: Job, metrics: list[str]) -> list[str]:
    result: Record = job.folder.read_result() if job.is_done() else {"status": "failed"}
    own = MAIN_METRICS[job.config.data.problem]
    among = of_sampled(result)  # Without a global model, the main score is the clients' mean too.
    main = _cell(result.get(own), "" if result.get("global_model") else among)
    scores = [main if key == own else "-" for key in metrics]
    return [job.name, result["status"], *scores, _cell(result.get(f"client_{own}_mean"), among)]


def _cell(score: float | None, among: str) -> str:
    return "-" if score is None else f"{score:.3f}{among}"

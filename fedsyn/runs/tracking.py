"""Sending each round's metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from fedsyn.config.schema import Config, TrackingConfig
from fedsyn.runs.folder import RunFolder
from fedsyn.utils.errors import InputError, RunError

Tracker = Callable[[int, dict[str, float]], None]


def check_trackers(tracking: TrackingConfig) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(tracking, package) and not find_spec(package):
            raise InputError(f"tracking.{package} needs its package: pip install {package}")


@contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each round. Trackers get only what metrics.jsonl holds."""
    with ExitStack() as stack:
        openers = {_tensorboard: config.tracking.tensorboard, _wandb: config.tracking.wandb}
        trackers = [stack.enter_context(o(config, folder)) for o, on in openers.items() if on]
        sent = 0

        def catch_up() -> None:
            nonlocal sent
            for record in folder.read_metrics()[sent:] if trackers else []:
                sent += 1
                number = record.pop("round")
                for tracker in trackers:
                    tracker(number, {k: v for k, v in record.items() if isinstance(v, int | float)})

        yield catch_up


@contextmanager
def _tensorboard(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder.path / "tensorboard")) as writer:

        def track(number: int, figures: dict[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, number)
            writer.flush()

        yield track


@contextmanager
def _wandb(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    import wandb

    # Console output and system statistics could reveal something about private rows.
    settings = wandb.Settings(
        console="off", save_code=False, disable_git=True, x_disable_stats=True, x_disable_meta=True
    )
    try:
        run = wandb.init(
            project=config.tracking.wandb_project,
            name=folder.path.name,
            dir=folder.path,
            config=config.as_table(),
            settings=settings,
        )
    except wandb.Error as error:
        raise RunError(
            f"Weights & Biases did not start ({error}). Run `wandb login`, or set "
            "WANDB_MODE=offline."
        ) from error
    with run:
        yield lambda number, figures: run.log(figures, step=number)

"""A client's start in a run that extends another."""

from fedsyn.client.handler import RequestHandler
from fedsyn.client.site_log import log
from fedsyn.models.continuing import continue_from
from fedsyn.runs.folder import RunFolder
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined


def load_earlier_model(handler: RequestHandler) -> None:
    """The run's terms name the earlier run, so that no request can ask for another's model."""
    worker = handler.worker
    if not (earlier := worker.config.membership.earlier_run):
        raise Declined("The run extends no other.")
    client = None if worker.strategy.spec.is_centralized else handler.header.client
    folder = RunFolder(earlier).model(client)

    def overwrite(trainer: Trainer) -> None:
        if folder.is_dir():
            continue_from(folder, trainer.classifier)
        else:  # a site that was missing when the earlier run ended
            log(f"Note: There is no {folder}, so the site starts from the pretrained model.")

    handler.update(overwrite, handler.settings, keep_optimizer=False)

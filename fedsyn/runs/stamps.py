"""Telling whether a run's training rows are still those with which it began."""

from fedsyn.config.schema import Config
from fedsyn.data.federated import FederatedDataset
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.utils.files import last_written

ROWS = "training rows (of a private file, its time of change)"


def rows_stamp(config: Config, dataset: FederatedDataset) -> object:
    if not config.protects_own_rows:
        return dataset.fingerprint
    # A hash would let anyone who can guess the private file confirm it.
    return list(map(last_written, filter(None, [config.data.train, *(config.data.sites or ())])))


def saved_inputs(folder: RunFolder) -> Record:
    inputs = Checkpoint(folder.checkpoint).read("inputs")
    if isinstance(stamp := inputs[ROWS], list):  # in format 1, the exact sizes came first
        inputs[ROWS] = [own for own in stamp if not isinstance(own, list)]
    return inputs

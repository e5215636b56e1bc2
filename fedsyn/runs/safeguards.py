"""Refusing the private runs whose guarantee could not be kept."""

import os
from collections.abc import Sequence

import numpy as np

from fedsyn.config.schema import Config, PrivacyConfig
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.images.tasks import has_images
from fedsyn.data.overlap import without_public_rows
from fedsyn.data.tasks import public_texts
from fedsyn.runs.budgets import reads_rows
from fedsyn.strategy import find_strategy
from fedsyn.utils.errors import InputError

PUBLISHED_DELTA = PrivacyConfig().delta  # papers use it on public tasks of any size


def check_public_inputs(config: Config) -> None:
    """ε covers neither the label set nor the test rows, so they must not be private."""
    data = config.data
    if not config.protects_own_rows:
        return
    if data.test in (data.sites or ()):
        raise InputError("ε does not cover test scores, so data.test cannot be a site's file.")
    if data.public and data.public in (data.train, *(data.sites or ())):
        raise InputError("data.public is sent to every client, so it cannot be the private file.")
    if data.problem == "regression" and not data.range:
        raise InputError("A private run cannot read the range from private rows. Set data.range.")
    if not data.public_labels:
        raise InputError(
            "A private run cannot read the label set from private rows. List every label in "
            "data.labels."
        )
    is_cut = data.train is not None and data.test is None
    if is_cut and not data.public_test:
        raise InputError(
            "ε does not cover test scores, so a private run cannot take its test rows from "
            "data.train unasked. Give public rows in data.test, or set data.public-test = true."
        )
    if is_cut and has_images(data) and not (data.channels and data.image_size):
        raise InputError(
            "A private run cannot measure private images. Set data.channels and "
            "data.image-size, or give public ones in data.test."
        )
    if data.score_on == "validation" and not (data.validation or data.public_test):
        raise InputError(
            "ε does not cover validation scores, so a private run cannot take those rows from "
            "data.train unasked. Give public rows in data.validation, or set "
            "data.public-test = true."
        )


def check_new_run(config: Config) -> None:
    """Check the rules that a resumed run is exempt from, since it may predate them."""
    if config.privacy and not (config.dp_noise or config.privacy.is_switched_off):
        raise InputError(
            "[privacy] has no epsilon, so the run would protect nothing. Set privacy.epsilon, or "
            "write epsilon = inf for a run without privacy."
        )
    data, partition = config.data, config.partition
    if not config.protects_own_rows:
        return
    if data.train and data.train == data.test:
        raise InputError(
            "data.test is the private file, and ε does not cover test scores. Give other rows, or "
            "leave data.test out and set data.public-test = true to give up a part of the file."
        )
    files = [os.path.realpath(file) for file in data.sites or ()]
    if len(set(files)) < len(files):
        raise InputError("data.sites lists a file twice, whose rows would pay ε twice; remove one.")
    client_level = find_strategy(config.strategy.name).spec.is_client_level_dp
    if config.partitions_by_hash and client_level and data.limit:
        raise InputError(
            "Under client-level DP, data.limit would let one client's rows decide "
            "another's. Leave it out."
        )
    if config.partitions_by_hash and partition.column and not (partition.values or client_level):
        raise InputError(
            "A private run cannot read its clients from private rows. List every value of "
            f"{partition.column!r} in partition.values."
        )


def check_rows(config: Config, dataset: FederatedDataset) -> None:
    """Check a new run's rows. Only the data holder sees these errors."""
    if config.dp_guarantee and reads_rows(config):
        _check_delta(config, dataset.units)
    if not config.protects_own_rows:
        return
    task, train = dataset.task, dataset.task.train
    if not config.partitions_by_hash:  # otherwise the overlap has already been checked
        without_public_rows(train, public_texts(config.data, task), config.data.public_test)
    if train.persons is not None and train.sites is not None and config.clients.count > 1:
        places = np.unique(np.column_stack([train.persons, train.sites]), axis=0)[:, 0]
        if shared := np.count_nonzero(np.bincount(places) > 1):
            raise InputError(
                f"{shared:,} person(s) have rows in several of data.sites, and would pay ε at "
                "each. Keep each person in one file, or give different persons different names."
            )


def _check_delta(config: Config, units: Sequence[int]) -> None:
    """At δ = 1/N, a mechanism that publishes one whole row would meet the guarantee."""
    privacy = config.dp_guarantee
    if not privacy or (privacy.delta <= PUBLISHED_DELTA and not config.data.is_own):
        return
    client_level = find_strategy(config.strategy.name).spec.is_client_level_dp
    if privacy.delta * (len(units) if client_level else sum(units)) >= 1:
        raise InputError(
            f"privacy.delta = {privacy.delta:g} is not below one over the number of protected "
            "units, so it would allow a whole one to leak. Lower it, or leave it out."
        )

"""Runs that began when texts were truncated by default go on truncating."""

import tomllib

import pytest

import fedsyn
from fedsyn.config.load import validate
from fedsyn.config.migration import migrated
from fedsyn.config.schema import Config
from fedsyn.launch.staging import run_config_of
from fedsyn.runs.defaults import as_begun
from fedsyn.runs.federation import terms_for_sites, without_rows
from tests.sites import LABELS


@pytest.mark.parametrize(("written", "kept"), [([], "head"), (["data.keep=all"], "all")])
def test_a_resumed_run_keeps_its_truncation_unless_the_user_differs(toy_config, written, kept):
    stored = fedsyn.load_config(toy_config, ["data.keep=head"])
    own = fedsyn.load_config(toy_config, written)
    submitted = validate(Config, tomllib.loads(run_config_of(own, None, True)["experiment"]))
    assert as_begun(own, stored).data.keep == as_begun(submitted, stored).data.keep == kept


def test_stored_terms_truncate_only_if_they_lack_the_key(toy_config):
    config, dataset = without_rows(fedsyn.load_config(toy_config, [LABELS]))
    table = terms_for_sites(config, dataset.task)["config"]
    assert migrated(validate(Config, table)).data.keep == "all"
    del table["data"]["keep"]
    assert migrated(validate(Config, table)).data.keep == "head"

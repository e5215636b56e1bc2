"""What a site does with the settings that `fedsyn deploy` writes, and what it keeps on record."""

import ast
import json
from pathlib import Path

import pytest

import fedsyn.client
from fedsyn import InputError
from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.inspection import describe
from fedsyn.protocol.local_grid import LocalGrid
from tests import sites
from tests.deployment.local_sites import PRIVATE, SHORT, Killed, kept_at, site_status

OPT_IN = "allow-non-private = true"


@pytest.fixture
def site(nodes):
    del nodes[1:], nodes[0]["allow-non-private"]
    return nodes[0]


@pytest.fixture
def deploy_one(deploy, classifier_folder):
    one = ["clients.count=1", f"clients.models={classifier_folder('bert')}"]
    return lambda *overrides, **options: deploy(*overrides, *one, **options)


@pytest.mark.parametrize(
    ("overrides", "reason", "setting"),
    [
        (SHORT, "is not private", OPT_IN),
        ([*SHORT, "privacy.epsilon=inf"], "is not private", OPT_IN),
        ([*PRIVATE, "privacy.reproducible=true"], "is reproducible", OPT_IN),
        ([*PRIVATE, "strategy.name=dp-fedavg"], "leaves the noise to the server", OPT_IN),
        ([*PRIVATE, "privacy.epsilon=100"], "ε would be over 20", OPT_IN),
        ([*SHORT, PRIVATE[-1], "privacy.noise-multiplier=0.1"], "ε would be over 20", OPT_IN),
        ([*PRIVATE, "privacy.delta=0.005"], "δ over 0.001", OPT_IN),
        ([*SHORT, "privacy.epsilon=1", "privacy.public-partition=true"], "exact size", OPT_IN),
        ([*PRIVATE, "strategy.name=strategies.local:Local"], "not listed the plug-in", "`plugins`"),
    ],
)
def test_it_declines_and_says_why_to_both_sides(
    deploy_one, site, capsys, overrides, reason, setting
):
    with pytest.raises(InputError) as refusal:
        deploy_one(*overrides)
    facts = site_status(site)
    for told in (str(refusal.value), capsys.readouterr().err, describe(facts)):
        assert reason in told and setting in told
    assert facts["runs"] == []
    assert {release["kind"] for release in facts["releases"]} <= {"readiness", "refusal or error"}


def test_it_joins_a_private_run_gets_no_test_rows_and_records_the_cost(
    deploy_one, site, recording, tmp_path, capsys
):
    (marked := tmp_path / "own.csv").write_text(Path(site["data"]).read_text() + "good,good,\n")
    site["data"] = str(marked)
    run = deploy_one(*PRIVATE, grid=recording, common=sites.THREE)

    sent = [json.loads(request.content["values"]["json"]) for request, _ in recording.messages]
    assert [terms["tests"] for terms in sent if "tests" in terms] == [{}]
    printed, (client,) = capsys.readouterr(), run.read_result()["clients"]
    assert client["accuracy"] is None
    assert "own.csv" in printed.err and "own.csv" not in printed.out  # the note on its last row

    _, joined, trained, _ = site_status(site)["releases"]
    assert (joined["verdict"], joined["strategy"], joined["reserved"]) == ("accepted", "local", 2)
    assert (trained["round"], trained["spent"]) == (1, client["epsilon"])


def test_a_run_that_it_joined_under_the_first_release_resumes_without_the_opt_in(
    deploy_one, site, tmp_path
):
    class DiesAfterJoining(LocalGrid):
        def push_messages(self, messages):
            if not messages[0].metadata.message_type.startswith("query"):
                raise Killed
            return super().push_messages(messages)

    site["allow-non-private"] = True
    with pytest.raises(Killed):
        deploy_one(*SHORT, grid=DiesAfterJoining, out=tmp_path / "out")
    del site["allow-non-private"]
    with pytest.raises(InputError, match="is not private"):  # An opt-in can be taken back.
        deploy_one(*SHORT, out=tmp_path / "out")

    (file,) = Path(site["state-folder"]).glob("runs/*/agreement.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1}))
    run = deploy_one(*SHORT, out=tmp_path / "out", common=sites.THREE)
    assert kept_at(site, run).status() == "completed"
    assert run.read_result()["clients"][0]["accuracy"]  # It keeps its federation.score-sites.


def test_it_runs_its_own_code_and_flowers_strategies_alone(site):
    settings = SiteSettings.of(site, Path())
    assert settings.own_code and settings.allows_plugin("flwr.serverapp.strategy:FedMedian")
    assert not settings.allows_plugin("flwr.serverapp.strategy_of_mine:FedMedian")


def test_no_refusal_tells_the_server_more_than_fixed_words_and_public_values():
    told = set()
    for file in Path(fedsyn.client.__file__).parents[1].rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if getattr(getattr(call, "func", None), "id", "") in ("Declined", "Misconfigured"):
                words = call.args[0]
                parts = words.values if isinstance(words, ast.JoinedStr) else [words]
                variable = (part for part in parts if not isinstance(part, ast.Constant))
                told |= {ast.unparse(getattr(part, "value", part)) for part in variable}
    constants = {"MOST_DELTA", "MOST_EPSILON", "MULTILINGUAL_EMBEDDER", "NO_WEIGHTS", "reason"}
    of_the_run = {"name", "Path(name).name", "privacy.unit", "public.problem"}
    assert told == constants | of_the_run | {"self.terms['columns']", "site.unit", "changed[0]"}

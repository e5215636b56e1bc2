"""What a run takes over with an earlier run's generator or model, and when it must refuse."""

import json
import shutil

import pytest
import transformers

from fedsyn import InputError, RunFolder, load_config
from fedsyn.config.load import save_config
from fedsyn.runs.composition import spent_total
from fedsyn.runs.planning import make_plan
from fedsyn.runs.provenance import KEY, provenance_of
from fedsyn.runs.unseen import check_unseen
from tests import toy
from tests.sites import LABELS

TUNING = ["strategy.name=federated-generator", "rounds=1", "clients.steps=1", "clients.count=2"]
TUNING += ["generator.texts-per-round=8", "strategy.federated-generator.passes=1"]
TUNING += ["partition.kind=quantity", "partition.alpha=1", "clients.batch-size=16"]
CLASSIFY = [*TUNING, "strategy.federated-generator.first=classify"]


@pytest.fixture(scope="module")
def own_file(toy_config, tmp_path_factory):
    """The settings of a private run on a file with two columns that could name a person."""
    file = tmp_path_factory.mktemp("rows") / "train.csv"
    header, *rows = toy_config.with_name("train.csv").read_text().splitlines()
    rows = [f"{row},t{number},c{number // 2}" for number, row in enumerate(rows)]
    file.write_text("\n".join([f"{header},ticket,customer", *rows]))
    private = ["noise-multiplier=2", "unit-column=ticket", "reproducible=true"]
    private += ["public-partition=true"]
    return [LABELS, f"data.train={file}", *(f"privacy.{own}" for own in private)]


@pytest.fixture(scope="module")
def config(toy_config):
    """It has no test file, so the test rows are cut from the training file."""
    file = toy_config.with_name("without-test.toml")
    file.write_text(toy_config.read_text().replace('test = "test.csv"\n', ""))
    return file


@pytest.fixture(scope="module")
def lender(run_locally, config, own_file):
    return run_locally(*own_file, *TUNING, config=config)


@pytest.fixture
def copy(lender, tmp_path):
    return RunFolder(shutil.copytree(lender.path, tmp_path / "copy"))


@pytest.fixture
def plan_of(config, own_file):
    return lambda *more: make_plan(load_config(config, [*own_file, *more]))


def borrowing(run):
    return ["strategy.name=zero-shot", f"generator.from-run={run.path}"]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize("lost", ["all", "the costliest", "its entries"])
def test_a_run_that_has_lost_ledgers_passes_nothing_on(copy, plan_of, lost):
    assert plan_of(*borrowing(copy)).config.privacy.inherited == [provenance_of(copy)[0]["ledgers"]]
    costliest = copy.ledger(max(copy.read_result()["clients"], key=lambda c: c["epsilon"])["id"])
    if lost == "all":
        shutil.rmtree(copy.path / "clients")
    elif lost == "the costliest":
        costliest.unlink()
    else:
        edit(costliest, lambda ledger: ledger["entries"].clear())
    edit(copy.model() / "config.json", lambda model: model.pop(KEY))  # as in format 1
    continuing = [*CLASSIFY, f"generator.from-run={copy.path}"]
    for use in (borrowing(copy), continuing, [*TUNING, f"server.model={copy.model()}"]):
        with pytest.raises(InputError, match="its ledgers account for only"):
            plan_of(*use)


@pytest.mark.full
def test_under_client_level_dp_it_is_the_servers_ledger_that_counts(run_locally, classifier_folder):
    settings = ["strategy.name=dp-fedavg", f"clients.models={classifier_folder('bert')}"]
    run = run_locally(LABELS, *settings, "privacy.noise-multiplier=2", "clients.steps=1")
    assert provenance_of(run)[0]["ledgers"] == [[[1.0, 2.0, 2]]]
    run.ledger().unlink()
    with pytest.raises(InputError, match="its ledgers account for only"):
        provenance_of(run)


def test_a_guarantee_per_ticket_is_none_per_customer(lender, copy, plan_of, tmp_path):
    model = shutil.copytree(lender.model(), tmp_path / "model")
    starting = [*TUNING, f"server.model={model}"]
    for use in (borrowing(lender), starting):
        with pytest.raises(InputError, match="per 'ticket', so no ε would hold per 'customer'"):
            plan_of(*use, "privacy.unit-column=customer", f"data.test={other_rows(tmp_path)}")
    edit(model / "config.json", lambda content: content[KEY]["runs"][0].pop("unit_column"))
    assert plan_of(*starting, "privacy.unit-column=customer").config.privacy.inherited

    by_customer = load_config(copy.path / "config.toml", ["privacy.unit-column=customer"])
    save_config(by_customer, copy.path / "config.toml")
    same = RunFolder(shutil.copytree(lender.path, tmp_path / "same"))
    for run in (copy, same):
        run.write_result(run.read_result() | {"privacy": {"reproducible": False}})
    assert "no guarantee" in next(spent_total([copy, same]))


def test_a_total_is_not_understated_when_a_ledger_is_lost(lender, copy):
    shutil.rmtree(copy.path / "clients")
    (line,) = spent_total([lender, copy])
    assert line.startswith("The total ε of the 2 runs on train.csv is unknown.")


def other_rows(folder):
    file = folder / "other.csv"
    header, *rows = toy.write_reviews(file, 200, seed=5).read_text().splitlines()
    rows = [f"{row},x{number},y{number}" for number, row in enumerate(rows)]
    file.write_text("\n".join([f"{header},ticket,customer", *rows]))
    return file


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["seed=1"], "set data.test-seed = 0"),
        (["data.test-fraction=0.2"], "differ in data.test-fraction"),
        (["privacy.public-partition=false"], r"differ in \[privacy\]"),
        (['data.labels=["positive", "negative"]'], "differ in data.labels"),
        (["data.score-on=validation"], "validation rows would be cut"),
    ],
)
def test_a_borrower_is_not_scored_on_rows_that_tuned_its_generator(
    lender, plan_of, settings, words
):
    with pytest.raises(InputError, match=words):
        plan_of(*borrowing(lender), *settings)


@pytest.mark.parametrize("key", ["server.model", "clients.models"])
def test_an_initial_model_is_not_scored_on_rows_that_it_has_trained_on(lender, plan_of, key):
    starting = ["strategy.name=fedmd" if key == "clients.models" else "strategy.name=zero-shot"]
    starting += [f"{key}={lender.model()}", "seed=1"]
    with pytest.raises(InputError, match=r"has trained on some.*set data.test-seed = 0"):
        plan_of(*starting)
    assert (
        plan_of(*starting, "data.test-seed=0").task.test.texts == plan_of(*TUNING).task.test.texts
    )


def test_only_the_runs_that_read_those_rows_restrict_the_split(
    lender, run_locally, config, own_file, plan_of
):
    def next_plan(*more):
        settings = ["strategy.name=zero-shot", "rounds=1", "generator.texts-per-round=8"]
        run = run_locally(*own_file, *settings, *more, config=config)
        return plan_of(*settings, f"server.model={run.model()}", "seed=1")

    assert next_plan().config.seed == 1
    with pytest.raises(InputError, match=f"{lender.path} has trained on some"):
        next_plan(f"server.model={lender.model()}")


def test_the_same_split_or_other_rows_may_be_scored(lender, plan_of, tmp_path):
    own = plan_of(*TUNING).task.test.texts
    assert plan_of(*borrowing(lender), "seed=1", "data.test-seed=0").task.test.texts == own
    for key in ("train", "test"):
        assert plan_of(*borrowing(lender), "seed=1", f"data.{key}={other_rows(tmp_path)}").tuned
    renamed = shutil.copy(lender.read_config().data.train, tmp_path / "renamed.csv")
    with pytest.raises(InputError, match="has trained on some"):
        plan_of(*borrowing(lender), "seed=1", f"data.train={renamed}")


def test_an_extension_of_a_private_run_keeps_its_split_too(lender, plan_of, tmp_path):
    plan = plan_of(*TUNING, "seed=1", f"data.train={other_rows(tmp_path)}")
    with pytest.raises(InputError, match="has trained on some"):
        check_unseen(plan.config, plan.task, lender, extends=True)


def test_a_public_start_drops_only_runs_on_other_data(lender, plan_of, tmp_path):
    spent, other = [provenance_of(lender)[0]["ledgers"]], f"data.train={other_rows(tmp_path)}"
    for use in (borrowing(lender), [*TUNING, f"server.model={lender.model()}"]):
        assert plan_of(*use, "privacy.public-start=true").config.privacy.inherited == spent
        assert plan_of(*use, "privacy.public-start=true", other).config.privacy.inherited == []
    path = lender.read_config().data.train.parent
    assert str(path) not in (lender.model() / "config.json").read_text()


def test_later_stages_take_no_model_whose_epsilon_their_ledgers_lack(lender, plan_of, tmp_path):
    model = shutil.copytree(lender.model(), tmp_path / "model")
    edit(model / "config.json", lambda content: content[KEY]["runs"][0].update(run="another"))
    later = [*CLASSIFY, f"generator.from-run={lender.path}"]
    assert plan_of(*later).skips_tuning
    with pytest.raises(InputError, match="to zero-shot, which counts both runs"):
        plan_of(*later, f"server.model={model}")


@pytest.mark.full
def test_later_stages_keep_what_the_tuning_run_inherited(lender, run_locally, config, own_file):
    tuned = run_locally(*own_file, *TUNING, f"server.model={lender.model()}", config=config)
    later = run_locally(*own_file, *CLASSIFY, f"generator.from-run={tuned.path}", config=config)
    assert later.read_result()["epsilon"] == tuned.read_result()["epsilon"]
    assert [run["ledgers"] for run in provenance_of(later)] == [
        run["ledgers"] for run in provenance_of(tuned)
    ]


def test_lora_on_a_generators_embeddings_is_refused(plan_of, generator_folder, tmp_path):
    tied = shutil.copytree(generator_folder, tmp_path / "tied")
    transformers.AutoConfig.from_pretrained(tied, tie_word_embeddings=True).save_pretrained(tied)
    assert plan_of(*TUNING, 'clients.lora-modules=["lm_head"]')
    for model, target in ((generator_folder, "embed_tokens"), (tied, "lm_head")):
        modules = f'clients.lora-modules=["{target}", "q_proj"]'
        with pytest.raises(InputError, match=f"weights of '{target}' are embeddings"):
            plan_of(*TUNING, modules, f"generator.model={model}")


def test_lora_on_a_classifiers_embeddings_needs_a_trained_a(toy_config, classifier_folder):
    def config(name):
        settings = ["clients.tuning=lora", 'clients.lora-modules=["word_embeddings", "value"]']
        settings += [f"clients.models={classifier_folder('bert')}", f"strategy.name={name}"]
        return load_config(toy_config, settings)

    assert make_plan(config("fedavg"))
    with pytest.raises(InputError, match="'word_embeddings' cannot have a frozen A"):
        make_plan(config("ffa-lora"))

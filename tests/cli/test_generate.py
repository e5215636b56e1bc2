import csv
import io
import json
import math
import random
import shutil
import subprocess
import sys
from collections import Counter

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fedsyn import RunFolder, TunedGenerator, load_config, open_run
from fedsyn.config.load import save_config
from fedsyn.generation.generator import Generator
from fedsyn.utils.row_writer import new_file
from tests import toy
from tests.sites import LABELS

THINGS = ["film", "plot"]
TUNING = [LABELS, "rounds=1", "clients.batch-size=100", "clients.learning-rate=1e-2"]


@pytest.fixture(scope="module")
def tuned(run_locally, tmp_path_factory):
    """A private run that has moved, and whose rows and GPUs are gone.

    Three rows in four are positive and about the film; the others are about the plot.
    """
    folder, rng = tmp_path_factory.mktemp("rows"), random.Random(0)
    for name, count in (("train", 400), ("test", 8)):
        kinds = [("positive", "film") if row % 4 else ("negative", "plot") for row in range(count)]
        rows = [f"the {t} is {rng.choice(toy.WORDS[label])},{label},{t}" for label, t in kinds]
        (folder / f"{name}.csv").write_text("\n".join(["review,mood,thing", *rows]))
    run = run_locally(
        *(f"data.{name}={folder / name}.csv" for name in ("train", "test")),
        *("data.text=review", "data.label=mood", f"data.attributes.thing={THINGS}", *TUNING),
        *("strategy.name=dp-synthetic-text", "strategy.dp-synthetic-text.last=generate"),
        *("privacy.noise-multiplier=0.5", "clients.epochs=2", "generator.texts-per-round=40"),
    )
    shutil.rmtree(folder)
    elsewhere = ["device=cuda", "gpus.server=3", "generator.backend=vllm"]
    config = load_config(run.path / "config.toml", [*elsewhere, "generator.executable=/gone/vllm"])
    save_config(config, run.path / "config.toml")
    return run.path.rename(folder)


@pytest.fixture
def copy_of(tmp_path):
    return lambda run: shutil.copytree(run, tmp_path / "copy")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_moved_run_writes_more_of_its_data_set_and_stays_as_it_was(fedsyn, tuned, tmp_path):
    before, own = contents(tuned), rows_of((tuned / "synthetic.csv").read_text())
    arguments = ["--count", 90, "--out", "new/more.csv", "generator.batch-size=32"]
    status, printed, said = fedsyn("generate", tuned, *arguments)
    rows = rows_of((tmp_path / "new/more.csv").read_text())
    assert (status, printed, len(rows)) == (0, "Wrote 90 texts to new/more.csv.\n", 90)
    assert list(rows[0]) == list(own[0]) and contents(tuned) == before
    (terms,) = {(row["epsilon"], row["guarantee"]) for row in rows + own}
    assert float(terms[0]) == open_run(tuned).epsilon and f"Privacy: {terms[1]}." in said

    counts = [max(n, 0) for n in json.loads((tuned / "histogram.json").read_text())["counts"]]
    cells = Counter((row["mood"], row["thing"]) for row in rows)
    for cell, count in zip(((m, t) for m in toy.WORDS for t in THINGS), counts, strict=True):
        assert abs(cells[cell] - 90 * count / sum(counts)) < 1
    assert len({row["mood"] for row in rows[:45]}) == len({row["mood"] for row in rows[45:]}) == 2


def test_only_a_given_seed_repeats_texts_and_none_repeats_the_runs(fedsyn, tuned):
    def texts(**seed):
        return [row["review"] for row in open_run(tuned).generate(40, **seed)]

    own = [record["text"] for record in RunFolder(tuned).read_texts()]
    assert texts() != texts() and sorted(texts(seed=0)) != sorted(own)
    _, printed, said = fedsyn("generate", tuned, "--count", 40)
    seed = int(said.partition("the seed ")[2].partition(".")[0])
    assert [row["review"] for row in rows_of(printed)] == texts(seed=seed)


def test_chosen_labels_get_equal_shares_and_keep_their_attributes(tuned):
    def cells(**choice):
        return Counter((row["mood"], row["thing"]) for row in open_run(tuned).generate(8, **choice))

    assert {mood for mood, _ in cells(labels="negative")} == {"negative"}
    balanced = cells(balanced=True)
    assert sum(balanced["negative", thing] for thing in THINGS) == 4
    assert min(balanced["negative", "plot"], balanced["positive", "film"]) >= 3


def test_sampling_settings_can_be_overridden(tuned):
    greedy = ["generator.top-k=1", "generator.max-new-tokens=2"]
    texts = {row["review"] for row in open_run(tuned).generate(9, greedy, labels=["positive"])}
    assert len(texts) <= len(THINGS) and all(len(text.split()) == 2 for text in texts)


def test_a_federated_generator_writes_with_its_adapter_and_a_moved_base_model(
    run_locally, generator_folder, tmp_path
):
    base = shutil.copytree(generator_folder, tmp_path / "base")
    strategy = ["strategy.name=federated-generator", "strategy.federated-generator.last=tune"]
    run = run_locally(*strategy, *TUNING, "clients.count=2", f"generator.model={base}")
    moved = base.rename(tmp_path / "moved")
    rows = open_run(run.path).generate(20, f"generator.model={moved}", out=tmp_path / "a.jsonl")
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())) == rows

    model = transformers.AutoModelForCausalLM.from_pretrained(moved)
    model = peft.PeftModel.from_pretrained(model, run.adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(moved)

    def perplexity(row):
        cell = list(toy.WORDS).index(row["label"])
        code = tokenizer.encode(TunedGenerator.of(run).codes.prompt(cell))
        text = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
        ids, labels = torch.tensor([[code + text], [[-100] * len(code) + text]])
        return math.exp(model(ids, labels=labels).loss.item())

    # Some texts end otherwise than by the end token, or have special tokens that do not show.
    assert sum(perplexity(r) == pytest.approx(r["perplexity"], rel=1e-3) for r in rows) >= 5


def test_a_rewarded_generator_writes_with_its_prompts_and_its_adapter(fedsyn, toy_run, copy_of):
    status, printed, said = fedsyn("generate", toy_run.path, "--count", 200, "--seed", 1)
    rows = rows_of(printed)
    assert status == 0 and "Privacy: no guarantee. The texts can reveal" in said
    assert Counter(row["label"] for row in rows) == dict.fromkeys(toy.WORDS, 100)
    assert {(row["epsilon"], row["guarantee"]) for row in rows} == {("", "no guarantee")}

    def obeyed(rows):
        return sum(row["text"].split()[-1] in toy.WORDS[row["label"]] for row in rows)

    file = copy_of(toy_run.path) / "generator/adapter_model.safetensors"
    save_file({key: 0 * own for key, own in load_file(file).items()}, file)
    assert obeyed(rows) > obeyed(open_run(file.parents[1]).generate(200, seed=1)) > 100


def test_a_run_that_relabelled_its_texts_says_that_these_are_not(fedsyn, toy_run, copy_of):
    run = RunFolder(copy_of(toy_run.path))
    assert "prompted for" not in fedsyn("generate", run.path, "--count", 2)[2]
    for share in (0.5, 0.625):
        run.add_metrics({"prompt_agreement": share})
    said = fedsyn("generate", run.path, "--count", 2)[2]
    assert "the label that it was prompted for" in said and "agreed for 62.5%" in said


def test_a_run_of_format_1_gets_the_condition_that_it_did_not_record(tuned, copy_of):
    run, condition = RunFolder(copy_of(tuned)), "as they were partitioned"
    result = run.read_result()
    assert condition not in open_run(run.path).generate(1)[0]["guarantee"]
    del result["privacy"]["partition_disclosed"]
    run.write_result(result)
    assert condition in open_run(run.path).generate(1)[0]["guarantee"]


def test_a_job_that_is_stopped_keeps_its_finished_batches(fedsyn, tuned, tmp_path, monkeypatch):
    write, on_disk = Generator.write, []

    def stopping(*arguments):
        on_disk.append(len((tmp_path / "a.jsonl").read_text().splitlines()))
        if len(on_disk) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(Generator, "write", stopping)
    assert fedsyn("generate", tuned, "generator.batch-size=5", "--out", "a.jsonl")[0] != 0
    assert on_disk == [0, 5, 10] and len((tmp_path / "a.jsonl").read_text().splitlines()) == 10


def test_a_spreadsheet_gets_no_formula_and_json_gets_the_text_itself(tmp_path):
    for name in ("a.CSV", "a.jsonl"):
        with new_file(tmp_path / name) as add:
            for batch in ([], [{"text": "=1+1", "n": None}], [{"text": 'é, "b"', "n": -1.5}]):
                add(batch)
    assert (tmp_path / "a.CSV").read_text() == 'text,n\n\'=1+1,\n"é, ""b""",-1.5\n'
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])["text"] == "=1+1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "positiv"], "no label 'positiv'. Did you mean 'positive'?"),
        (["--count", 0], "from 1 to 10,000,000"),
        (["--out", "taken.csv"], "it exists, and is not overwritten"),
        (["--out", "a.txt"], ".csv or .jsonl"),
        (["--out", "{run}/more.csv"], "never changed"),
        (["seed=3"], "Use --seed"),
        (["privacy.epsilon=1"], "privacy.epsilon cannot be set"),
        (["generator.temprature=1"], "Did you mean 'generator.temperature'?"),
        (["generator.top-p=2"], "generator.top-p"),
        (["generator.backend=openai"], '"transformers" or "vllm"'),
        (["generator.model=other"], "holds the whole generator"),
        (["generator.backend=vllm", "generator.executable=./none"], "There is no executable"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_file(fedsyn, tuned, tmp_path, arguments, message):
    (tmp_path / "taken.csv").write_text("mine")
    own = (str(word).format(run=tuned) for word in arguments)
    status, printed, said = fedsyn("generate", tuned, "--out", "new.csv", *own)
    assert (status, printed) == (2, "") and message in said and said.startswith("Error: ")
    assert contents(tmp_path) == {tmp_path / "taken.csv": b"mine"}


def test_a_run_that_cannot_generate_is_refused(fedsyn, toy_run, tuned, copy_of, tmp_path):
    def refusal(*arguments):
        status, _, said = fedsyn("generate", *arguments)
        assert status == 2
        return said

    run = RunFolder(copy_of(toy_run.path))
    assert "is not a run folder" in refusal(tmp_path)
    assert "trained in another run" in refusal(run.path, f"generator.model={tuned}/clients/0/model")
    (run.adapter / "adapter_model.safetensors").write_bytes(b"cut off")
    assert "are damaged" in refusal(run.path)
    shutil.rmtree(run.adapter)
    assert "fedstg has no tuned generator" in refusal(run.path)
    run.mark_unfinished("interrupted", "")
    assert "--resume" in refusal(run.path)


@pytest.mark.full
def test_a_refusal_does_not_wait_for_transformers(tuned):
    command = [sys.executable, "-X", "importtime", "-m", "fedsyn", "generate", tuned, "--label=x"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "no label 'x'" in said and " transformers\n" not in said

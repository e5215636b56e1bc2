"""A private file, and the same file without one row or one person."""

import csv
import random
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fedsyn import load_config
from fedsyn.data.federated import FederatedDataset
from fedsyn.launch import engines
from fedsyn.privacy.mechanism import Gaussian
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.server.checkpointer import Checkpointer
from fedsyn.utils.seeds import random_stream
from tests import toy

LABELS = 'data.labels=["negative", "positive", "rare"]'
PRIVATE = [LABELS, "privacy.epsilon=8", "clients.count=3", "data.public-test=false"]


def some_rows(count, seed=0):
    """With copies of texts, persons of several rows, and a label that one row has."""
    rng = random.Random(seed)
    labels = [*rng.choices(list(toy.WORDS), [5, 1], k=count - 1), "rare"]
    texts = [f"{toy.sentence('positive', rng)} {rng.randrange(3)}" for _ in labels]
    persons = [f"p{rng.randrange(count // 3)}" for _ in labels]
    pairs = enumerate(zip(texts, labels, persons, strict=True))
    return [(n, text, label, who, "abc"[int(who[1:]) % 3]) for n, (text, label, who) in pairs]


def write(file, rows):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("number", "text", "label", "who", "ward"), *rows])
    return f"data.train={file}"


def without(rows, place, by_person):
    gone = rows[place]
    return [row for row in rows if row != gone and not (by_person and row[3] == gone[3])]


@settings(max_examples=60)
@given(
    st.integers(-1, 118),
    st.booleans(),
    st.sampled_from(
        [
            ["partition.alpha=0.3"],
            ["partition.kind=iid"],
            ["partition.kind=quantity"],
            ["partition.column=ward", "partition.values=['a', 'b', 'c', 'd']"],
            ["clients.count=1"],
        ]
    ),
    st.sampled_from([None, 50]),
    st.sampled_from(["test", "validation"]),
    st.integers(0, 3),
)
def test_every_other_row_stays_with_its_client_and_its_split(
    tmp_path_factory, place, by_person, partition, limit, scored, seed
):
    folder = tmp_path_factory.getbasetemp()
    (folder / "empty.toml").write_text("")

    def places(rows):
        own = [write(folder / "rows.csv", rows), "data.public-test=true", f"seed={seed}"]
        own += ["data.test-fraction=0.2", "data.validation-fraction=0.2", f"data.score-on={scored}"]
        own += ["privacy.unit-column=who"] * by_person + [f"data.limit={limit}"] * bool(limit)
        config = load_config(folder / "empty.toml", [*PRIVATE, *partition, *own])
        dataset = FederatedDataset.of(config)
        dataset = dataset.with_sizes(config, [30] * len(dataset.rows))  # a fixed release
        parts = [*map(dataset.examples, range(len(dataset.rows))), dataset.task.test]
        return Counter(
            (where, text, label)
            for where, part in enumerate(parts)
            for text, label in zip(part.texts, part.labels.tolist(), strict=True)
        )

    rows = some_rows(120)
    before, after = places(rows), places(fewer := without(rows, place, by_person))
    assert not after - before
    gone = before - after
    assert gone.total() <= len(rows) - len(fewer) and len({where for where, *_ in gone}) <= 1


def test_a_hashed_partition_has_the_proportions_that_the_seed_draws(tmp_path):
    (tmp_path / "empty.toml").write_text("")
    rows = [(n, f"text {n}", list(toy.WORDS)[n % 2], "", "") for n in range(20_000)]
    own = [write(tmp_path / "rows.csv", rows), "data.public-test=true", "partition.alpha=0.5"]

    def shares(*more):
        dataset = FederatedDataset.of(load_config(tmp_path / "empty.toml", [*PRIVATE, *own, *more]))
        counts = [np.bincount(dataset.examples(c).labels, minlength=2) for c in range(3)]
        return np.array(counts) / np.sum(counts, 0), dataset.task.test.texts

    (first, test), (second, same_test) = shares(), shares("seed=1")
    expected = random_stream(0, "partition").dirichlet([0.5] * 3, 3)[:2].T
    assert first == pytest.approx(expected, abs=0.02) and second != pytest.approx(first, abs=0.02)
    assert test == same_test and len(test) == pytest.approx(2000, abs=150)


class Watched:
    """All that a run puts out. The second run gets the first one's noisy releases."""

    def __init__(self, monkeypatch, capsys):
        self.releases, self.replayed, self.seen, self.capsys = [], None, [], capsys
        noised, commit, watched = Gaussian._noised, Checkpointer.commit, self

        def fixed(mechanism, total, deviation):
            if self.replayed is not None:
                return total.copy_(next(self.replayed))
            self.releases.append(noised(mechanism, total, deviation).clone())
            return total

        def committing(checkpointer, *arguments):
            commit(checkpointer, *arguments)
            checkpoint = Checkpoint(checkpointer.folder.checkpoint)
            self.seen.append(repr([checkpoint.read(part) for part in ("run", "clients")]))
            self.seen.append(checkpoint.read("random")[0].tolist())
            self.seen.append(re.sub(r"\d{19}", "mtime", repr(checkpoint.read("inputs"))))

        class Recording(LocalGrid):
            def pull_messages(self, message_ids):
                requests = dict(self._waiting)
                replies = super().pull_messages(message_ids)
                for reply in replies:
                    pair = requests[reply.metadata.reply_to_message_id], reply
                    watched.seen += [watched.fields(message.content) for message in pair]
                return replies

        monkeypatch.setattr(Gaussian, "_noised", fixed)
        monkeypatch.setattr(Checkpointer, "commit", committing)
        monkeypatch.setattr(engines, "LocalGrid", Recording)
        monkeypatch.setattr("fedsyn.server.result.uuid4", lambda: type("Id", (), {"hex": "0" * 32}))
        monkeypatch.setattr("fedsyn.server.messenger.new_key", lambda: "A" * 43 + "=")

    @staticmethod
    def fields(content):
        return {
            name: {key: getattr(value, "data", value) for key, value in record.items()}
            for name, record in content.items()
        }

    def outputs(self, run):
        self.seen, _ = [], self.capsys.readouterr()
        out = run()
        files = {f.relative_to(out): f.read_bytes() for f in out.rglob("*") if f.is_file()}
        shutil.rmtree(out)
        self.replayed = iter(self.releases)
        return self.seen, files, self.capsys.readouterr()


SHORT = ["rounds=1", "clients.steps=2", "generator.texts-per-round=12", "clients.count=2"]


@pytest.mark.parametrize(
    "own",
    [
        ["strategy.name=fedridge"],
        ["strategy.name=fedavg", "data.limit=40"],
        pytest.param(["strategy.name=fedstg", "tracking.report=true"], marks=pytest.mark.slow),
        pytest.param(["strategy.name=private-evolution"], marks=pytest.mark.slow),
        # A flat distribution, since the noisy toy generator may otherwise end every text at once.
        pytest.param(
            [
                "strategy.name=dp-synthetic-text",
                "generator.temperature=10.0",
                "generator.top-p=1.0",
            ],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["strategy.name=dp-fedavg", "privacy.reproducible=true"], marks=pytest.mark.slow
        ),
    ],
    ids=lambda own: own[0].partition("=")[2],
)
@settings(
    max_examples=2,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(place=st.sampled_from([-1, 0, 17, 41]), by_person=st.booleans())
def test_nothing_but_a_noisy_release_depends_on_a_unit(
    fedsyn, toy_config, classifier_folder, tmp_path, capsys, own, place, by_person
):
    bert, rows = classifier_folder("bert"), some_rows(60)
    own = [*own, f"clients.models={bert}", f"strategy.private-evolution.embedder={bert}"]
    own += ["privacy.unit-column=who"] * by_person

    def run(rows):
        blank = (99, "", "positive", "p0", "a")  # whose line moves up
        arguments = [*PRIVATE, *SHORT, *own, write(tmp_path / "rows.csv", [*rows, blank])]
        status, *printed = fedsyn("run", toy_config, *arguments, "--engine=local", "--out=out")
        assert status == 0 and "skipped 1 row(s)" in printed[1], printed
        print(*printed)
        assert "skipped" not in (tmp_path / "out" / "result.json").read_text()
        return tmp_path / "out"

    with pytest.MonkeyPatch.context() as patch:
        watched = Watched(patch, capsys)
        whole = watched.outputs(lambda: run(rows))
        fewer = watched.outputs(lambda: run(without(rows, place, by_person)))
        assert watched.releases and whole[0]
    # Under client-level DP, the trusted server gets their updates without noise.
    assert whole[0] == fewer[0] or "dp-fedavg" in own[0]
    assert whole[1:] == fewer[1:]


def test_a_stray_quote_in_a_tsv_changes_no_other_row(tmp_path):
    (tmp_path / "empty.toml").write_text("")
    lines = ["text\tlabel", *(f'"a ""good"" film {n}"\tpositive' for n in range(40))]

    def texts(lines):
        (tmp_path / "rows.tsv").write_text("\n".join(lines))
        own = [f"data.train={tmp_path}/rows.tsv", "data.public-test=true", "clients.count=1"]
        task = FederatedDataset.of(load_config(tmp_path / "empty.toml", [*PRIVATE, *own])).task
        return {*task.train.texts, *task.test.texts}

    assert texts([*lines, '"Great" film\tpositive']) == {*texts(lines), ('"Great" film',)}

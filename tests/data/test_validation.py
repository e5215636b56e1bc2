import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError, load_config
from fedsyn.config.schema import DataConfig
from fedsyn.data.examples import Examples
from fedsyn.data.splits import split_phrases
from fedsyn.data.tasks import load_task
from fedsyn.runs.planning import make_plan


def write(path, numbers):
    path.write_text("text,label\n" + "".join(f"row {n},{'ab'[n % 2]}\n" for n in numbers))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_validation_rows_are_split_from_the_training_rows_alone(tmp_path, seed):
    data = DataConfig(train=write(tmp_path / "all.csv", range(200)))
    plain = load_task(data, seed)
    tuning = load_task(data.model_copy(update={"score_on": "validation"}), seed)
    assert len(tuning.test) == 18 and len(tuning.train) == 162
    assert {*tuning.train.texts, *tuning.test.texts} == set(plain.train.texts)


def test_a_validation_file_is_scored_only_when_asked_and_costs_no_training_row(tmp_path):
    files = {
        "train": write(tmp_path / "t.csv", range(100)),
        "validation": write(tmp_path / "v.csv", [500, 501]),
    }
    plain, tuning = (
        load_task(DataConfig(**files, score_on=on), 0) for on in ("test", "validation")
    )
    assert tuning.test.texts == [("row 500",), ("row 501",)] != plain.test.texts
    assert tuning.train.texts == plain.train.texts


def test_a_private_run_does_not_validate_on_private_rows_unasked(toy_config):
    private = ["strategy.name=local", "privacy.epsilon=8", 'data.labels=["negative", "positive"]']
    private += ["data.public-test=false"]
    with pytest.raises(InputError, match=r"data\.validation"):
        make_plan(load_config(toy_config, [*private, "data.score-on=validation"]))


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 14), st.integers(1, 15))),
    st.integers(0, 9),
)
def test_no_phrase_of_a_held_out_sentence_is_trained_on(phrases, seed):
    spans = [(sentence, 0, 15) for sentence in range(10)] + phrases
    texts = [(" ".join(f"{s}.{w}" for w in range(a, min(a + n, 15))),) for s, a, n in spans]
    train, held_out = split_phrases(Examples(texts, np.zeros(len(texts), int)), 0.2, seed)
    assert len(train) and len(held_out)
    for (text,) in held_out.texts:
        assert not any(f" {own} " in f" {text} " or text in own for (own,) in train.texts)

from dataclasses import replace

import pytest
import torch

from fedsyn import RunError
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.generator import Generator, Tally
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.prompts import Prompts
from tests import toy

LABELS = list(toy.WORDS)


@pytest.fixture
def make_generator(generator_folder, cpu):
    def make(parts=(), openings=("",), **changes):
        settings = GeneratorConfig(model=generator_folder, max_new_tokens=12, **changes)
        prompts = Prompts("", "write {label} film", LABELS, {}, list(openings), list(parts))
        return Generator(InProcessBackend(settings, cpu), prompts, settings)

    return make


def spoil(generator, every, text=""):
    """Make every n-th completion of each call come back as `text`."""
    complete = generator.backend.complete
    generator.backend.complete = lambda *args: [
        replace(c, text=text) if row % every == 0 else c for row, c in enumerate(complete(*args))
    ]


def asked_for(generator, sample):
    return generator.backend.tokenizer.decode(sample.trace[0].prompt_ids).split()[2]


def test_texts_end_with_the_models_own_end_of_turn(make_generator):
    generator = make_generator(openings=["the"])
    samples = generator.write(200, seed=0)
    end = generator.backend.tokenizer.eos_token_id
    assert all(end not in sample.trace[0].token_ids[:-1] for sample in samples)
    assert sum(sample.trace[0].token_ids[-1] == end for sample in samples) > 190
    assert all(s.text[0].startswith("the ") and "<" not in s.text[0] for s in samples)
    assert 70 < sum(sample.label for sample in samples) < 130


def test_texts_depend_on_the_seed_and_not_on_the_batch_size(make_generator):
    def texts(seed, batch_size):
        return [sample.text for sample in make_generator(batch_size=batch_size).write(40, seed)]

    assert texts(0, 7) == texts(0, 128) != texts(1, 128)


def test_the_second_of_a_pair_is_written_after_the_first(make_generator):
    generator = make_generator(parts=["First", "Second"], openings=["the"])
    for sample in generator.write(20, seed=0):
        first, second = sample.text
        context = generator.backend.tokenizer.decode(sample.trace[1].prompt_ids)
        assert context.endswith(f"First : {first} \n Second :")
        assert second.startswith("the ")


@pytest.mark.parametrize("parts", [(), ("First", "Second")])
@pytest.mark.parametrize("unusable", ["", ' "..." ', " is an example:", "bad,,,,,,,, film"])
def test_unusable_texts_are_replaced_up_to_the_cap_and_labels_stay_put(
    make_generator, parts, unusable
):
    generator = make_generator(parts, ["the"], texts_per_round=40, max_replaced=0.3)
    spoil(generator, every=4, text=unusable)

    samples = generator.write(40, seed=0)

    # 10 fail and are replaced; 3 of those fail, with room for 2; 1 of these 2 fails.
    assert generator.end_round() == Tally(generated=52, kept=38, replaced=12, dropped=2)
    assert len(samples) == 38
    assert all(LABELS[sample.label] == asked_for(generator, sample) for sample in samples)


def test_the_cap_spans_a_round_and_then_starts_again(make_generator):
    generator = make_generator(texts_per_round=16, max_replaced=0.25)
    spoil(generator, every=2)
    for _ in range(2):
        generator.write(8, seed=0)
        generator.write(8, seed=1)
        assert generator.end_round().generated == 16 + 4


def test_a_frozen_generator_refuses_to_train_and_saves_nothing(make_generator, tmp_path):
    generator = make_generator()
    with pytest.raises(ValueError, match="frozen"):
        generator.reinforce(generator.write(2, seed=0), torch.ones(2), seed=0)
    generator.save(tmp_path / "adapter")
    assert generator.state_dict() == {} and not list(tmp_path.iterdir())


def test_a_round_without_one_usable_text_fails(make_generator):
    generator = make_generator(texts_per_round=8)
    spoil(generator, every=1)
    assert generator.write(8, seed=0) == []
    with pytest.raises(RunError, match=r"None of the round's 12 .*prompt\.openings"):
        generator.end_round()

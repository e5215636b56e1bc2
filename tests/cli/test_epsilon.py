import json

import pytest


def test_it_answers_both_ways(fedsyn):
    full = fedsyn("epsilon", "--sample-rate", 1, "--phase", "10:64", "--phase", "5:9", "--json")
    assert json.loads(full[1])["epsilon"] == pytest.approx(4.3772, abs=1e-3)  # μ = 1

    asked = ["epsilon", "--sample-rate", 0.02, "--delta", 1e-6]
    shown = fedsyn(*asked, "--epsilon", 3, "--steps", 500)[1].split("σ = ")[1].strip()
    assert 2.99 < json.loads(fedsyn(*asked, "--phase", f"{shown}:500", "--json")[1])["epsilon"] <= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sample-rate 32 --phase 1:10", "batch size ÷ data size"),
        ("--sample-rate 0.1 --phase 1,10", "SIGMA:STEPS"),
        ("--sample-rate 0.1 --phase 0:10", "from 0.1"),
        ("--sample-rate 1 --phase 0.1:1000000", "too little noise"),
        ("--sample-rate 0.1 --phase 1:0", "number of steps"),
        ("--sample-rate 0.1 --phase 1:10 --delta 0", "--delta"),
        ("--sample-rate 0.1 --epsilon 3", "--epsilon and --steps"),
        ("--sample-rate 1 --epsilon 0.0001 --steps 1000", "out of reach"),
    ],
)
def test_bad_input_is_named(fedsyn, arguments, message):
    status, _, error = fedsyn("epsilon", *arguments.split())
    assert status == 2 and message in error


def test_check_shows_the_noise_that_a_run_then_uses(fedsyn, toy_config, run_locally):
    private = ['data.labels=["negative", "positive"]', "privacy.epsilon=2", "strategy.name=central"]
    private.append("privacy.public-size=400")  # otherwise the run's noise follows a noisy size
    (client,) = json.loads(fedsyn("check", toy_config, *private, "--json")[1])["clients"]
    entries = json.loads(run_locally(*private).ledger(0).read_text())["entries"]
    assert {entry["noise"] for entry in entries} == {client["noise_multiplier"]}
    assert sum(entry["steps"] for entry in entries) == client["steps"]
    assert "at δ = 1e-05, per example" in fedsyn("check", toy_config, *private)[1]

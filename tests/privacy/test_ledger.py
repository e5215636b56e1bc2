import json
import threading

import pytest

from fedsyn import RunError
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.privacy.ledger import Ledger, Terms

TERMS, PHASE = Terms("example", 1e-5, limit=2.0, reproducible=False), Phase(0.1, 2.0, 30)


def test_charges_add_up_across_restarts_until_the_limit_refuses_one(tmp_path):
    spent = []
    for _ in range(2):
        ledger = Ledger(tmp_path / "site" / "ledger.json")
        ledger.open(TERMS)
        ledger.charge(PHASE, "run", "the same request")
        spent.append(ledger.epsilon())
    assert spent == [epsilon_of([Phase(0.1, 2.0, steps)], 1e-5) for steps in (30, 60)]
    with pytest.raises(RunError, match="past 2"):
        ledger.charge(PHASE, "run", "one more")
    assert ledger.epsilon() == spent[1]


def test_only_the_pending_charge_of_a_dead_process_is_removed(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.open(TERMS)
    ledger.charge(PHASE, "run", "killed", pending="key")

    def other_work():
        with ledger.spending():
            pass

    with ledger.spending():
        ledger.charge(PHASE, "run", "alive", pending="key")
        (other := threading.Thread(target=other_work)).start()
        other.join(0.3)
    other.join()
    assert [e["request"] for e in json.loads(ledger.file.read_text())["entries"]] == ["alive"]


def test_a_ledger_of_format_1_opens(tmp_path):
    terms = {"unit": "person", "delta": 1e-5, "limit": None, "reproducible": False}
    entry = {"run": "r", "request": "1/train/1", "sample_rate": 1.0, "noise": 10.0, "steps": 100}
    (tmp_path / "l.json").write_text(json.dumps({"format": 1, "terms": terms, "entries": [entry]}))
    assert Ledger(tmp_path / "l.json").epsilon() == pytest.approx(4.3772, abs=1e-3)  # μ = 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-30],
        lambda text: text.replace('"steps": 30', '"steps": -30'),
        lambda text: text.replace('"format": 2', '"format": 3'),
    ],
)
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(tmp_path, damage):
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.open(TERMS)
    ledger.charge(PHASE, "run", "first")
    ledger.file.write_text(damage(ledger.file.read_text()))
    ledger.open(TERMS)
    with pytest.raises(RunError, match=r"damaged|newer"):
        ledger.charge(PHASE, "run", "second")


def test_a_server_cannot_spend_planned_training_on_sums(tmp_path):
    """A sum may have only a share of the noise, even where the two look alike."""
    phase = Phase(1.0, 9.0, 2)
    ledger = Ledger(tmp_path / "ledger.json", planned=lambda kind: [phase])
    ledger.open(TERMS, "run", size=[phase])
    ledger.charge(phase, "run", "a sum", kind="sum")
    assert epsilon_of([phase] * 4, 1e-5) < TERMS.limit
    with pytest.raises(RunError, match="past the steps that were planned"):
        ledger.charge(phase, "run", "one more sum, in place of the training", kind="sum")
    ledger.charge(phase, "run", "the training")

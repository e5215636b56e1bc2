import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from fedsyn import InputError
from fedsyn.config.schema import MAX_STEPS, MIN_DELTA, MIN_NOISE
from fedsyn.privacy.accounting import Phase, calibrate, epsilon_of, round_up


def exact_gaussian_epsilon(mu, delta):
    """Balle and Wang's closed form."""

    def excess(epsilon):
        tail = math.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - tail - delta

    return brentq(excess, 0, 1e5)


@settings(max_examples=12)
@given(st.floats(0.7, 60), st.integers(1, 200), st.sampled_from([1e-3, 1e-5, 1e-9]))
def test_full_batches_follow_the_closed_form_from_above(noise, steps, delta):
    exact = exact_gaussian_epsilon(math.sqrt(steps) / noise, delta)
    assert exact * (1 - 1e-6) <= epsilon_of([Phase(1.0, noise, steps)], delta) <= exact * 1.002


@pytest.mark.parametrize("steps", [10**4, 10**5, MAX_STEPS])
@pytest.mark.parametrize("mu", [0.2, 1.05, 4])
def test_rounding_does_not_shrink_epsilon_at_the_limits(steps, mu):
    found = epsilon_of([Phase(1.0, math.sqrt(steps) / mu, steps)], MIN_DELTA)
    assert 1 <= found / exact_gaussian_epsilon(mu, MIN_DELTA) < 1.02


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("rate", "phases", "delta"),
    [(0.08, [(3.0, 2500)], 1e-5), (0.004, [(0.8, 3000)], 1e-6), (0.02, [(2, 500), (1, 90)], 1e-5)],
)
def test_sampled_batches_agree_with_another_accountant(rate, phases, delta):
    other = PRVAccountant()
    other.history = [(noise, rate, steps) for noise, steps in phases]
    ours = epsilon_of([Phase(rate, *phase) for phase in phases], delta)
    assert ours == pytest.approx(other.get_epsilon(delta, eps_error=0.01) - 0.01, abs=0.01)


@pytest.mark.parametrize(
    ("phase", "delta", "epsilon"),
    [
        (Phase(4096 / 50_000, 3.0, 2500), 1e-5, 6.5789),  # TAN on CIFAR-10
        (Phase(32_768 / 1_281_167, 2.5, 18_000), 8e-7, 7.4856),  # TAN on ImageNet
        (Phase(256 / 60_000, 1.1, 14_063), 1e-5, 2.3818),  # the MNIST tutorial
        (Phase(0.005, 6.0, 2000), 1e-5, 0.11786),
    ],
)
def test_known_settings_have_their_reference_epsilon(phase, delta, epsilon):
    assert epsilon_of([phase], delta) == pytest.approx(epsilon, rel=1e-3)


@settings(max_examples=8)
@given(st.floats(0.05, 50), st.floats(1e-3, 1), st.integers(1, 3000))
def test_calibrated_noise_spends_just_under_its_target(target, rate, steps):
    noise = calibrate([Phase(rate, 1.0, steps)], target, 1e-5)
    spent = epsilon_of([Phase(rate, noise, steps)], 1e-5)
    assert spent <= target and (spent >= 0.997 * target or noise == MIN_NOISE)


def test_an_unreachable_target_is_refused_and_a_huge_one_takes_the_least_noise():
    with pytest.raises(InputError, match="out of reach"):
        calibrate([Phase(1.0, 1.0, 10_000)], 1e-3, 1e-5)
    assert calibrate([Phase(0.5, 1.0, 2)], 1e6, 1e-5) == MIN_NOISE


def test_a_shown_epsilon_is_never_less_than_the_true_one():
    assert [round_up(value) for value in (7.9991, 8.0, 0.0001)] == ["8.000", "8.000", "0.001"]

"""What a release tells of the sum beneath its noise: no more than the real-valued mechanism."""

import numpy as np
import pytest
import torch
from scipy.stats import beta, chisquare, norm
from torch import nn

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import DISCRETE_DEVIATION, SecureRng
from fedsyn.privacy.step import DpSgd

RELEASES, NOISE = 400_000, 1.04
ONCE, RISK = Phase(1.0, NOISE, 1), 1e-6


def mechanism(seed):
    return Gaussian(Clipper(1.0), lambda phase: None, SecureRng(seed))


def counts(count):
    return lambda bound: torch.full((RELEASES,), count, dtype=torch.float64)


def noisy_sums(count):
    return mechanism(count).sum(ONCE, counts(count))


def totals_of_shares(count):
    shares = [mechanism(4 * count + k).share(ONCE, counts(count * (k == 0)), 4) for k in range(4)]
    return sum(share.multiples * share.grid for share in shares).float()


def dp_sgd_steps(count):
    """Ten steps, in which each row of a table has the gradient 1 if its one word occurs."""
    table, privacy = nn.Embedding(RELEASES // 10, 1), PrivacyConfig(reproducible=True)
    privacy = privacy.model_copy(update={"physical_batch_size": RELEASES})
    units = list(np.arange(count * RELEASES // 10)[:, None])
    step = DpSgd(
        privacy, Budget(Phase(1.0, NOISE, 10), 1, 1), lambda phase: None, ghost_clipping=True
    )

    def losses(rows):
        return table(torch.from_numpy(rows)[:, None])[:, 0, 0]

    steps = step.steps(table, losses, units, np.ones(len(units), dtype=np.int64), seed=count)
    return torch.cat([table.weight.grad[:, 0].clone() for _ in steps])


def client_level_means(count):
    """One update over all coordinates, with the noise scaled to its norm."""
    length = RELEASES**0.5
    mean = PrivateMean(Phase(1.0, NOISE / length, 1), 1, print, SecureRng(count), length, None)
    like = {"w": torch.zeros(RELEASES)}
    return mean(like, lambda sample: [{"w": torch.ones(RELEASES)}] * count)["w"]


def unrounded_sums(count):
    SecureRng(count).fill_normal(noise := torch.empty(RELEASES), NOISE)
    return noise + count


def events_of_low_bits(values):
    """[tests, releases]: being a multiple of 2⁻ᵏ, and every pattern of the lowest bits."""
    bits = values.view(torch.int32)
    events = [(values.double() * 2**k).frac() == 0 for k in range(4, 40)]
    events += [bits & (2**k - 1) == 0 for k in range(1, 24)]
    events += [(values * 2**10).long() % 8 == rest for rest in range(8)]
    events += [(values == 0) & values.signbit()]
    return torch.stack([*events, *(~event for event in events)])


def beats_the_mechanism(release):
    """Whether some test has more power, at its false positives, than the best one on reals."""
    hits = [events_of_low_bits(release(count)).sum(1).numpy() for count in (0, 1)]
    for true, false in (hits, hits[::-1]):
        least = np.nan_to_num(beta.ppf(RISK, true, RELEASES - true + 1))
        most = np.nan_to_num(beta.isf(RISK, false + 1, RELEASES - false), nan=1.0)
        if (least > norm.cdf(norm.ppf(most) + 1 / NOISE)).any():
            return True
    return False


@pytest.mark.parametrize(
    "release", [noisy_sums, totals_of_shares, dp_sgd_steps, client_level_means]
)
def test_low_bits_do_not_tell_a_count_of_zero_from_one(release):
    assert not beats_the_mechanism(release)
    for count in (0, 1):
        values = release(count)
        assert (values.mean(), values.std()) == pytest.approx((count, NOISE), abs=0.006)
        assert not (values * 2**10).frac().any()
        assert chisquare((values * 2**10).long().remainder(16).bincount()).pvalue > 1e-4


def test_those_tests_catch_a_sum_that_is_not_rounded():
    assert beats_the_mechanism(unrounded_sums)


@pytest.mark.parametrize("centre", [0.0, -7.3, 1e9 + 0.5])
def test_the_discrete_gaussian_has_its_probabilities(centre):
    drawn = SecureRng(0).discrete_normal(torch.full((100_000,), centre, dtype=torch.float64))
    near = round(centre) + np.arange(-30, 31)
    expected = norm.pdf(near, centre, DISCRETE_DEVIATION) * len(drawn)
    found = np.bincount(drawn.numpy() - near[0], minlength=len(near))
    often = expected > 20
    assert chisquare(found[often], expected[often], sum_check=False).pvalue > 1e-3


def test_the_ledger_is_written_before_a_row_is_read():
    def refuse(phase):
        raise PermissionError

    def read(*_):
        pytest.fail("a row was read")

    refusing = Gaussian(Clipper(1.0), refuse, SecureRng(0))
    for release in (
        lambda: refusing.sum(ONCE, read),
        lambda: refusing.share(ONCE, read, 2),
        lambda: next(refusing.steps(ONCE, 1, read)),
    ):
        with pytest.raises(PermissionError):
            release()

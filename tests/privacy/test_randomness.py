import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedsyn.privacy.randomness import CHUNK, SecureRng


def normals(stream, count, deviation=1.0):
    values = torch.empty(count)
    stream.fill_normal(values, deviation)
    return values.double().numpy()


def test_noise_is_normal_and_unrelated_within_and_between_chunks():
    values = normals(SecureRng(0), 30 * CHUNK + 7, deviation=2.5) / 2.5
    assert stats.kstest(values, "norm").pvalue > 0.01
    assert (abs(values) > 4).mean() == pytest.approx(2 * stats.norm.sf(4), rel=0.4)
    for lag in (1, 2, CHUNK):
        assert abs(np.corrcoef(values[lag:] ** 2, values[:-lag] ** 2)[0, 1]) < 0.005


@pytest.mark.parametrize(("byte", "reach"), [(0, 9.4), (0x80, 0.09)])
def test_extreme_bits_give_finite_noise_far_into_the_tail(byte, reach):
    class Stuck:
        def update_into(self, zeros, buffer):
            buffer[:] = bytes([byte]) * len(buffer)

    stream = SecureRng()
    stream._cipher = Stuck()
    assert abs(normals(stream, 1)[0]) == pytest.approx(reach, abs=0.05)


def test_no_seed_of_the_process_repeats_the_secure_rng():
    def draws(*seed):
        torch.manual_seed(0)
        np.random.seed(0)
        stream = SecureRng(*seed)
        return [
            normals(stream, 4).tolist(),
            stream.poisson_sample(200, 0.5).tolist(),
            stream.seed(),
        ]

    assert all(a != b for a, b in zip(draws(), draws(), strict=True))
    assert draws(1) == draws(1) != draws(2)


def test_each_unit_is_sampled_independently_at_the_rate():
    stream = SecureRng(0)
    samples = [stream.poisson_sample(50, 0.1) for _ in range(4000)]
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(5, abs=4 * math.sqrt(4.5 / 4000))
    assert sizes.var() == pytest.approx(4.5, rel=0.1) and sizes.min() == 0
    assert stats.chisquare(np.bincount(np.concatenate(samples))).pvalue > 0.01
    assert stream.poisson_sample(50, 1.0).tolist() == list(range(50))

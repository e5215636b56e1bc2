import hashlib
import math
import threading

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fedsyn.privacy import key_stream, randomness
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.key_stream import CPU, KeyStream
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import CHUNK, SecureRng
from fedsyn.runtime import devices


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
    stream._stream._cipher = Stuck()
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


def aes_stream(key, size):
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(size))


def test_bytes_that_are_made_ahead_are_the_ciphers_own_and_each_is_read_once(monkeypatch):
    monkeypatch.setattr(key_stream, "MOST_AHEAD", 90)
    monkeypatch.setattr(key_stream, "ZEROS", memoryview(bytes(37)))
    stream, read = KeyStream(key := bytes(range(32))), b""
    for ahead, size in np.random.default_rng(0).integers(120, size=(200, 2)).tolist():
        stream.make_ahead(ahead * (ahead % 3 > 0), CPU)
        read += stream.read(size).numpy().tobytes()
    assert read == aes_stream(key, len(read))


def test_a_public_seed_gives_box_muller_on_its_key_stream_a_chunk_at_a_time():
    bits, expected = aes_stream(hashlib.sha256(b"5").digest(), 7 + 12 * (CHUNK + 3)), []
    for start, count in ((7, CHUNK), (7 + 12 * CHUNK, 3)):
        wide = np.frombuffer(bits, np.int64, count, start).astype(float)
        narrow = np.frombuffer(bits, np.int32, count, start + 8 * count)
        expected += [np.sqrt(-2 * np.log(abs(wide) / 2**63)) * np.cos(np.pi * narrow / 2**31)]
    stream = SecureRng(5)
    assert stream.seed() == int.from_bytes(bits[:7])
    assert np.allclose(normals(stream, CHUNK + 3), np.concatenate(expected), atol=1e-4)


def test_a_gpus_way_of_making_noise_gives_the_same_samples_and_releases(monkeypatch):
    def releases():
        samples = []

        def add_up(sample, bound):
            samples.append(sample.tolist())
            return [torch.zeros(size) for size in (5, 3 * CHUNK + 1, 0, CHUNK)]

        steps = Gaussian(Clipper(1.0), print, SecureRng(0)).steps(Phase(0.5, 1.0, 3), 9, add_up)
        return torch.cat([torch.cat(sums) for sums in steps]), samples

    expected, expected_samples = releases()
    fill, makers = KeyStream._fill, []
    monkeypatch.setattr(
        KeyStream, "_fill", lambda *given: makers.append(threading.get_ident()) or fill(*given)
    )
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setitem(randomness.CHUNKS_AT_ONCE, "cpu", 2)
    found, samples = releases()
    assert torch.equal(found, expected) and samples == expected_samples
    assert sum(maker != threading.get_ident() for maker in makers) == 2

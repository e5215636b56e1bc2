import random

import numpy as np
import pytest
import torch

pytest.importorskip("opacus")
pytest.importorskip("cryptography")

from fedsyn.config.schema import PrivacyConfig, TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.models.vision.augment import augmented
from fedsyn.models.vision.residual import wide_resnet
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import trainable
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import CHUNK, SecureRng
from fedsyn.privacy.step import DpSgd
from fedsyn.privacy.validate_module import ghost_clipping_problem
from fedsyn.runtime import devices
from fedsyn.runtime.devices import Compute
from fedsyn.training.objectives import Supervised
from fedsyn.training.private import can_ghost_clip
from tests import toy

NAMES = list(toy.WORDS)
LABELS = torch.tensor([0, 1, 1] * 4)
TEXTS = [(toy.sentence(NAMES[label], random.Random(row)),) for row, label in enumerate(LABELS)]
PRIVACY = PrivacyConfig(reproducible=True)


def private_gradient(folder, method, compute):
    settings = TrainingConfig(tuning=method, dropout=0.0)
    classifier = Classifier.pretrained(folder, NAMES, 32, compute, 0, settings)
    assert can_ghost_clip(folder, classifier, PRIVACY)
    tokens, units = classifier.tokenize(TEXTS), np.split(np.arange(12), [1, 2, 5, 6])

    def losses(rows):
        return Supervised(LABELS).per_row(classifier.forward(tokens.batch(rows)), rows)

    dp = DpSgd(PRIVACY, Budget(Phase(1.0, 0.01, 1), 5, 1), lambda phase: None, ghost_clipping=True)
    for _ in dp.steps(classifier.network, losses, units, tokens.lengths, seed=0):
        flat = torch.cat([p.grad.flatten() for p in trainable(classifier.network)])
    return flat.cpu()


@pytest.mark.parametrize("method", ["full", "prefix+lora", "ia3"])
def test_a_bfloat16_step_has_the_gradient_and_noise_of_the_cpus_float32(toy_bert, device, method):
    expected = private_gradient(toy_bert, method, Compute.choose("cpu"))
    found = private_gradient(toy_bert, method, Compute.choose(device, "bfloat16"))
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("projection", [None, 0.3])
def test_an_image_step_with_augmentation_multiplicity_has_the_gradient_of_the_cpus(
    device, projection, monkeypatch
):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)  # for equal projections

    def gradient(device):
        torch.manual_seed(0)
        network = wide_resnet(3, 2, depth=10, widening=1).to(device)
        pixels = augmented(torch.rand(12, 3, 16, 16), "crop-flip-jitter").to(device)

        def losses(rows):
            return Supervised(LABELS).per_row(network(pixels[rows]), rows)

        privacy = PRIVACY.model_copy(update={"projection": projection})
        dp = DpSgd(
            privacy, Budget(Phase(1.0, 0.001, 1), 4, 1), lambda phase: None, ghost_clipping=True
        )
        for _ in dp.steps(network, losses, np.split(np.arange(12), 4), np.ones(12, int), seed=0):
            flat = torch.cat([p.grad.flatten() for p in network.parameters()])
        return flat.cpu()

    expected = gradient("cpu")
    assert (gradient(device) - expected).norm() < 0.03 * expected.norm()
    views = augmented(torch.full((50, 3, 16, 16), 0.5, device=device), "crop-flip-jitter")
    assert views.device.type == device and 1 < len(views[:, 0, 0, 0].unique()) < 50


def test_every_steps_noise_is_that_of_the_cpu(device):
    def releases(device):
        def add_up(sample, bound):
            return [torch.zeros(size, device=device) for size in (5, 2 * CHUNK + 1)]

        steps = Gaussian(Clipper(1.0), print, SecureRng(0)).steps(Phase(0.5, 1.0, 3), 9, add_up)
        return torch.cat([torch.cat(sums) for sums in steps]).cpu()

    assert torch.allclose(releases(device), releases("cpu"), atol=2**-9)


def test_a_deep_convolutional_network_passes_the_probe_of_ghost_clipping(gpu):
    torch.manual_seed(0)
    network = wide_resnet(3, 2, depth=16, widening=4).to(gpu.device)
    pixels = torch.rand(3, 3, 32, 32, device=gpu.device)

    def losses(rows):
        return Supervised(LABELS).per_row(network(pixels[rows]), rows)

    assert ghost_clipping_problem(network, losses, whole=False) is None

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct

from fedsyn.config.schema import PrivacyConfig
from fedsyn.data.images.builtin import CIFAR, IMAGENET
from fedsyn.data.images.pixels import ImageFormat
from fedsyn.models.vision.augment import crop_and_flip, jitter, rotate_hue
from fedsyn.models.vision.catalogue import NETWORKS, build_network
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.projection import Projection
from fedsyn.privacy.step import DpSgd
from fedsyn.privacy.validate_module import ghost_clipping_problem
from fedsyn.utils.seeds import derive_seed

PIXELS = torch.randn(6, 3, 20, 20, generator=torch.Generator().manual_seed(0))
NAMES = [*NETWORKS, "wide-resnet-16-4", "wide-resnet-10-1+head", "densenet3-40"]
LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
NO_NOISE = 1e-15  # A release is rounded to a fraction of its noise, so that cannot be zero.


def network_and_losses(name):
    torch.manual_seed(0)
    network = build_network(name, ImageFormat(3, 20), 3)
    return network, lambda rows: F.cross_entropy(
        network(PIXELS[rows]), LABELS[rows], reduction="none"
    )


def clipped_sum(network, losses, units, noise=NO_NOISE, **privacy):
    chosen = PrivacyConfig(reproducible=True, **privacy)
    ghost_clipping = chosen.gradients != "one-at-a-time"
    dp = DpSgd(chosen, Budget(Phase(1.0, noise, 1), 1, 1), lambda phase: None, ghost_clipping)
    for _ in dp.steps(network, losses, list(map(np.array, units)), np.ones(6, int), seed=0):
        found = [parameter.grad.clone() for parameter in network.parameters()]
    return found


def gradient(network, losses, unit):
    loss = sum(losses(np.array([row]))[0] for row in unit) / len(unit)
    return torch.autograd.grad(loss, list(network.parameters()))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("50" in name)) for name in NAMES]
)
def test_the_clipped_sum_is_that_of_one_example_at_a_time(name):
    network, losses = network_and_losses(name)
    units = [[0], [1], [2, 3]]  # The last example has two augmented views.
    naive = [flat(gradient(network, losses, unit)) for unit in units]
    bound = float(sorted(g.norm() for g in naive)[1])  # One is clipped and one is not.
    expected = sum(g * min(1, bound / g.norm()) for g in naive)
    found = flat(clipped_sum(network, losses, units, max_grad_norm=bound))
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert ghost_clipping_problem(network, losses, whole=False) is None


def test_the_layout_of_augmented_grey_images_does_not_confuse_the_clipping():
    network = build_network("lenet", ImageFormat(1, 20), 3)
    views = crop_and_flip(PIXELS[:, :1], 4).contiguous()

    def losses(rows):
        batch = views[rows[0] : rows[-1] + 1]  # A slice keeps the strides.
        return F.cross_entropy(network(batch), LABELS[rows], reduction="none")

    assert not network[0](views).is_contiguous()
    expected = 3 * flat(gradient(network, losses, [0, 1, 2]))
    found = flat(clipped_sum(network, losses, [[0], [1], [2]], max_grad_norm=1e6))
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_the_networks_have_their_published_sizes():
    def size(name, format, classes):
        return sum(p.numel() for p in build_network(name, format, classes).parameters())

    assert size("wide-resnet-16-4", CIFAR, 10) == 2_751_562
    assert size("resnet50", ImageFormat(3, 32, IMAGENET.mean), 1000) == 25_557_032
    assert size("grey-cnn", ImageFormat(1, 28), 10) == 26_010


@given(st.integers(1, 40), st.floats(0.01, 1))
def test_the_projection_is_a_signed_and_sampled_dct_and_back_is_its_transpose(size, kept):
    projection = Projection(torch.empty(size), kept, torch.Generator().manual_seed(size))
    count = len(projection.kept)
    full = torch.tensor(dct(np.diag(projection.signs), axis=0, norm="ortho"))
    matrix = full[projection.kept] * (size / count) ** 0.5
    assert torch.allclose(projection.forward(torch.eye(size)).T, matrix, atol=1e-4)
    assert torch.allclose(
        torch.stack([projection.back(e) for e in torch.eye(count)]), matrix, atol=1e-4
    )


def test_on_average_the_projection_changes_nothing():
    random, values = torch.Generator().manual_seed(0), torch.linspace(-1, 1, 10)
    draws = (Projection(values, 0.3, random) for _ in range(2000))
    mean = torch.stack([p.back(p.forward(values[None])[0]) for p in draws]).mean(0)
    assert (mean - values).abs().max() < 0.1


@pytest.mark.parametrize("gradients", ["norms", "one-at-a-time"])
def test_the_projected_sum_has_the_clipping_norm_as_sensitivity_and_the_full_noise(
    gradients,
):
    network, losses = network_and_losses("lenet")
    random = torch.Generator().manual_seed(derive_seed(0, "projection"))
    projections = [Projection(parameter, 0.3, random) for parameter in network.parameters()]

    def projected(units, noise=NO_NOISE):
        options = {"projection": 0.3, "max_grad_norm": 1e-3, "gradients": gradients}
        sums = zip(projections, clipped_sum(network, losses, units, noise, **options), strict=True)
        # P·Pᵀ = (d / k)·I
        return flat(p.forward(s[None]) * len(p.kept) / s.numel() for p, s in sums)

    moved = projected([[0], [1], [2, 3, 4]]) - projected([[0], [1]])
    own = zip(projections, gradient(network, losses, [2, 3, 4]), strict=True)
    direction = flat(p.forward(g[None]) for p, g in own)
    assert torch.allclose(moved, 1e-3 * direction / direction.norm(), atol=1e-8)
    assert projected([], noise=2.0).std() == pytest.approx(2e-3, rel=0.03)


def test_each_view_is_a_window_of_the_reflected_image_and_all_windows_occur():
    image = torch.arange(2 * 25.0).view(1, 2, 5, 5)
    padded = F.pad(image, [1] * 4, mode="reflect")[0]
    windows = [padded[:, top : top + 5, left : left + 5] for top in range(3) for left in range(3)]
    expected = {str(w.tolist()) for window in windows for w in (window, window.flip(2))}
    torch.manual_seed(0)
    assert {str(v.tolist()) for v in crop_and_flip(image.expand(400, -1, -1, -1), 1)} == expected


def test_jitter_changes_three_images_in_ten_and_a_full_hue_rotation_none():
    torch.manual_seed(0)
    pixels = torch.rand(2000, 3, 2, 2)
    changed = jitter(pixels)
    assert (changed != pixels).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.03)
    assert changed.min() >= 0 and changed.max() <= 1
    assert torch.allclose(rotate_hue(pixels, torch.tensor(2 * torch.pi)), pixels, atol=1e-5)

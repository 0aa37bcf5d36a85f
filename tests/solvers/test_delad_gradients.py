"""The hand-written passes against stock torch layers and autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from skimage.metrics import structural_similarity

from napari_delad.model.data_terms import SSIM
from napari_delad.model.differences import pairs
from napari_delad.model.operators import Convolution
from napari_delad.model.priors import Bounds, Hessian, Sparsity
from napari_delad.solvers.delad import paper as stencil
from napari_delad.solvers.delad.paper import Network
from napari_delad.solvers.descent import Objective

WANG = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False, "full": True}


def random(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def blur_for(shape):
    psf = random(*[3] * len(shape))
    return Convolution(psf / psf.sum(), shape)


def reference_network(blur, y, images, layers):
    def convolve(x, row):
        shifts = stencil.offsets(x.shape)
        flat = F.pad(x.reshape(-1), (shifts[-1], shifts[-1]))
        taps = (w * flat[shifts[-1] + s :][: x.numel()] for w, s in zip(row, shifts, strict=False))
        return sum(taps).view(x.shape) + row[-1]

    def filtered(x, otf):
        return torch.fft.irfftn(torch.fft.rfftn(x) * otf, blur.grid)

    x, merged = images[0], 0
    for k in range(3):
        landweber = x + 0.8 * filtered(y - filtered(x, blur.otf), blur.otf.conj())
        x = convolve(F.relu(landweber + images[k + 1]), layers[k]).sigmoid()
        merged = merged + convolve(x, layers[3 + k])
    return merged.sigmoid()


def test_a_stencil_is_conv2d_away_from_the_ends_of_rows(monkeypatch):
    monkeypatch.setattr(stencil, "CACHED_PIXELS", 20)
    x, weights, out = random(8, 9), random(9, seed=1), torch.zeros(8, 9, dtype=torch.float64)
    stencil.Stencil(x, out).add(weights.unbind())
    expected = F.conv2d(x[None, None], weights.view(1, 1, 3, 3), padding=1)[0, 0]
    np.testing.assert_allclose(out[:, 1:-1], expected[:, 1:-1])


@pytest.mark.parametrize("shape", [(9, 12), (4, 5, 6)])
def test_network_matches_autograd(shape, monkeypatch):
    monkeypatch.setattr(stencil, "CACHED_PIXELS", 100)
    blur = blur_for(shape)
    y, upstream = random(*blur.grid, seed=1), random(*blur.grid, seed=2) - 0.5
    network = Network(blur, y)
    network.start_at_random()
    network.images[1:] -= 1  # so that the ReLU cuts some pixels off
    images, layers = (p.clone().requires_grad_() for p in (network.images, network.layers))
    expected = reference_network(blur, y, images, layers)
    expected.backward(upstream)

    np.testing.assert_allclose(network.forward(), expected.detach(), atol=1e-12)
    network.backward(upstream)
    np.testing.assert_allclose(network.gradients[0], images.grad, atol=1e-12)
    np.testing.assert_allclose(network.gradients[1], layers.grad, atol=1e-10)


def test_ssim_matches_scikit_image():
    blur = blur_for((30, 30))
    y = random(*blur.grid)
    b = torch.from_numpy(ndimage.gaussian_filter(y, 0.6))
    inside = F.pad(torch.ones_like(y)[5:-5, 5:-5], (5, 5, 5, 5))
    b[inside == 0] = y[inside == 0]  # unobserved pixels count as explained
    _, ssim = structural_similarity(b.numpy(), y.numpy(), **WANG)
    value, _ = SSIM(y, inside, 1e-4, 9e-4).value_and_gradient(b.clone())
    assert 1 - float(value / inside.sum()) == pytest.approx(ssim[5:-5, 5:-5].mean())


@pytest.mark.parametrize("shape", [(14, 16), (8, 9, 10)])
def test_loss_matches_autograd(shape):
    blur = blur_for(shape)
    y, x = random(*blur.grid, seed=1), random(*blur.grid, seed=2).requires_grad_()
    observed = blur.padded((random(*shape, seed=3) > 0.1).double())
    weights, sparse = observed * random(*blur.grid, seed=4), random(*blur.grid, seed=5)

    def mean(image):
        for axis in range(image.ndim):
            taps = torch.exp(-(torch.arange(-5.0, 6).double() ** 2) / 4.5)
            image = sum(w * image.roll(i - 5, axis) for i, w in enumerate(taps / taps.sum()))
        return image

    def huber(value):
        return F.smooth_l1_loss(value, torch.zeros_like(value), reduction="none", beta=0.1)

    b = torch.lerp(y, torch.fft.irfftn(torch.fft.rfftn(x) * blur.otf, blur.grid), observed)
    mb, my = mean(b), mean(y)
    ssim = (2 * mb * my + 1e-4) / (mb**2 + my**2 + 1e-4)
    ssim = (
        ssim * (2 * (mean(b * y) - mb * my) + 9e-4) / (mean(b * b + y * y) - mb**2 - my**2 + 9e-4)
    )
    firsts = [x.roll(-1, axis) - x for axis in range(x.ndim)]
    expected = ((0.7 * (1 - ssim) + 0.25 * (b - y) ** 2) * weights).sum()
    for a, c in pairs(x.ndim):
        second = firsts[a] - firsts[a].roll(1, a) if a == c else firsts[a].roll(-1, c) - firsts[a]
        expected += (0.2 if a == c else 0.4) * huber(second).sum()
    expected += (huber(x - 0.4) * sparse).sum()
    expected += 1.5 * (F.relu(0.2 - x) ** 2 + F.relu(x - 0.9) ** 2).sum()
    expected.backward()

    penalties = [
        Hessian(y, 0.2, 0.1),
        Sparsity(sparse, 0.4, 0.1),
        Bounds(3, 0 * y + 0.2, 0 * y + 0.9),
    ]
    loss = Objective(blur, SSIM(y, weights, 1e-4, 9e-4, 0.7, 0.5), penalties)
    np.testing.assert_allclose(loss.gradient(x.detach()), x.grad, atol=1e-8)
    assert float(loss.value(x.detach())) == pytest.approx(float(expected.detach()))

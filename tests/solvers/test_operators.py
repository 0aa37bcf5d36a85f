import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

from napari_delad.model.differences import (
    Differences,
    gradient,
    gradient_adjoint,
    neighbourhood_sum,
    power,
)
from napari_delad.model.operators import Convolution, DepthVaryingBlur

seeds = st.integers(0, 2**16)
shapes = st.lists(st.integers(1, 9), min_size=2, max_size=3)


def random(shape, seed):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@given(shapes, seeds)
def test_blur_is_true_convolution_about_the_middle_index(shape, seed):
    psf = random(np.random.default_rng(seed).integers(1, 8, len(shape)), seed)
    x, blur = random(shape, seed + 1), Convolution(psf, shape)
    same = tuple(slice(k // 2, k // 2 + n) for k, n in zip(psf.shape, shape, strict=True))
    expected = signal.convolve(x, psf, method="direct")[same]
    np.testing.assert_allclose(blur.forward(blur.padded(x))[blur.window], expected, atol=1e-10)


@given(shapes, seeds)
def test_blur_adjoint_identity(shape, seed):
    blur = Convolution(random([3] * len(shape), seed), shape)
    x, y = random(blur.grid, seed + 1), random(blur.grid, seed + 2)
    assert float((blur.forward(x) * y).sum()) == pytest.approx(float((x * blur.adjoint(y)).sum()))


def test_differences_match_numpy():
    x = random((6, 7), 0)
    down, across, down2, mixed, across2 = Differences(x)(x).numpy()
    np.testing.assert_allclose(down[:-1], np.diff(x, axis=0))
    np.testing.assert_allclose(across[:, :-1], np.diff(x, axis=1))
    np.testing.assert_allclose(down2[1:-1], np.diff(x, 2, axis=0))
    np.testing.assert_allclose(across2[:, 1:-1], np.diff(x, 2, axis=1))
    np.testing.assert_allclose(mixed[:-1, :-1], np.diff(np.diff(x, axis=0), axis=1))


@given(st.lists(st.integers(2, 7), min_size=2, max_size=3), seeds)
def test_differences_adjoint_and_spectrum_agree(shape, seed):
    x = random(shape, seed)
    differences = Differences(x)
    scales = differences.per_filter(1.5, 0.7, 2.0)
    z, back = random(differences.values.shape, seed + 1), torch.zeros_like(x)
    forward = float((differences(x) * z * differences.column(scales)).sum())
    differences.add_adjoint(back, z, scales)
    assert forward == pytest.approx(float((x * back).sum()))

    differences.add_adjoint(back.zero_(), differences(x), scales)
    spectral = torch.fft.irfftn(torch.fft.rfftn(x) * power(shape, scales, x), shape)
    np.testing.assert_allclose(back, spectral, atol=1e-9)


@given(st.lists(st.integers(2, 7), min_size=2, max_size=3), seeds)
def test_the_gradient_and_the_neighbourhood_match_numpy_and_scipy(shape, seed):
    x, z = random(shape, seed), random([2, *shape], seed + 1)
    np.testing.assert_allclose(gradient(x), [np.roll(x, -1, axis) - x.numpy() for axis in (-2, -1)])
    assert float((gradient(x) * z).sum()) == pytest.approx(float((x * gradient_adjoint(z)).sum()))
    expected = 3**x.ndim * ndimage.uniform_filter(x, 3, mode="wrap")
    np.testing.assert_allclose(neighbourhood_sum(x.clone(), x.clone()), expected, atol=1e-10)


@given(shapes, seeds)
def test_a_convolutions_shortcuts_equal_their_definitions(shape, seed):
    blur = Convolution(random([3] * len(shape), seed), shape)
    x, y, b = random([3, *blur.grid], seed + 1)
    penalty = power(blur.grid, (1, 2, 3), x) + 0.1
    np.testing.assert_allclose(blur.normal(x), blur.adjoint(blur.forward(x)), atol=1e-9)
    solved, blurred = blur.least_squares(penalty, 0.3)(y, b)
    np.testing.assert_allclose(blurred(), blur.forward(solved), atol=1e-9)
    left = 0.3 * blur.normal(solved) + blur.filtered(solved, penalty)
    np.testing.assert_allclose(left, 0.3 * blur.adjoint(y) + b, atol=1e-9)
    expected = blur.least_squares(penalty)(y - blur.forward(x))[0]
    np.testing.assert_allclose(blur.landweber(y)(x, penalty), expected, atol=1e-9)


@given(st.lists(st.integers(-3, 9), min_size=1, max_size=4, unique=True).map(sorted), seeds)
def test_a_depth_varying_blur_spreads_each_plane_by_its_own_psf(planes, seed):
    psfs = {plane: random((5, 3, 3), seed + 10 + plane) for plane in planes}
    x = random((7, 6, 5), seed)
    blur = DepthVaryingBlur(psfs[planes[0]], psfs, x.shape)
    expected = np.zeros(x.shape)
    for z in range(len(x)):
        own = np.apply_along_axis(lambda v, z=z: np.interp(z, planes, v), 0, [*psfs.values()])
        expected += signal.convolve(x.numpy() * (np.arange(7) == z)[:, None, None], own, "same")
    np.testing.assert_allclose(blur.forward(blur.padded(x))[blur.window], expected, atol=1e-10)
    x, y = random(blur.grid, seed + 1), random(blur.grid, seed + 2)
    assert float((blur.forward(x) * y).sum()) == pytest.approx(float((x * blur.adjoint(y)).sum()))

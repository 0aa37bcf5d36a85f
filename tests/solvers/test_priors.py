"""Every prior keeps the promises of the one interface."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from napari_delad.model import priors
from napari_delad.model.differences import pairs, power
from napari_delad.model.operators import Convolution, dot

SHAPES = [(9, 12), (4, 5, 6)]


def random(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def grid_for(shape):
    return Convolution(random(*[3] * len(shape)), shape)


def patches(x):
    side = 6 - x.ndim
    terms = side**x.ndim - 1
    return priors.Patches(x.shape, side, random(terms), 50 * random(terms, terms, seed=1))


def hyper_laplacian(x):
    lambdas = random(x.ndim + len(pairs(x.ndim))).tolist()
    return priors.HyperLaplacian(lambdas, lambdas, 0.8, 0.2, 0.1, 0.01, 0.9)


MAKERS = {
    "patches": patches,
    "hyper-Laplacian": hyper_laplacian,
    "curvature": lambda x: priors.Curvature(2, 0.1, [0.5, 1, 1][: x.ndim], x.clone()),
    "Hessian": lambda x: priors.Hessian(x, 0.3, 0.05),
    "sparsity": lambda x: priors.Sparsity(random(*x.shape), 0.04, 0.02),
    "reweighted sparsity": lambda x: priors.ReweightedSparsity(0.3, 0.04, 0.2, 0.1, -2),
    "bounds": lambda x: priors.Bounds(3, x.new_full((), 0.02), x.new_full((), 0.07)),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(priors, "HOST_BLOCK", 1000)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", [*MAKERS, "tether"])
def test_the_gradient_is_the_slope_of_the_value_and_the_curvature_bounds_its_change(name, shape):
    grid = grid_for(shape)
    x, step = 0.1 * random(*grid.grid), 1e-7 * (random(*grid.grid, seed=1) - 0.5)
    tether = priors.Tether(grid, power(x.shape, (1, 2), x), random(*x.shape, seed=2))
    prior = MAKERS[name](x) if name in MAKERS else tether
    prior.reweight(x)
    prior.add_gradient(gradient := torch.ones_like(x), x, 2)
    rise = float(prior.value(x + step) - prior.value(x - step))
    assert float(dot(gradient - 1, step)) == pytest.approx(rise, rel=1e-5, abs=0)

    prior.add_gradient(gradient, x - step, -2)
    assert dot(gradient - 1, step) / 2 <= 1.0001 * dot(
        grid.filtered(step, prior.curvature(x)), step
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_patch_prior_matches_scipys_cosine_transform(shape):
    prior, sides = patches(x := random(*shape)), [6 - len(shape)] * len(shape)
    every = sliding_window_view(x.numpy(), sides).reshape(-1, *sides)
    c = np.array([fft.dctn(patch, norm="ortho").ravel()[1:] for patch in every])
    expected = np.log1p(c**2 @ prior.pooling.numpy().T) @ prior.lambdas.numpy() / 2
    assert float(prior.value(x)) == pytest.approx(expected.sum())


@pytest.mark.parametrize("shape", SHAPES)
def test_the_patch_priors_curvature_is_its_response_to_a_faint_point(shape):
    grid = grid_for(shape)
    prior = patches(point := torch.zeros(grid.grid, dtype=torch.float64))
    point[tuple(n // 2 for n in grid.grid)] = 1e-10
    prior.add_gradient(response := torch.zeros_like(point), point)
    np.testing.assert_allclose(
        grid.transfer(response).real / 1e-10, prior.curvature(point), atol=1e-8
    )

from math import inf

import numpy as np
import pytest
import torch
from scipy import ndimage, optimize
from scipy.signal import fftconvolve
from simulated import bell, blocks, blurred

from napari_delad import deconvolve, simulate_psf
from napari_delad.model.data_terms import Gaussian, Observation
from napari_delad.model.operators import Convolution
from napari_delad.model.priors import Bounds, HyperLaplacian, ReweightedSparsity
from napari_delad.solvers import admm, problem


@pytest.mark.parametrize("floor", [-inf, 0.3])
def test_admm_reaches_the_least_squares_solution(floor):
    """With p = 2 and no adaptation the problem is a bounded least squares that SciPy can solve."""
    psf = bell((3, 3), 0.8)
    y = blurred(blocks((8, 9)), psf, noise=8) / 255
    missing = np.zeros(y.shape, bool)
    missing[3, 4] = True
    blur, data = (
        Convolution(torch.tensor(psf), y.shape),
        Observation(*map(torch.tensor, (y, missing))),
    )
    lambdas = [0.02, 0.03, 0.01, 0.04, 0.015]
    bounds = Bounds(0.06, torch.tensor(floor), torch.tensor(inf))
    priors = [HyperLaplacian(lambdas, [0.1] * 5, 2, 0.2, 0.1, 0.01, 0), bounds]
    solver = admm.ADMM(blur, Gaussian(data), priors, blur.extended(data.y))
    for _ in range(1500):
        solver.step()

    basis = np.eye(np.prod(blur.grid)).reshape(-1, *blur.grid)
    data = sum(psf[i, j] * np.roll(basis, (i - 1, j - 1), (1, 2)) for i, j in np.ndindex(3, 3))
    down, across = (np.roll(basis, -1, axis) - basis for axis in (1, 2))
    seconds = [np.roll(f, -1, axis) - f for f, axis in ((down, 1), (down, 2), (across, 2))]
    rows = [data[(slice(None), *blur.window)][:, ~missing]]
    # No difference reaches across the ends of the grid.
    within = [np.s_[:, :-1], np.s_[..., :-1], np.s_[:, :-2], np.s_[:, :-1, :-1], np.s_[..., :-2]]
    for weight, f, part in zip(lambdas, [down, across, *seconds], within, strict=True):
        rows.append(np.sqrt(weight) * f[part].reshape(len(basis), -1))
    matrix = np.hstack(rows).T
    target = np.pad(y[~missing], (0, len(matrix) - (~missing).sum()))
    expected = optimize.lsq_linear(matrix, target, (floor, inf), "bvls").x.reshape(blur.grid)
    np.testing.assert_allclose(solver.x[blur.window], expected[blur.window], atol=2e-3)


def test_the_splits_end_where_the_plain_gradients_of_their_priors_balance_the_data():
    psf = bell((3, 3), 0.8)
    y = torch.tensor(blurred(blocks((8, 9)), psf, noise=8) / 255)
    blur, data = Convolution(torch.tensor(psf), y.shape), Observation(y)
    priors = [
        HyperLaplacian([0.002, 0.003, 0.001, 0.004, 0.002], [0.03] * 5, 1.2, 0.2, 0.3, 0.3, 0.5),
        ReweightedSparsity(0.02, 0.2, 0.2, 0.3, -0.8),
        Bounds(0.06, torch.tensor(-inf), torch.tensor(inf)),
    ]
    solver = admm.ADMM(blur, Gaussian(data), priors, blur.extended(y))
    for _ in range(500):
        solver.step()
    gradient = blur.adjoint(blur.padded(blur.forward(solver.x)[blur.window] - y))
    by_data = gradient.abs().max()
    for prior in priors:
        prior.reweight(solver.x)
        prior.add_gradient(gradient, solver.x)
    assert gradient.abs().max() < 0.01 * by_data


@pytest.mark.parametrize("settings", [{}, {"sparsity": 1, "objects": "dark"}])
@pytest.mark.parametrize("shape", [(150, 60), (101, 12, 14)])
def test_bands_change_nothing(monkeypatch, shape, settings):
    psf = bell([7] * len(shape), 1.2)
    image = blurred(blocks(shape), psf)
    whole = deconvolve(image, psf, method="fast", **settings).image
    monkeypatch.setattr(admm, "BAND_PIXELS", 100)
    banded = deconvolve(image, psf, method="fast", **settings).image
    np.testing.assert_allclose(banded, whole, atol=0.05)


@pytest.mark.parametrize(("count", "radius"), [(2, 30), (25, 30), (25, 8), (2, 55)])
def test_small_particles_keep_their_size_within_9_percent_beside_at_most_one_speck(count, radius):
    scene = np.zeros((500, 500))
    scene[50::100, 50::100].flat[:count] = 1
    discs = np.clip(5 - ndimage.distance_transform_edt(scene == 0), 0, 1)  # as pixels sample them
    blurred = fftconvolve(150.0 * discs, simulate_psf("edof", radius_px=radius), "same")
    image = np.random.default_rng(0).normal(200 - blurred)
    result = deconvolve(image, preset="edof", radius_px=radius).image
    areas = np.bincount(ndimage.label(result < 190)[0].ravel())[1:]
    assert np.count_nonzero(areas > 12) == count and len(areas) <= count + 1
    assert np.sqrt((result < 190).sum() / (150 * discs > 10).sum()) == pytest.approx(1, abs=0.09)


def test_skipping_empty_water_changes_nothing_visible(monkeypatch):
    scene = np.zeros((900, 900))
    scene[:30, 100:160], scene[500:504, 600:604], scene[700:760, 300] = 150, 100, 60
    psf = simulate_psf("edof", radius_px=12)
    image = np.random.default_rng(0).normal(200 - fftconvolve(scene, psf, "same"))
    found, occupied_parts = [], problem.occupied_parts

    def watched(posed):
        found.extend(boxes := occupied_parts(posed))
        return boxes

    monkeypatch.setattr(problem, "occupied_parts", watched)
    skipping = deconvolve(image, preset="edof", radius_px=12).image
    monkeypatch.setattr(problem, "occupied_parts", lambda posed: None)
    whole = deconvolve(image, preset="edof", radius_px=12).image
    assert sum(scene[box].sum() for box in found) == scene.sum()
    assert sum(scene[box].size for box in found) < 0.15 * scene.size
    assert np.abs(skipping - whole).max() < 3 and np.abs(skipping - whole).mean() < 0.1

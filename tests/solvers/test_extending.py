"""A new prior and a new operator go through the solvers as they are."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize
from simulated import bell, blocks, blurred, gain_db

from napari_delad import deconvolve
from napari_delad.model.data_terms import SSIM, Observation, Poisson
from napari_delad.model.differences import power
from napari_delad.model.operators import Operator, Slabs
from napari_delad.psf.measure import measure_core
from napari_delad.solvers.descent import Descent
from napari_delad.solvers.methods import METHODS
from napari_delad.solvers.richardson_lucy import RichardsonLucy

PSF, SCENE = bell((9, 9), 1.3), blocks((32, 36)) / 255
IMAGE = blurred(SCENE, PSF, noise=0.02)
Y = torch.tensor(IMAGE)


@pytest.fixture(scope="module")
def example():
    """The names that the code under "Adding a prior" defines."""
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.split("## Adding a prior")[1].split("\n## ")[0]
    names = {"y": Y, "psf": torch.tensor(PSF), "__name__": "builtins"}
    exec("".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), names)
    return names


def test_admm_finds_the_minimum_with_the_documented_prior(example):
    blur, prior = example["blur"], example["TotalVariation"](0.002, 0.02)

    def objective(flat):
        x = torch.tensor(flat).view(blur.grid).requires_grad_()
        lengths = sum((x.roll(-1, axis) - x) ** 2 for axis in (0, 1)).add(0.02**2).sqrt()
        total = (blur.forward(x)[blur.window] - Y).square().sum() / 2 + 0.002 * lengths.sum()
        total.backward()
        return total.item(), x.grad.numpy().ravel()

    start, tolerances = blur.extended(Y), {"ftol": 1e-12, "gtol": 1e-8}
    best = optimize.minimize(objective, start.ravel(), (), "L-BFGS-B", True, options=tolerances)
    np.testing.assert_allclose(
        example["restored"], best.x.reshape(blur.grid)[blur.window], atol=0.01
    )
    misfit = (blur.forward(start)[blur.window] - Y).square().sum() / 2
    assert float(misfit + prior.value(start)) == pytest.approx(objective(start.numpy())[0])


def by_descent(blur, priors):
    y, observation = blur.extended(Y), Observation(Y)
    solver = Descent(blur, SSIM(y, observation.mask(blur), 100, 0.1, 0.01, 1), priors, y)
    for _ in range(100):
        solver.step()
    return solver.x[blur.window]


def by_richardson_lucy(blur, priors):
    data, slabs = Poisson(Observation(Y), Y.new_zeros(()), Y.new_full((), 0.1)), Slabs(blur)
    solver = RichardsonLucy(slabs, data, priors, measure_core(PSF, Y.shape))
    for _ in range(100):
        solver.step()
    return solver.u[slabs.window] ** 2


@pytest.mark.parametrize(("solve", "least_db"), [(by_descent, 5.9), (by_richardson_lucy, 5.8)])
def test_the_other_solvers_take_the_documented_prior(example, solve, least_db):
    blur, priors = example["blur"], [example["TotalVariation"](0.002, 0.02)]
    assert gain_db(solve(blur, []), IMAGE, SCENE) < 0
    assert gain_db(solve(blur, priors), IMAGE, SCENE) > least_db


def two_psfs(psfs, window_depth):
    """The class of ``H x = h_0 * ((1 - w) x) + h_1 * (w x)``, with w rising along axis 0."""

    class Varying(Operator):
        def parts(self):
            at = (torch.arange(self.grid[0]) - self.window[0].start) / (window_depth - 1)
            w = at.clamp(0, 1).view(-1, *[1] * (len(self.grid) - 1))
            return zip(
                (1 - w, w), (self.transfer(torch.tensor(h).to(self.psf)) for h in psfs), strict=True
            )

        def forward(self, x):
            return sum(self.filtered(w * x, otf) for w, otf in self.parts())

        def adjoint(self, y):
            return sum(w * self.filtered(y, otf.conj()) for w, otf in self.parts())

    return Varying


def test_the_general_least_squares_converges_to_the_dense_solution():
    psfs = bell((3, 3), 0.5), bell((3, 3), 1, (1, 2))
    blur = two_psfs(psfs, 5)(torch.tensor(sum(psfs) / 2), (5, 6))
    y, b = torch.tensor(np.random.default_rng(0).random((2, *blur.grid)))
    penalty, units = (
        power(blur.grid, (0.1, 0.1), y),
        torch.eye(y.numel()).to(y).view(-1, *blur.grid),
    )
    h = torch.stack([blur.forward(unit).ravel() for unit in units]).T
    r = blur.filtered(units, penalty).flatten(1)
    expected = torch.linalg.solve(0.5 * h.T @ h + r, 0.5 * h.T @ y.ravel() + b.ravel())
    solve, x = blur.least_squares(penalty, 0.5), None
    for _ in range(5):
        x, hx = solve(y, b, x)
    np.testing.assert_allclose(x.ravel(), expected, atol=1e-6)
    np.testing.assert_allclose(hx().ravel(), h @ expected, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "shape", "least_db"),
    [
        ("rl", (12, 24, 24), 3),
        ("rl", (48, 48), 2.1),
        ("fast", (48, 48), 5.9),
        ("delad", (48, 48), 6.3),
    ],
)
def test_a_blur_that_varies_with_depth_needs_no_change_to_a_solver(
    monkeypatch, method, shape, least_db
):
    """The PSF drifts sideways with depth, which its mean cannot describe."""
    ndim, scene = len(shape), 20 * blocks(shape)
    psfs = [bell([9] * ndim, 1.2, [4] * (ndim - 1) + [at]) for at in (3, 5)]
    w = np.linspace(0, 1, shape[0]).reshape(-1, *[1] * (ndim - 1))
    light = blurred((1 - w) * scene, psfs[0], 0) + blurred(w * scene, psfs[1], 0)
    image, usual = np.random.default_rng(0).poisson(light), METHODS[method]

    def varying(problem, recipe):
        blur = two_psfs(psfs, shape[0])(problem.blur.psf, shape, usual.tight, (), usual.aligned)
        assert blur.window == problem.blur.window
        return usual.restore(replace(problem, blur=blur), recipe)

    by_mean = deconvolve(image, sum(psfs) / 2, method=method).image
    monkeypatch.setitem(METHODS, method, usual._replace(restore=varying))
    assert gain_db(deconvolve(image, sum(psfs) / 2, method=method).image, by_mean, scene) > least_db

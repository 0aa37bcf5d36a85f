"""Richardson-Lucy: its operators against SciPy, and its results against simulated truth."""

from collections import deque

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage, signal
from simulated import DATA, bell, blocks, blurred, gain_db, needs_data, rms

from napari_delad import deconvolve, gibson_lanni, iterate
from napari_delad.model import operators as slabs
from napari_delad.model.operators import Convolution
from napari_delad.model.priors import Curvature
from napari_delad.samples.fluorescence import simulate_volume
from napari_delad.solvers.richardson_lucy import Coarse

PSF = bell((13, 13), 2)
WIDEFIELD = gibson_lanni((15, 25, 25), (0.25, 0.1, 0.1), na=1.2, n_immersion=1.333)


def restore(image, psf=PSF, **settings):
    return deconvolve(image, psf, method="rl", **settings).image


def spots(peak, shape=(72, 72)):
    """A frame with photon noise on an offset of 100, and its truth."""
    rng = np.random.default_rng(0)
    sharp = ndimage.gaussian_filter(np.pad(rng.random(np.subtract(shape, 24)) < 0.01, 12) * 1.0, 1)
    light = signal.fftconvolve(sharp, PSF, "same").clip(0)
    gain = peak / light.max()
    return rng.poisson(gain * light) + 100.0, gain * sharp + 100


@pytest.mark.parametrize(("shape", "sides"), [((17, 20), (5, 7)), ((6, 11, 14), (5, 3, 7))])
def test_the_blur_in_slabs_is_a_convolution_with_an_adjoint(shape, sides, monkeypatch):
    monkeypatch.setitem(slabs.SLAB_ELEMENTS, len(shape), 200)
    generator = torch.Generator().manual_seed(0)
    psf = torch.rand(sides, generator=generator)
    blur = Convolution(psf, shape)
    x, y = torch.rand(2, *blur.grid, generator=generator)
    in_slabs = slabs.Slabs(blur)
    for slab in in_slabs.slabs:
        in_slabs.put(slab, x[slab])
    in_slabs.forward()
    expected = ndimage.convolve(x.numpy(), psf.numpy(), mode="wrap")[blur.window[0]]
    seen = torch.cat([in_slabs.get(slab) for slab in in_slabs.seen_slabs])
    np.testing.assert_allclose(seen, expected, rtol=1e-4)
    y = blur.padded(y[blur.window])
    for slab in in_slabs.seen_slabs:
        in_slabs.put(slab, y[slab])
    in_slabs.adjoint()
    spread = torch.cat([in_slabs.get(slab) for slab in in_slabs.slabs])
    np.testing.assert_allclose(spread, ndimage.correlate(y, psf, mode="wrap"), atol=1e-4)


def test_a_psf_wider_than_a_tight_grid_wraps_around_it():
    psf = torch.rand((3, 5, 61), generator=torch.Generator().manual_seed(0))
    blur = Convolution(psf, (4, 6, 5), tight=True)
    assert blur.grid[2] < 61
    x = torch.rand(blur.grid, generator=torch.Generator().manual_seed(1))
    tiled = np.pad(x.numpy(), [(1, 1), (2, 2), (30, 30)], mode="wrap")
    np.testing.assert_allclose(
        blur.forward(x), signal.convolve(tiled, psf.numpy(), "valid"), rtol=1e-4
    )


@pytest.mark.parametrize("shape", [(12, 16), (9, 15), (5, 6)])
def test_gathering_is_the_adjoint_of_interpolation(shape):
    halvings = (0, 1, 1)
    x, y = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    coarse = y[::2, ::4].clone()
    assert (Coarse(x.clone(), halvings).gathered() * coarse).sum() == pytest.approx(
        float((x * Coarse(y, halvings).interpolated()).sum()), rel=1e-5
    )
    y[::2, ::4] = 3
    np.testing.assert_allclose(Coarse(y, halvings).interpolated(), 3)


def test_the_penalty_gradient_is_a_weighted_bilaplacian():
    u = torch.rand((6, 7, 8), generator=torch.Generator().manual_seed(0))
    curvature = Curvature(0.5, 0.1, (1, 1, 1), u.clone())
    curvature.reweight(u)
    curvature.add_gradient(total := torch.zeros_like(u), u, 4)
    bend = -ndimage.laplace(u.numpy(), mode="wrap") / 12
    weights = 1 / (1 + np.sqrt(ndimage.uniform_filter(bend**2, 3, mode="wrap")) / 0.1)
    expected = -2 * ndimage.laplace(weights * bend, mode="wrap") / 12
    np.testing.assert_allclose(total, expected, atol=1e-6)


@pytest.mark.parametrize("peak", [30, 3000])
def test_it_is_within_1_db_of_plain_richardson_lucy_stopped_with_the_truth(peak):
    image, truth = spots(peak)
    x, best = np.ones_like(image), np.inf
    for _ in range(400):
        ratio = (image - 100) / (signal.fftconvolve(x, PSF, "same").clip(0) + 1e-6)
        x *= signal.fftconvolve(ratio, PSF, "same").clip(0)
        best = min(best, rms(x + 100, truth))
    result = restore(image)
    assert rms(result, truth) < 1.12 * best
    assert (result - 100).sum() == pytest.approx((image - 100).sum(), rel=0.01)


def test_a_simulated_stack_is_restored():
    image, truth, recipe = simulate_volume(0, (12, 40, 40), psf_model="confocal")
    assert gain_db(deconvolve(image, recipe=recipe, method="rl").image, image, truth) > 14


@pytest.mark.parametrize(("apart", "least_db"), [((3, 0, 0), 24.2), ((0, 0, 3), 23.5)])
def test_close_beads_keep_their_place_and_flux(apart, least_db):
    shape, first = (12, 28, 28), np.array([4.3, 13.6, 12.2])
    truth = 1e6 * (bell(shape, 0.8, first) + 0.7 * bell(shape, 0.8, first + apart))
    light = signal.fftconvolve(truth, WIDEFIELD, "same").clip(0)
    result = restore(np.random.default_rng(0).poisson(light), WIDEFIELD, camera_offset=0)
    assert result.sum() == pytest.approx(truth.sum(), rel=0.01)
    centre = ndimage.center_of_mass(truth)
    np.testing.assert_allclose(ndimage.center_of_mass(result), centre, atol=0.05)
    assert gain_db(result, light, truth) > least_db


@pytest.mark.parametrize("axis", [0, 2])
def test_a_ramp_survives_a_widefield_psf(axis):
    ramp = np.moveaxis(np.linspace(100, 1000, 16) * np.ones((16, 16, 1)), 2, axis)
    np.testing.assert_allclose(restore(ramp, WIDEFIELD), ramp, rtol=0.02)


def test_more_light_restores_better_with_a_wrong_psf():
    grid = {"shape": (23, 33, 33), "spacing_um": (0.2, 0.09, 0.09), "wavelength_nm": 520}
    assumed, true = (gibson_lanni(na=1.4, spherical=rad, **grid) for rad in (0, 0.3))
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(1.0 * (rng.random((12, 40, 40)) < 0.003), 1.2)
    light, errors = signal.fftconvolve(scene, true, "same").clip(0), []
    for photons in (30, 300, 3000, 50_000):
        gain = photons / light.max()
        errors.append(rms(restore(rng.poisson(gain * light), assumed) / gain, scene))
    assert errors == sorted(errors, reverse=True)


def test_more_strength_is_smoother():
    image, _ = spots(300)
    roughness = np.array(
        [ndimage.laplace(restore(image, strength=s)).std() for s in (0.1, 1, 10, 1000)]
    )
    assert np.all(roughness[:-1] > 1.1 * roughness[1:])


def test_a_long_run_settles_even_on_exact_zeros():
    image, truth = spots(300, (40, 40))
    long, usual = restore(image - 100, rl_iterations=1000), restore(image - 100)
    assert rms(long, truth - 100) < 1.2 * rms(usual, truth - 100)


def test_the_recipe_of_an_iterate_ends_on_it():
    image, _ = spots(300)
    steps = iterate(image, PSF, method="rl")
    (early,) = deque((next(steps) for _ in range(7)), maxlen=1)
    result = early.snapshot()
    np.testing.assert_array_equal(deconvolve(image, recipe=result.recipe).image, result.image)


def test_a_frame_darker_than_the_channel_keeps_its_dark_level():
    image, _ = spots(300, (40, 40))
    movie = np.stack([image - 50, *[image] * 8])
    assert np.median(restore(movie, axes="TYX")[0]) == pytest.approx(50, abs=2)


@pytest.mark.parametrize("offset", [None, 10])
def test_dark_objects_are_restored(offset):
    scene = blocks()
    image = blurred(scene, PSF)
    assert gain_db(restore(image, objects="dark", camera_offset=offset), image, scene) > 2.6


@needs_data
def test_a_slightly_clipped_nucleus_grows_no_false_foci():
    image = tifffile.imread(DATA / "fluorescence/deconwolf_dapi/dapi_001.tif")
    optics = {"na": 1.45, "wavelength_nm": 461, "pixel_um": 0.13, "z_step_um": 0.3, "axes": "ZYX"}
    clipped, whole = (
        deconvolve(each, aberrations="none", **optics).image.max()
        for each in (np.minimum(image, 19_000), image)
    )
    assert clipped < 1.1 * whole

"""Blind deconvolution of simulated scenes, judged against their truth."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from simulated import bell, blocks, blurred, gain_db

from napari_delad import deconvolve
from napari_delad.engines.hs import estimate_kernel
from napari_delad.settings.hs import HsSettings

SHAPE = (128, 144)
RADIUS = np.hypot(*np.mgrid[-12:13, -12:13])


def unit(kernel):
    return kernel / kernel.sum()


def hook():
    """An L-shaped path whose centroid is on its centre pixel."""
    kernel = np.zeros((13, 13))
    kernel[2:9, 4] = kernel[8, 4:11] = 1
    kernel[2, 4] = kernel[8, 10] = 1.5
    return unit(kernel)


def spots():
    rng, scene = np.random.default_rng(0), np.zeros(SHAPE)
    scene[tuple(rng.integers(n, size=200) for n in SHAPE)] = rng.uniform(300, 800, 200)
    return 10 + ndimage.gaussian_filter(scene, 0.7)


def steps(image, valid=None, start=None, **settings):
    observed = torch.tensor(image / 255, dtype=torch.float32)
    return list(estimate_kernel(observed, valid, 2e-4, HsSettings(**settings), start))


def share_of_gain(scene, psf, image, **settings):
    known = gain_db(deconvolve(image, psf, method="fast").image, image, scene)
    return gain_db(deconvolve(image, method="hs", **settings).image, image, scene) / known


def likeness(found, true):
    """The cosine between two centred kernels."""
    size = max(len(found), len(true))
    found, true = (np.pad(np.asarray(k), (size - len(k)) // 2) for k in (found, true))
    return (found * true).sum() / np.linalg.norm(found) / np.linalg.norm(true)


@pytest.fixture(scope="module")
def shaken():
    return blurred(blocks(SHAPE), hook())


def test_a_shake_is_found_with_its_extent_and_the_right_way_round(shaken):
    last = steps(shaken)[-1]
    assert last.blur_found
    assert likeness(last.kernel, hook()) > 0.9
    assert len(last.kernel) <= 19


def test_every_step_shows_a_centred_kernel(shaken):
    run = steps(shaken, psf_size=13)
    for step in run:
        kernel = step.kernel.numpy()
        assert kernel.shape[0] == kernel.shape[1] and len(kernel) % 2 == 1
        assert kernel.min() >= 0 and kernel.sum() == pytest.approx(1, abs=1e-5)
        np.testing.assert_allclose(ndimage.center_of_mass(kernel), len(kernel) // 2, atol=0.2)
    progress = [step.progress for step in run]
    assert progress == sorted(progress) and progress[-1] == 1
    assert sum(step.usable for step in run) >= 3


def test_the_published_formula_finds_a_shake(shaken):
    last = steps(shaken, psf_size=13, formula="paper")[-1]
    assert likeness(last.kernel, hook()) > 0.7


def test_unobserved_pixels_do_not_mislead(shaken):
    valid = np.ones(SHAPE, bool)
    valid[40:60, 50:90] = False
    last = steps(np.where(valid, shaken, 100), torch.tensor(valid), psf_size=13)[-1]
    assert likeness(last.kernel, hook()) > 0.9


def test_brightness_contrast_and_polarity_do_not_matter(shaken):
    plain, changed = (deconvolve(x, method="hs", psf_size=13) for x in (shaken, 900 - shaken / 50))
    assert likeness(plain.psf, changed.psf) > 0.98


@pytest.mark.parametrize(
    ("scene", "psf"),
    [
        (spots(), bell((17, 17), 2)),
        (spots(), unit(1.0 * (RADIUS <= 4))),
        (255 - blocks(SHAPE), unit((5.5 - RADIUS).clip(0, 1))),
        (255 - blocks(SHAPE), unit(np.sqrt((144 - RADIUS**2).clip(0)) / RADIUS.clip(0.3))),
    ],
    ids=["gaussian spots", "defocused spots", "defocused blocks", "halo"],
)
def test_optical_blurs_give_most_of_the_known_gain(scene, psf):
    image = blurred(scene, psf, noise=0.01 * np.ptp(scene))
    assert share_of_gain(scene, psf, image) > 0.6


def test_a_start_of_the_wrong_width_is_refined():
    def ring(radius):
        return unit(np.exp(-((RADIUS - radius) ** 2) / (radius / 3) ** 2))

    start = torch.tensor(ring(5), dtype=torch.float32)
    last = steps(blurred(blocks(SHAPE), ring(4), noise=2), start=start)[-1]
    assert likeness(ring(5), ring(4)) < 0.85 < 0.95 < likeness(last.kernel, ring(4))


def test_a_start_with_no_light_inside_the_bound_is_ignored(shaken):
    hollow = torch.tensor(unit(1.0 * (RADIUS > 11)), dtype=torch.float32)
    assert likeness(steps(shaken, start=hollow, psf_size=13)[-1].kernel, hook()) > 0.9


def test_psf_size_bounds_an_optical_kernel():
    assert len(steps(blurred(spots(), bell((17, 17), 2)), psf_size=10)[-1].kernel) <= 10


NOISE = np.random.default_rng(0).normal(0, 2, SHAPE)
ROWS, COLUMNS = np.indices(SHAPE)
UNBLURRED = {
    "sharp": blocks(SHAPE) + NOISE,
    "sharp spots": spots() + NOISE,
    "flat": np.full(SHAPE, 100.0),
    "noise": 100 + 10 * NOISE,
    "vignetting": 200 * np.exp(-((ROWS - 60) ** 2 + (COLUMNS - 70) ** 2) / 2e4) + NOISE,
    "one edge": 100.0 * (COLUMNS > 60),
    "one pixel": np.ones((1, 1)),
    "one row": blocks(SHAPE)[:1],
}


@pytest.mark.parametrize("name", UNBLURRED)
def test_no_blur_is_found_where_there_is_none(name):
    last = steps(UNBLURRED[name], psf_size=15)[-1]
    assert not last.blur_found
    assert last.kernel.tolist() == [[1]]

"""Blind deconvolution of simulated scenes, judged against their truth."""

import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage
from simulated import DATA, bell, blocks, blurred, gain_db, needs_data
from skimage import data

from napari_delad import deconvolve
from napari_delad.settings.methods import HsSettings
from napari_delad.solvers.blind import estimate_kernel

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


def arc():
    """A curved path whose centroid is on its centre pixel."""
    time = np.linspace(-1, 1, 99)
    path = np.stack([6 * time, 3 * time + 4 * time**2])
    return unit(sum(bell((19, 19), 0.5, 9 + point) for point in path.T - path.mean(1)))


def spots():
    rng, scene = np.random.default_rng(0), np.zeros(SHAPE)
    scene[tuple(rng.integers(n, size=200) for n in SHAPE)] = rng.uniform(300, 800, 200)
    return 10 + ndimage.gaussian_filter(scene, 0.7)


def steps(image, valid=None, start=None, **settings):
    observed = torch.tensor(image / 255, dtype=torch.float32)
    return list(estimate_kernel(observed, valid, 2e-4, HsSettings(**settings), start))


def check_blind_gain(scene, psf, image, floor):
    """The gain reaches `floor` dB, and 60% of that with the true PSF."""
    known = gain_db(deconvolve(image, psf, method="fast", refinement=0).image, image, scene)
    found = gain_db(deconvolve(image, method="hs").image, image, scene)
    assert found > max(floor, 0.6 * known)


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
    assert likeness(last.kernel, hook()) > 0.93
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
    assert likeness(last.kernel, hook()) > 0.76


def test_unobserved_pixels_do_not_mislead(shaken):
    valid = np.ones(SHAPE, bool)
    valid[40:60, 50:90] = False
    last = steps(np.where(valid, shaken, 100), torch.tensor(valid), psf_size=13)[-1]
    assert likeness(last.kernel, hook()) > 0.93


def test_brightness_contrast_and_polarity_do_not_matter(shaken):
    plain, changed = (deconvolve(x, method="hs", psf_size=13) for x in (shaken, 900 - shaken / 50))
    assert likeness(plain.psf, changed.psf) > 0.999


@pytest.mark.parametrize(
    ("scene", "psf", "floor"),
    [
        (spots(), bell((17, 17), 2), 0.9),
        (spots(), unit(1.0 * (RADIUS <= 4)), 3.9),
        (255 - blocks(SHAPE), unit((5.5 - RADIUS).clip(0, 1)), 6.4),
        (255 - blocks(SHAPE), unit(np.sqrt((144 - RADIUS**2).clip(0)) / RADIUS.clip(0.3)), 10.4),
    ],
    ids=["gaussian spots", "defocused spots", "defocused blocks", "halo"],
)
def test_optical_blurs_give_most_of_the_known_gain(scene, psf, floor):
    image = blurred(scene, psf, noise=0.01 * np.ptp(scene))
    check_blind_gain(scene, psf, image, floor)


def test_a_start_of_the_wrong_width_is_refined():
    def ring(radius):
        return unit(np.exp(-((RADIUS - radius) ** 2) / (radius / 3) ** 2))

    start = torch.tensor(ring(5), dtype=torch.float32)
    last = steps(blurred(blocks(SHAPE), ring(4), noise=2), start=start)[-1]
    assert likeness(ring(5), ring(4)) < 0.85 < 0.98 < likeness(last.kernel, ring(4))


def test_a_start_with_no_light_inside_the_bound_is_ignored(shaken):
    hollow = torch.tensor(unit(1.0 * (RADIUS > 11)), dtype=torch.float32)
    assert likeness(steps(shaken, start=hollow, psf_size=13)[-1].kernel, hook()) > 0.93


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


def photographed(light):
    rng = np.random.default_rng(0)
    return rng.poisson(light) + rng.normal(100, 2, light.shape)


def soft_objects(profile):
    rng, scene = np.random.default_rng(1), np.zeros(SHAPE)
    for row, column, radius in rng.uniform((0, 0, 7), (*SHAPE, 15), (10, 3)):
        scene = np.maximum(scene, profile(np.hypot(ROWS - row, COLUMNS - column) / radius))
    return scene


@pytest.mark.parametrize("photons", [50, 1000])
@pytest.mark.parametrize(
    ("profile", "floors"),
    [
        (lambda r: np.sqrt((1 - r**2).clip(0)), {50: 8.7, 1000: 1.4}),
        (lambda r: (1 - r**2).clip(0), {50: 10.8, 1000: 4.5}),
        (lambda r: np.exp(-2 * r**2), {50: 12.9, 1000: 6.6}),
    ],
    ids=["spheres", "paraboloids", "gaussians"],
)
def test_soft_objects_in_focus_are_not_taken_for_blur(profile, floors, photons):
    scene = photons * soft_objects(profile)
    image = photographed(ndimage.gaussian_filter(scene, 0.7))
    result = deconvolve(image)
    assert len(result.psf) <= 7
    assert gain_db(result.image, image, scene + 100) > floors[photons]


def test_a_dim_image_gets_a_mild_blur_and_loses_its_noise():
    scene = blocks(SHAPE) / 20
    image = photographed(ndimage.gaussian_filter(scene, 1))
    result = deconvolve(image)
    assert "mildest blur" in result.notes[0]
    assert gain_db(result.image, image, scene + 100) > 8.3


def test_a_faint_object_survives_beside_a_bright_one():
    bright = 5000 * (1 - ((ROWS - 30) ** 2 + (COLUMNS - 30) ** 2) / 150).clip(0) ** 2
    faint = 30 * np.exp(-((ROWS - 90) ** 2 + (COLUMNS - 100) ** 2) / 18)
    result = deconvolve(photographed(bright + faint))
    assert "mildest blur" in result.notes[0]
    assert result.image[89:92, 99:102].mean() - 100 > 22.8


def test_a_wide_gaussian_on_edges_is_not_taken_for_soft_spots():
    scene, psf = blocks(SHAPE), bell((21, 21), 3)
    check_blind_gain(scene, psf, blurred(scene, psf, noise=2), 3.3)


def test_shake_on_a_brick_wall_gives_most_of_the_known_gain():
    # At 256 px a side the evidence is so slight that rounding decides whether the shake is found.
    scene, psf = data.brick()[:384, :384].astype(float), arc()
    check_blind_gain(scene, psf, blurred(scene, psf, noise=2), 8.95)


def test_a_sharp_pattern_is_not_copied_into_the_kernel():
    mortar = (ROWS % 11 < 2) | ((COLUMNS + ROWS // 11 % 2 * 10) % 20 < 2)
    assert steps(60 + 120 * mortar + NOISE)[-1].kernel.tolist() == [[1]]


@needs_data
def test_a_real_short_exposure_comes_closer_to_the_long_one():
    short, long = (
        iio.imread(DATA / f"specimens/exposures/nucleus_{name}.png") for name in ("short", "long")
    )
    truth = np.polyval(np.polyfit(long.ravel() * 1.0, short.ravel(), 1), long)
    assert gain_db(deconvolve(short).image, short, truth) > 11.9


@needs_data
def test_real_nuclei_get_no_ringing():
    image = tifffile.imread(DATA / "fluorescence/bbbc006/sharper_tiff_named.png")
    assert deconvolve(image).image.min() >= image.min()

"""What `auto` makes of each channel, and what frames share."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.signal import fftconvolve
from simulated import bell, blocks, blurred, rms

from napari_delad import deconvolve, gibson_lanni

OPTICS = {"na": 1.3, "pixel_um": 0.07, "wavelength_nm": 520}
PSF = gibson_lanni((31, 31), 0.07, na=1.3, wavelength_nm=520)
RNG = np.random.default_rng(0)
BEADS = np.zeros((128, 128))
BEADS[tuple(RNG.integers(8, 120, (2, 25)))] = 3e4
BEADS = ndimage.gaussian_filter(BEADS, 0.6) + 2
CELLS = ndimage.gaussian_filter(blocks((128, 128)), 1.5) / 8


def photographed(light):
    return np.random.default_rng(1).normal(np.random.default_rng(2).poisson(light.clip(0)), 2) + 100


def test_each_channel_gets_the_method_that_restores_it_best():
    scenes = np.stack([BEADS, CELLS])
    image = photographed(blurred(scenes, PSF, 0))
    result = deconvolve(image, PSF, axes="CYX")
    each = {m: deconvolve(image, PSF, axes="CYX", method=m).image for m in ("rl", "delad")}
    for channel, (best, other) in enumerate([("rl", "delad"), ("delad", "rl")]):
        np.testing.assert_array_equal(result.image[channel], each[best][channel])
        truth = scenes[channel] + 100
        assert rms(each[best][channel], truth) < 0.9 * rms(each[other][channel], truth)
    assert result.recipe.method == "auto" and "Lucy was chosen for channel 0" in result.notes[-1]
    np.testing.assert_array_equal(deconvolve(image, recipe=result.recipe).image, result.image)


@pytest.mark.parametrize("modes", [None, ("widefield", "transmitted")])
def test_brightfield_beside_fluorescence_is_left_as_it_is(modes):
    brightfield = 3000 - 1500 * ndimage.gaussian_filter(1.0 * (blocks((128, 128)) > 170), 1)
    image = photographed(np.stack([blurred(BEADS, PSF, 0), brightfield])).astype(np.float32)
    result = deconvolve(image, axes="CYX", channel_modes=modes, **OPTICS)
    np.testing.assert_array_equal(result.image[1], image[1])
    assert result.image[0].max() > 2 * image[0].max()
    assert any("transmitted" in each for each in result.warnings) == (modes is None)


@pytest.mark.parametrize("method", ["delad", "rl"])
def test_steady_spots_stay_steady_while_another_flashes(method):
    scene = np.full((5, 96, 96), 10.0)
    scene[:, 16:-8:16, 16] += 4000
    scene[[1, 3], 48, 76] += 2e6
    light = blurred(scene, PSF, 0)
    movie = 100 + light + np.sqrt(light + 4) * np.random.default_rng(0).normal(size=(96, 96))
    peaks = deconvolve(movie, PSF, axes="TYX", method=method).image[:, 16:-8:16, 16].mean(1)
    assert peaks[1::2].mean() == pytest.approx(peaks[::2].mean(), rel=0.08)


@pytest.fixture(scope="module")
def thick():
    """Twelve planes out of a dense, simulated sample, with their truth and PSF."""
    scene = np.random.default_rng(0).random((60, 64, 64)) > 0.998
    scene = 2e5 * ndimage.gaussian_filter(1.0 * scene, (1, 1.5, 1.5))
    psf = gibson_lanni((41, 41, 41), (0.2, 0.09, 0.09), na=1.3, wavelength_nm=520)
    seen = np.s_[24:36, 8:-8, 8:-8]
    return photographed(fftconvolve(scene, psf, "same")[seen]), scene[seen], psf


def test_the_end_planes_of_a_thick_sample_collect_no_haze(thick):
    image, scene, psf = thick
    ratios = (deconvolve(image, psf).image - 100).sum((1, 2)) / scene.sum((1, 2))
    assert ratios.mean() == pytest.approx(1, abs=0.2) and max(ratios[0], ratios[-1]) < 1.5


def test_slight_saturation_grows_no_false_foci(thick):
    image, _, psf = thick
    clipped = np.minimum(image, np.percentile(image, 99.7))
    assert deconvolve(clipped, psf).image.max() < 1.2 * deconvolve(image, psf).image.max()


def test_the_notes_give_a_stacks_change_of_scale(thick):
    psf, scene = thick[2], 2e6 * bell((12, 48, 48), 1.5)
    image = photographed(fftconvolve(scene, psf, "same"))
    result = deconvolve(image, psf, method="rl", camera_offset=100)
    factor = (result.image - 100).sum() / (image - 100).sum()
    assert factor > 2 and any(f"{factor:.2f} times" in note for note in result.notes)

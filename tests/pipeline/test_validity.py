"""Pixels that are no measurements, and real ones that resemble them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from simulated import bell, blocks, blurred, rms

from napari_delad import deconvolve
from napari_delad.model.noise import measure_noise
from napari_delad.model.spectrum import Periodogram
from napari_delad.model.validity import least_shoulder
from napari_delad.pipeline import frames
from napari_delad.pipeline.frames import Stack

PSF = bell((11, 11), 1.5)
LIGHT = blurred(blocks((72, 80)), PSF, 0)
IMAGE = np.random.default_rng(0).poisson(LIGHT) + 100.0
ROWS, COLUMNS = np.indices(IMAGE.shape)
FILLS = {
    "one column": COLUMNS < 1,
    "a wedge": COLUMNS < ROWS // 2,
    "a round mask": np.hypot(ROWS - 36, COLUMNS - 40) > 33,
}
METHODS = ["delad", "fast", "rl"]


def raw_frame(image, psf=PSF):
    stack = Stack(image, "ZYX"[-image.ndim :], image.ndim == 3)
    return frames.RawFrame(stack, (), least_shoulder(psf))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_zero_fill_is_unobserved_and_comes_back(method, fill):
    got, right = (deconvolve(np.where(fill, x, IMAGE), PSF, method=method) for x in (0, np.nan))
    assert not got.image[fill].any() and any("zeros" in note for note in got.notes)
    assert rms(got.image[~fill], right.image[~fill]) < 1e-4 * right.image[~fill].std()


def test_the_seam_that_interpolation_leaves_is_unobserved_too():
    shifted = ndimage.shift(IMAGE, (0, 4.5), order=1, mode="grid-constant")
    unobserved = np.isnan(raw_frame(shifted).read(np.s_[0:72, 0:80]))
    assert unobserved[:, :4].all() and unobserved[:, 4].mean() > 0.8 and not unobserved[:, 5:].any()


@given(st.floats(0.01, 30), st.floats(0, 3), st.sampled_from([1, 50]), st.integers(0, 99))
def test_the_zeros_of_photon_counting_or_a_subtracted_background_are_data(peak, read, gain, seed):
    rng = np.random.default_rng(seed)
    light = peak * blurred(blocks((72, 80), seed) > 100, PSF, 0)
    found = raw_frame(gain * np.rint(rng.normal(rng.poisson(light), read)).clip(0)).summary
    assert not found.fill and not found.saturated and not len(found.spikes)


def test_a_frame_too_large_to_hold_gets_the_same_mask(monkeypatch):
    volume = np.random.default_rng(0).poisson(np.stack([LIGHT] * 8)) + 100.0
    volume[4:], volume[:4, 30, 70] = 0, 5000
    whole = raw_frame(volume).read(np.s_[0:8, 0:72, 0:80])
    monkeypatch.setattr(frames, "IN_MEMORY_PIXELS", 2**14)
    np.testing.assert_array_equal(
        raw_frame(volume).read(np.s_[0:8, 16:72, 40:80]), whole[:, 16:, 40:]
    )
    assert np.isnan(whole[4:]).all() and np.isnan(whole[:4, 30, 70]).all()
    assert np.isnan(whole[:4]).mean() < 0.001


def test_missing_regions_do_not_lower_the_measured_noise():
    image = np.random.default_rng(0).normal(0.5, 0.02, (200, 200))
    missing = np.indices(image.shape)[1] < 90
    found = measure_noise(Periodogram([np.where(missing, 0.5, image)], [missing]), PSF)
    assert found.noise == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(("method", "most"), [("delad", 0.383), ("fast", 0.25), ("rl", 0.43)])
def test_hot_and_dead_pixels_and_rays_are_unobserved_and_counted(method, most):
    image = IMAGE + 400
    damaged = image.copy()
    damaged[10, 10], damaged[0, 50], damaged[60, 20] = 65535, 1600, 0
    damaged[40, 30:34], damaged[20:22, 60:62] = 30000, 9000
    got, clean = (deconvolve(each, PSF, method=method) for each in (damaged, image))
    assert got.notes[-1].endswith("unobserved: 11.") and not clean.notes
    assert rms(got.image, clean.image) < most


@given(st.floats(0.45, 1.5), st.floats(100, 1e5), st.booleans(), st.integers(0, 99))
def test_real_spots_survive_even_if_undersampled(sigma, photons, known, seed):
    rng = np.random.default_rng(seed)
    centres = 8 + 16 * np.indices((3, 3)).reshape(2, -1).T + rng.random((9, 2))
    light = photons * sum(bell((48, 48), sigma, centre) for centre in centres)
    image = rng.normal(rng.poisson(light + 5), 2) + 100
    assert not len(raw_frame(image, bell((9, 9), sigma) if known else None).summary.spikes)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [3, 40])
def test_single_photons_on_zeros_keep_their_flux(method, count):
    image = np.zeros((96, 96), np.uint16)
    image[tuple(np.random.default_rng(0).integers(20, 76, (2, count)))] = 1
    result = deconvolve(image, bell((11, 11), 1.2), method=method)
    assert result.image.sum() == pytest.approx(image.sum(), rel=0.02) and not result.notes


def test_dyes_stored_as_rgb_stay_apart_and_a_stain_goes_through_luma():
    green = IMAGE[:, :72] - IMAGE.min()
    green = green**3 / green.max() ** 2
    merge = np.dstack([0 * green, green, green.T / 2, np.linspace(0, 255, 72) + 0 * green])
    result = deconvolve(merge, PSF, method="fast").image
    np.testing.assert_allclose(result[..., [0, 3]], merge[..., [0, 3]], atol=1e-4)
    np.testing.assert_allclose(
        result[..., 1], deconvolve(green, PSF, method="fast").image, atol=1e-3
    )
    stained = 250 - merge[..., :3] / 2
    result = deconvolve(stained, PSF, method="fast").image
    np.testing.assert_allclose(np.diff(result), np.diff(stained), atol=1e-3)

"""Resolution against known cut-offs, and against filters that only amplify noise."""

import numpy as np
import pytest
from scipy import fft, ndimage

from napari_delad import InputError, deconvolve, measure_resolution
from napari_delad.measure.profile import distances, profile_fwhm

SIDE = 192
CYCLES = np.hypot(fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE))


def points(shape=(SIDE, SIDE)):
    scene = np.zeros(shape)
    scene[tuple(np.random.default_rng(0).integers(0, n, 200) for n in shape)] = 1
    return scene


def cells():
    """Patches with sharp outlines, whose power falls with frequency as a specimen's does."""
    field = np.random.default_rng(1).normal(size=(SIDE, SIDE))
    return 1.0 * (ndimage.gaussian_filter(field, 4, mode="wrap") > 0.03)


def otf(cut_off):
    share = np.minimum(CYCLES / cut_off, 1)
    return 2 / np.pi * (np.arccos(share) - share * np.sqrt(1 - share**2))


def filtered(image, transfer):
    return fft.irfftn(fft.rfftn(image) * transfer)


def noisy(image, share, seed=2):
    return image + np.random.default_rng(seed).normal(0, share * image.std(), image.shape)


@pytest.mark.parametrize("cut_off", [0.1, 0.2, 0.4])
@pytest.mark.parametrize("scene", [points(), cells()], ids=["points", "cells"])
def test_a_known_cut_off_is_found(scene, cut_off):
    for transfer, noises in ((cut_off > CYCLES, (0, 0.01, 0.1)), (otf(cut_off), (0, 0.005))):
        for noise in noises:
            found = measure_resolution(noisy(filtered(scene, transfer), noise), pixel_um=0.065)
            assert found == pytest.approx(0.065 / cut_off, rel=0.15)


@pytest.mark.parametrize("axial", [0.15, 0.35])
def test_a_stack_has_both_cut_offs(axial):
    lateral = np.hypot(fft.fftfreq(64)[:, None], fft.rfftfreq(64))
    inside = np.hypot(fft.fftfreq(40)[:, None, None] / axial, lateral / 0.25) < 1
    stack = noisy(filtered(points((40, 64, 64)), inside), 0.05)
    assert measure_resolution(stack, 0.1) == pytest.approx(0.1 / 0.25, rel=0.15)
    found = measure_resolution(stack, 0.1, 0.3, direction="axial")
    assert found == pytest.approx(0.3 / axial, rel=0.15)


def test_it_is_where_the_correlation_of_two_half_exposures_falls_to_a_seventh():
    light = 40 * filtered(cells(), otf(0.4)).clip(0) + 20
    halves = np.random.default_rng(3).poisson(light, (2, SIDE, SIDE))
    a, b = fft.rfft2(halves)
    rings = np.rint(CYCLES * SIDE / 3).astype(int).ravel()
    cross, first, second = (
        np.bincount(rings, (x * y.conj()).real.ravel()) for x, y in ((a, b), (a, a), (b, b))
    )
    period = SIDE / 3 / np.argmax(cross / np.sqrt(first * second) < 1 / 7)
    assert measure_resolution(halves.sum(0)) == pytest.approx(period, rel=0.12)


@pytest.mark.parametrize("scene", [points(), cells()], ids=["points", "cells"])
def test_amplified_noise_is_not_rewarded(scene):
    transfer = otf(0.3)
    raw = noisy(filtered(scene, transfer), 0.3)
    before = measure_resolution(raw)
    amplified = [
        noisy(raw, 0.5, seed=4),
        raw + 3 * (raw - ndimage.gaussian_filter(raw, 1.5)),
        filtered(raw, 1 / np.maximum(transfer, 1e-3)),
        filtered(raw, transfer / (transfer**2 + 1e-5)),
        filtered(raw, transfer / (transfer**2 + 1e-2)),
    ]
    for image in amplified:
        assert measure_resolution(image) > 0.87 * before
    for image in (*amplified, ndimage.gaussian_filter(raw, 1)):
        assert measure_resolution(image, raw=raw) > 0.95 * before


def test_a_restoration_is_credited_with_what_it_shares_with_the_scene():
    scene = 300 * cells()
    raw = noisy(ndimage.gaussian_filter(scene, 1.5, mode="wrap"), 0.1)
    restored = deconvolve(raw, sigma_px=1.5, method="fast").image
    a, b = fft.rfft2([restored, scene])
    rings = np.rint(CYCLES * SIDE / 2).astype(int).ravel()
    cross, first, second = (
        np.bincount(rings, (x * y.conj()).real.ravel()) for x, y in ((a, b), (a, a), (b, b))
    )
    true_period = SIDE / 2 / np.argmax(cross / np.sqrt(first * second) < 0.5)
    assert 0.95 * true_period < measure_resolution(restored, raw=raw) < measure_resolution(raw)


def test_a_large_frame_is_measured_where_its_detail_is():
    frame = np.zeros((1100, 2600))
    faded = np.outer(np.hanning(SIDE), np.hanning(SIDE))  # a cut edge would be finer detail
    frame[300 : 300 + SIDE, 2200 : 2200 + SIDE] = filtered(points(), CYCLES < 0.2) * faded
    frame[0, 0] = np.nan
    frame += np.random.default_rng(0).normal(0, 0.002, frame.shape)
    assert measure_resolution(frame) == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.ones((64, 64)), {}, "blank"),
        (np.full((64, 64), np.nan), {}, "blank"),
        (np.random.default_rng(0).poisson(5, (128, 128)), {}, "nothing but noise"),
        (np.ones((8, 64)), {}, "at least 32"),
        (np.ones((2, 9, 64, 64)), {}, "one plane"),
        (cells(), {"pixel_um": 0}, "positive pixel_um"),
        (cells(), {"direction": "axial", "z_step_um": 1}, "needs a stack"),
        (cells(), {"raw": np.ones((9, 9))}, "raw image has shape"),
    ],
)
def test_what_cannot_be_measured_gets_its_cause(image, options, cause):
    with pytest.raises(InputError, match=cause):
        measure_resolution(image, **options)


@pytest.mark.parametrize("height", [50, -50])
def test_the_fwhm_of_a_peak_or_dip_on_oblong_pixels(height):
    along = distances(np.array([(0, 0), (24, 32)]), (0.3, 0.1), 41)
    assert along[-1] == pytest.approx(np.hypot(7.2, 3.2))
    levels = 100 + height * np.exp(-0.5 * ((along - along[20]) / 0.6) ** 2)
    assert profile_fwhm(along, levels) == pytest.approx(2.355 * 0.6, rel=0.01)


def test_noise_a_step_and_a_flat_line_have_no_fwhm():
    along = np.arange(60.0)
    assert profile_fwhm(along, np.random.default_rng(0).normal(size=60)) is None
    assert profile_fwhm(along, np.ones(60)) is None
    assert profile_fwhm(along, np.repeat([3.0, 0, 9, 8], 15)) is None


def test_a_raw_image_that_is_itself_processed_bounds_the_gain_too():
    noisy = np.random.default_rng(0).normal(ndimage.gaussian_filter(cells(), 2), 0.05)
    raw = ndimage.gaussian_filter(noisy, 1.5)
    sharpened = 3 * raw - 2 * ndimage.gaussian_filter(raw, 1)
    assert measure_resolution(sharpened, raw=raw) >= measure_resolution(raw) / 1.301


@pytest.mark.parametrize("damping", [0.003, 0.01, 0.03])
@pytest.mark.parametrize("noise", [0.01, 0.02, 0.05])
def test_an_inverse_filter_gives_nothing_past_the_cut_off(damping, noise):
    q = np.minimum(CYCLES / 0.25, 1)
    transfer = 2 / np.pi * (np.arccos(q) - q * np.sqrt(1 - q**2))
    clean = filtered(cells(), transfer)
    raw = np.random.default_rng(0).normal(clean, noise * clean.std())
    assert measure_resolution(filtered(raw, 1 / (transfer + damping))) > 0.85 * 4


@pytest.mark.parametrize("spacing", [20, 40, 70])
def test_evenly_spaced_cells_are_not_taken_for_amplified_noise(spacing):
    rng, scene = np.random.default_rng(0), np.zeros((420, 420))
    count = len(scene[::spacing])
    places = np.indices((count, count)) * spacing + rng.integers(0, spacing // 4, (2, count, count))
    scene[tuple(places)] = 1
    cells = ndimage.distance_transform_edt(scene == 0) < spacing / 3
    image = rng.normal(ndimage.gaussian_filter(100.0 * cells, 2), 1.5)
    # The blur leaves 1% of the contrast at a period of 4.1 px, and 30% at 8 px.
    assert 4.1 < measure_resolution(image) < 8

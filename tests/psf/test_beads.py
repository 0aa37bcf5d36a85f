"""Distilling recovers a known PSF, and leaves out the beads that would spoil it."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from napari_delad import InputError, gibson_lanni
from napari_delad.io.images import read_image
from napari_delad.psf.beads import distil_psf
from napari_delad.psf.measure import fwhm

DATA = Path(__file__).parents[3] / "shared" / "data" / "fluorescence"
SIGMAS = np.array([2.0, 1.6, 1.6])
SINGLES = [(12.3, 20.5, 20.2), (11.6, 21.4, 60.7), (12.5, 60.8, 19.5), (13.1, 59.3, 61.4)]


def light(centres, peak=2000, shape=(25, 120, 120)):
    grid = np.moveaxis(np.indices(shape), 0, -1)
    return sum(peak * np.exp(-0.5 * (((grid - at) / SIGMAS) ** 2).sum(-1)) for at in centres)


def camera(photons):
    return (np.random.default_rng(0).poisson(photons + 5) + 100).astype(np.uint16)


def fitted_to(psf, shape):
    padded = np.pad(psf, [(n, n) for n in shape])
    starts = np.array(padded.shape) // 2 - np.array(shape) // 2
    return padded[tuple(map(slice, starts, starts + shape))]


def error(psf):
    """The share of the light that is in the wrong place."""
    truth = light([(12, 15, 15)], shape=(25, 31, 31))
    truth = truth if psf.ndim == 3 else truth[12]
    return np.abs(fitted_to(psf, truth.shape) - truth / truth.sum()).sum() / 2


@pytest.mark.parametrize("planes", [slice(None), 12])
def test_the_known_psf_is_recovered(planes):
    stack = camera(light(SINGLES))[planes]
    spacing = (0.2, 0.1, 0.1)[-stack.ndim :]
    psf, used, found, fwhm_px, fwhm_um = distil_psf(stack, spacing)
    assert (used, found, psf.dtype) == (4, 4, np.float32)
    assert all(n % 2 for n in psf.shape) and psf.min() == 0
    assert psf.sum() == pytest.approx(1)
    assert ndimage.center_of_mass(psf) == pytest.approx(np.array(psf.shape) // 2, abs=0.05)
    assert error(psf) < 0.02
    assert fwhm_px == pytest.approx(2.355 * SIGMAS[-stack.ndim :], rel=0.03)
    assert fwhm_um == pytest.approx(np.multiply(fwhm_px, spacing))


@pytest.mark.parametrize(
    ("centres", "peak"),
    [
        pytest.param([(12, 100, 100), (12, 102, 102)], 2000, id="clump"),
        pytest.param([(12, 100, 95), (12, 100, 104)], 2000, id="neighbours"),
        pytest.param([(7, 100, 100), (17, 100, 100)], 2000, id="one above another"),
        pytest.param([(12, 100, 100)], 6000, id="saturated"),
        pytest.param([(12, 100, 118)], 2000, id="at the side"),
        pytest.param([(1, 100, 100)], 2000, id="at the top"),
    ],
)
def test_bad_beads_are_left_out(centres, peak):
    stack = np.minimum(camera(light(SINGLES) + light(centres, peak)), 4095)
    distilled = distil_psf(stack)
    assert distilled.beads_used == 4 < distilled.beads_found
    assert error(distilled.psf) < 0.02


def test_hot_and_missing_pixels_and_an_uneven_background_do_no_harm():
    z, _, x = np.indices((25, 120, 120))
    stack = camera(light(SINGLES) + 0.1 * x + z).astype(np.float32)
    stack[:, 28, 28], stack[3, 90, 90], stack[5, 70, 70] = 5000, 60000, np.nan
    distilled = distil_psf(stack)
    assert (distilled.beads_used, distilled.beads_found, distilled.fwhm_um) == (4, 4, None)
    assert error(distilled.psf) < 0.03


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_noiseless_bead_at_any_scale(scale):
    assert error(distil_psf(scale * light([(12.5, 20.5, 25.5)], shape=(25, 48, 48))).psf) < 0.01


def test_the_faint_cones_of_a_widefield_psf_are_kept():
    optics = {"na": 1.2, "wavelength_nm": 520, "n_immersion": 1.333, "n_sample": 1.333}
    truth = gibson_lanni((21, 65, 65), (0.2, 0.08, 0.08), **optics)
    field = np.pad(truth, [(0, 0), (20, 45), (40, 25)]) * 20000 / truth.max()
    moved = np.fft.ifftn(ndimage.fourier_shift(np.fft.fftn(field), (0.3, -0.4, 0.5))).real
    distilled = distil_psf(camera(np.maximum(moved, 0)))
    psf = fitted_to(distilled.psf, truth.shape)
    assert np.linalg.norm(psf - truth) < 0.05 * np.linalg.norm(truth)
    assert psf[1].sum() == pytest.approx(truth[1].sum(), rel=0.1)
    assert distilled.fwhm_px == pytest.approx(fwhm(truth), rel=0.02)


@pytest.mark.parametrize(
    ("stack", "spacing", "message"),
    [
        (np.zeros((32, 32)), None, "No bead stands out"),
        (camera(np.zeros((9, 64, 64))), None, "No bead stands out"),
        (np.minimum(camera(light(SINGLES)), 900), None, "4 saturated"),
        (camera(light([(12, 1, 20)])), None, "1 cut by the edge"),
        (np.ones((2, 9, 32, 32)), None, "one channel"),
        (np.ones((32, 32, 3)), None, "one grey"),
        (np.ones((32, 32)), (0.2, 0.1, 0.1), "each axis"),
        (np.ones((32, 32)), 0.1, "each axis"),
    ],
)
def test_what_is_wrong_is_said(stack, spacing, message):
    with pytest.raises(InputError, match=message):
        distil_psf(stack, spacing)


@pytest.mark.parametrize(
    ("folder", "beads", "widths"),
    [("haase_beads", 4, (4.5, 10.5, 7.5)), ("pyotf_bead", 1, (4.3, 3.1, 3.1))],
)
def test_real_beads(folder, beads, widths):
    path = next((DATA / folder).glob("*.tif"), None)
    if path is None:
        pytest.skip(f"{folder} is not at hand")
    distilled = distil_psf(read_image(path).pixels)
    assert distilled.beads_used == beads
    assert distilled.fwhm_px == pytest.approx(widths, rel=0.1)

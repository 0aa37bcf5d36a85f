"""The pupil model is recovered from beads of any size, and a wrong model is called wrong."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, signal

from napari_delad import InputError, fit_beads, simulate_psf
from napari_delad.cli import main
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

DATA = Path(__file__).parents[3] / "shared" / "data" / "fluorescence"
VOXEL = {"pixel_um": 0.08, "z_step_um": 0.2}
OPTICS = {"na": 1.3, "n_immersion": 1.515, **VOXEL}
TERMS = {"spherical": -0.5, "astigmatism": 0.1, "astigmatism_oblique": 0.25, "coma_y": -0.2}


def sphere(diameter_um):
    """A solid bead, as many points that are each spread over the voxels by sinc functions."""
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (40_000, 3))
    points = points[np.linalg.norm(points, axis=1) < 0.5] * diameter_um / (0.2, 0.08, 0.08)
    z, y, x = (np.sinc(np.arange(-6, 7) - each[:, None]) for each in points.T)
    return np.einsum("nz,ny,nx->zyx", z, y, x, optimize=True) / len(points)


def photographed(psf, diameter_um=0.1, peak=500):
    bead = signal.fftconvolve(psf[16:47], sphere(diameter_um), "same")
    light = np.maximum(ndimage.shift(bead, (0.3, -0.4, 0.2), mode="nearest"), 0)
    return np.random.default_rng(0).poisson(light * peak / light.max() + 5) + 100


def error(psf, truth):
    """The relative rms error of the PSF's middle."""
    ours, true = (
        each[tuple(slice(n // 2 - 10, n // 2 + 11) for n in each.shape)] for each in (psf, truth)
    )
    return np.linalg.norm(ours / ours.sum() - true / true.sum()) / np.linalg.norm(true / true.sum())


@pytest.mark.parametrize("diameter", [0.1, 0.5])
def test_the_terms_and_the_effective_na_are_found_whatever_the_beads_size(diameter):
    truth = simulate_psf("gibson-lanni", 32, **OPTICS, **TERMS)
    fit = fit_beads(photographed(truth, diameter), diameter, **OPTICS | {"na": 1.4})
    assert fit.aberrations == pytest.approx(TERMS | {"coma": 0}, abs=0.04)
    assert fit.optics.na == pytest.approx(1.3, abs=0.02)
    assert fit.misfit < 0.05 and "explains" in fit.describe()
    assert fit.psf.dtype == np.float32 and fit.psf.sum() == pytest.approx(1) and fit.psf.min() >= 0
    assert error(fit.psf, truth) < 0.06


def test_the_noise_of_a_dim_bead_is_no_misfit_and_an_extra_blur_is_found():
    truth = ndimage.gaussian_filter(simulate_psf("gibson-lanni", 32, **OPTICS), (0, 1, 0))
    fit = fit_beads(photographed(truth, peak=100), 0.1, **OPTICS)
    assert fit.misfit < 0.1 and error(fit.psf, truth) < 0.1
    assert fit.blur_um[1] == pytest.approx(0.08, abs=0.015) and fit.blur_um[2] < 0.04


def test_a_light_sheets_thickness_is_found():
    optics = OPTICS | {"na": 0.9}
    beads = photographed(simulate_psf("light-sheet", 32, sheet_um=1.5, **optics), peak=3000)
    fit = fit_beads(beads, 0.1, psf_model="light-sheet", **optics)
    assert fit.optics.sheet_um == pytest.approx(1.5, rel=0.1)


def test_a_model_that_does_not_explain_the_beads_says_so():
    beads = photographed(simulate_psf("gibson-lanni", 32, **OPTICS))
    sheared = np.stack([np.roll(plane, z - 15, 1) for z, plane in enumerate(beads)])
    fit = fit_beads(sheared, 0.1, **OPTICS)
    assert not fit.explains_beads
    assert fit.describe().startswith("Warning: The model does not explain")


def test_the_command_fits_one_plane_with_the_files_optics(tmp_path, capsys):
    truth = simulate_psf("gibson-lanni", 32, **OPTICS)
    beads, out = tmp_path / "beads.ome.tif", tmp_path / "psf.tif"
    write_image(photographed(truth, peak=5000)[15].astype("u2"), beads, Header("YX", 0.08, na=1.3))
    assert main(["psf", "--beads", str(beads), "--fit", "-o", str(out)]) == 0
    said = capsys.readouterr().out
    assert "explains" in said and "stays in the PSF" in said and "spherical" not in said
    psf, header = read_image(out)
    assert header.pixel_um == 0.08 and error(psf, truth[31]) < 0.1
    assert main(["psf", "--bead-um", "0.1", "--na", "1", "-o", str(tmp_path / "no.tif")]) == 2
    assert "--beads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((9, 32, 32), VOXEL, "needs the NA"),
        ((9, 32, 32), {"na": 1.2}, "pixel_um.*z_step_um"),
        ((9, 32, 32), OPTICS | {"psf_model": "gaussian"}, "one of these"),
        ((9, 32, 32), OPTICS | {"channel_modes": ("sted",)}, "sted"),
        ((9, 32, 32), OPTICS | {"channel_wavelengths_nm": (500, 600)}, "for 2 channels"),
        ((9, 32, 32), OPTICS | {"bead_um": 100}, "bead_um"),
        ((9, 32, 32), OPTICS | {"axes": "TYX"}, "one time point"),
        ((2, 9, 32, 32), OPTICS, "one channel"),
        ((9, 32, 32), OPTICS, "No bead"),
    ],
)
def test_what_is_wrong_is_said(shape, settings, message):
    with pytest.raises(InputError, match=message):
        fit_beads(np.zeros(shape), **settings)


def test_a_real_bead_is_explained():
    path = next((DATA / "pyotf_bead").glob("*.tif"), None)
    if path is None:
        pytest.skip("pyotf_bead is not at hand")
    fit = fit_beads(path, na=0.85, pixel_um=0.13, z_step_um=0.3)
    assert fit.explains_beads and 0.75 < fit.optics.na < 0.85

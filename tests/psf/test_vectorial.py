import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, signal, special
from simulated import DATA, needs_data

from napari_delad import gibson_lanni, simulate_psf
from napari_delad.psf.depth import TOLERANCE, depth_nodes, plane_depths
from napari_delad.psf.measure import fwhm
from napari_delad.settings.psf import MODE_MODELS, PsfSettings

OIL = {"na": 1.4, "wavelength_nm": 520, "n_immersion": 1.515}
VOXEL = (0.2, 0.09, 0.09)


def test_it_is_the_focus_of_richards_and_wolf():
    psf = gibson_lanni((9, 1, 121), (0.1, 0.005, 0.005), vectorial=True, **OIL)[:, 0]
    k = 2 * np.pi * 1.515 / 0.52

    def energy(r, z):
        def integral(order, weight):
            def wave(t):
                phase = np.exp(1j * k * z * np.cos(t)) * special.jv(order, k * r * np.sin(t))
                return np.sqrt(np.cos(t)) * np.sin(t) * weight(t) * phase

            return abs(integrate.quad(wave, 0, np.arcsin(1.4 / 1.515), complex_func=True)[0]) ** 2

        return (
            integral(0, lambda t: 1 + np.cos(t))
            + 2 * integral(1, np.sin)
            + integral(2, lambda t: 1 - np.cos(t))
        )

    for plane, column in ((4, 80), (4, 110), (6, 60), (8, 95), (1, 70)):
        expected = energy(0.005 * (column - 60), 0.1 * (plane - 4)) / energy(0, 0)
        assert psf[plane, column] / psf[4, 60] == pytest.approx(expected, abs=0.002)


@needs_data
@pytest.mark.parametrize(
    "optics",
    [{}, {"n_sample": 1.34, "depth_um": 5}, {"spherical": 0.7, "astigmatism": 0.3, "coma": -0.2}],
)
def test_it_agrees_with_the_benchmarks_microscope(optics):
    reference = runpy.run_path(DATA.parent / "tools/imaging.py")["widefield_psf"]
    expected = reference((5, 41), *VOXEL[:2], **OIL, **optics)
    psf = gibson_lanni(expected.shape, VOXEL, vectorial=True, **OIL, **optics)
    assert np.abs(psf - expected).max() < 0.01 * expected.max()


def test_only_gibson_lanni_is_scalar_by_default():
    vectorial = simulate_psf("gibson-lanni", pixel_um=0.02, **OIL)
    scalar = gibson_lanni(vectorial.shape, 0.02, **OIL)
    assert fwhm(scalar)[0] / fwhm(vectorial)[0] == pytest.approx(0.91, abs=0.01)


def test_in_a_watery_sample_the_axial_tail_lies_in_the_later_planes():
    """Steep rays are refracted most, so the stage must go further to focus them."""
    optics = OIL | {"n_sample": 1.34, "depth_um": 15}
    psf = gibson_lanni((31, 15, 15), VOXEL, **optics)
    assert psf[20:, 7, 7].sum() > 1.5 * psf[:11, 7, 7].sum()
    mirrored = gibson_lanni(psf.shape, VOXEL, z_direction="shallower", **optics)
    np.testing.assert_allclose(mirrored, psf[::-1], rtol=1e-4)


@pytest.mark.parametrize("model", MODE_MODELS.values())
@pytest.mark.parametrize("pixel", [0.05, 0.2])
def test_the_square_grid_agrees_with_the_radial_one(model, pixel):
    optics = OIL | {"pixel_um": pixel, "z_step_um": 0.25, "spherical": 0.3}
    radial, square = (simulate_psf(model, 4, coma=coma, **optics) for coma in (0, 1e-6))
    assert np.abs(square - radial).max() < 0.01 * radial.max()


@settings(max_examples=10, deadline=None)
@given(st.lists(st.floats(-0.1, 0.1), min_size=5, max_size=5))
def test_small_terms_dim_the_peak_as_marechal_says(terms):
    names = ("spherical", "astigmatism", "astigmatism_oblique", "coma", "coma_y")
    optics, grid = {"na": 0.3, "n_immersion": 1}, ((1, 81, 81), (1, 0.2, 0.2))
    ideal = gibson_lanni(*grid, **optics)
    aberrated = gibson_lanni(*grid, **optics, **dict(zip(names, terms, strict=True)))
    strehl = np.exp(-np.sum(np.square(terms)))
    assert aberrated.max() / ideal.max() == pytest.approx(strehl, abs=0.006)


def test_the_second_terms_are_the_first_ones_turned():
    def psf(**terms):
        return gibson_lanni((5, 21, 21), VOXEL, vectorial=True, **OIL, **terms)

    np.testing.assert_allclose(psf(coma_y=0.4), psf(coma=0.4).swapaxes(1, 2), atol=1e-6)
    oblique = psf(astigmatism_oblique=0.4)
    np.testing.assert_allclose(oblique, oblique.swapaxes(1, 2), atol=1e-6)
    np.testing.assert_allclose(oblique[::-1], oblique[:, ::-1], atol=1e-6)


def test_two_photon_light_is_the_lasers_focus_squared():
    psf = simulate_psf("two-photon", 3, pixel_um=0.02, z_step_um=0.3, excitation_nm=900, **OIL)
    laser = gibson_lanni(
        psf.shape, (0.3, 0.02, 0.02), vectorial=True, **OIL | {"wavelength_nm": 900}
    )
    np.testing.assert_allclose(psf, laser**2 / np.sum(laser**2), atol=0.003 * psf.max())


def test_a_light_sheet_halves_the_light_at_half_its_thickness():
    psf = simulate_psf("light-sheet", 3, pixel_um=0.09, z_step_um=0.5, sheet_um=2, **OIL)
    ratio = psf / gibson_lanni(psf.shape, (0.5, 0.09, 0.09), vectorial=True, **OIL)
    assert ratio[0].mean() / ratio[2].mean() == pytest.approx(0.5, abs=1e-3)


def test_a_spinning_disk_passes_as_much_haze_as_a_lattice_of_pinholes():
    optics = OIL | {"pixel_um": 0.04, "z_step_um": 2, "excitation_nm": 520}
    psf = simulate_psf("spinning-disk", 2, **optics)
    light = gibson_lanni((3, 451, 451), (2, 0.04, 0.04), vectorial=True, **OIL)
    radius, (y, x) = 0.61 * 0.52 / 1.4 / 0.04, np.indices(light.shape[1:]) - 225
    centres = [10 * radius * (i + j * np.exp(1j * np.pi / 3)) for i, j in np.ndindex(9, 9)]
    disk = sum(np.abs(x + 1j * y - at + centres[40]) < radius for at in centres)
    middle = np.s_[:, 162:289, 162:289]
    expected = (light * signal.fftconvolve(light, disk[None], "same"))[middle].sum((1, 2))
    found = psf.sum((1, 2))
    assert found[0] / found[1] == pytest.approx(expected[0] / expected[1], rel=0.15)
    confocal = simulate_psf("confocal", 2, **optics).sum((1, 2))
    assert found[0] / found[1] > 3 * confocal[0] / confocal[1]


def stack(**optics):
    return PsfSettings(psf_model="gibson-lanni", pixel_um=0.09, z_step_um=0.2, **OIL | optics)


def test_the_focus_moves_as_the_indices_say_at_a_low_aperture():
    depths = plane_depths(stack(na=0.3, n_immersion=1, n_sample=1.33, depth_um=100), 51)
    assert depths[25] == pytest.approx(100)
    assert np.diff(depths) == pytest.approx(0.2 * 1.33, rel=0.02)


def test_a_stack_begins_no_earlier_than_the_coverslip():
    assert plane_depths(stack(n_sample=1.34), 30)[0] == 0
    assert plane_depths(stack(n_sample=1.34, z_direction="shallower"), 30)[-1] == 0


@pytest.mark.parametrize(
    ("optics", "planes"),
    [({}, 200), ({"n_sample": 1.51}, 30), ({"n_sample": 1.34, "depth_variant": False}, 200)],
)
def test_one_psf_serves_where_depth_does_not_matter(optics, planes):
    assert depth_nodes(stack(**optics), planes) == {}


def test_blended_psfs_stay_near_the_true_ones():
    optics = stack(n_sample=1.34)
    nodes, depths = list(depth_nodes(optics, 40)), plane_depths(optics, 40)

    def psf(plane):
        deep = OIL | {"n_sample": 1.34, "depth_um": depths[plane]}
        return gibson_lanni((15, 15, 15), VOXEL, vectorial=True, **deep)

    assert 2 < len(nodes) < 8
    for plane in range(1, 40, 3):
        shares = [np.interp(plane, nodes, row) for row in np.eye(len(nodes))]
        blend = sum(share * psf(node) for share, node in zip(shares, nodes, strict=True) if share)
        assert np.linalg.norm(blend - psf(plane)) < 1.3 * TOLERANCE * np.linalg.norm(psf(plane))

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, signal, special
from simulated import DATA, needs_data

from napari_delad import InputError, gibson_lanni, simulate_psf
from napari_delad.psf.measure import describe, fwhm
from napari_delad.settings.psf import PsfSettings

OIL = {"na": 1.4, "wavelength_nm": 520, "n_immersion": 1.515}


def test_the_ideal_psf_is_the_airy_pattern():
    psf = gibson_lanni((101, 101), 0.01, **OIL)
    v = 2 * np.pi * 1.4 / 0.52 * 0.01 * np.hypot(*(np.indices(psf.shape) - 50)) + 1e-9
    np.testing.assert_allclose(psf / psf.max(), (2 * special.j1(v) / v) ** 2, atol=2e-3)


def test_coarse_pixels_average_the_airy_pattern_out_to_its_far_rings():
    fine = 0.1 * ((np.arange(81 * 6) + 0.5) / 6 - 40.5)
    v = 2 * np.pi * 1.4 / 0.52 * np.hypot(fine[:, None], fine)
    expected = ((special.j1(v) / v) ** 2).reshape(81, 6, 81, 6).mean((1, 3))
    psf = gibson_lanni((81, 81), 0.1, **OIL)
    np.testing.assert_allclose(psf, expected / expected.sum(), rtol=0.01)


def test_an_aberrated_psf_matches_adaptive_quadrature():
    optics = {"na": 1.2, "wavelength_nm": 600, "n_sample": 1.333, "depth_um": 8}
    psf = gibson_lanni((41, 1, 61), (0.1, 0.005, 0.005), **optics)[:, 0]
    k = 2 * np.pi / 0.6

    def intensity(r, z):
        def field(rho):
            path = 8 * np.sqrt(1.333**2 - (1.2 * rho) ** 2) + z * np.sqrt(
                1.515**2 - (1.2 * rho) ** 2
            )
            return special.j0(k * 1.2 * r * rho) * np.exp(1j * k * path) * rho

        return abs(integrate.quad(field, 0, 1, complex_func=True)[0]) ** 2

    focus = max(np.arange(-11, -8, 0.01), key=lambda z: intensity(0, z))
    for plane, column in ((10, 30), (30, 30), (20, 55), (28, 5)):
        expected = intensity(0.005 * (column - 30), focus - 0.1 * (plane - 20)) / intensity(
            0, focus
        )
        assert psf[plane, column] / psf[20, 30] == pytest.approx(expected, abs=0.02)


@needs_data
def test_it_agrees_with_the_phantoms_psf():
    expected = tifffile.imread(DATA / "phantom3d/psf.tif")
    psf = gibson_lanni(expected.shape, (0.2, 0.08, 0.08), n_sample=1.515, **OIL)
    assert np.abs(psf - expected).max() < 0.02 * expected.max()


@pytest.mark.parametrize("optics", [OIL, {"na": 1.1, "n_immersion": 1.333, "depth_um": 30}])
def test_a_matched_system_is_symmetric_in_z(optics):
    psf = gibson_lanni((21, 16, 17), (0.2, 0.1, 0.1), **optics)
    assert np.unravel_index(psf.argmax(), psf.shape) == (10, 8, 8)
    assert psf.sum() == pytest.approx(1)
    np.testing.assert_allclose(psf, psf[::-1], atol=1e-4 * psf.max())


@pytest.mark.parametrize("sweep", ["linear", "sinusoidal"])
def test_the_edof_halo_is_a_mean_of_discs(sweep):
    moments = (np.arange(400) + 0.5) / 400
    radii = 20 * (moments if sweep == "linear" else np.sin(moments * np.pi / 2))
    psf = simulate_psf("edof", radius_px=20, sweep=sweep)
    distance = np.hypot(*(np.indices(psf.shape) - 20))
    for r in (4.5, 9.5, 15.5):
        expected = np.mean(np.minimum(r / radii, 1) ** 2)
        assert psf[distance <= r].sum() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("radius", [3.3, 20.6, 300])
def test_the_halos_pixels_are_means_of_its_profile_at_any_size(radius):
    psf = simulate_psf("edof", radius_px=radius, sweep="linear")
    middle, inside = len(psf) // 2, (np.arange(8) - 3.5) / 8
    r = np.hypot(np.arange(middle + 1)[:, None, None] + inside[:, None], inside)
    expected = (radius / r - 1).clip(0).mean((1, 2))
    np.testing.assert_allclose(psf[middle, middle:] / psf.max(), expected / expected[0], 0.01, 1e-6)
    np.testing.assert_array_equal(psf, psf.T[::-1])


@pytest.mark.parametrize("sweep", ["linear", "sinusoidal"])
def test_a_long_focus_sweep_tends_to_the_geometric_halo(sweep):
    optics = {"na": 0.03, "pixel_um": 22.5, "n_immersion": 1, "sweep_um": 30_000}
    psf = simulate_psf("focus-sweep", sweep=sweep, **optics)
    halo = simulate_psf("edof", radius_px=20, sweep=sweep)
    halo = np.pad(halo, (len(psf) - len(halo)) // 2)
    assert np.abs(psf - halo).sum() < 0.08


def test_a_closed_pinhole_squares_the_widefield_psf_and_an_open_one_does_not():
    optics = {**OIL, "pixel_um": 0.01, "excitation_nm": 520}
    widefield = fwhm(simulate_psf("gibson-lanni", **optics))[0]
    closed, opened = (
        fwhm(simulate_psf("confocal", pinhole_airy=p, **optics))[0] for p in (0.05, 5)
    )
    assert widefield / closed == pytest.approx(1.39, abs=0.02)
    assert widefield / opened == pytest.approx(1, abs=0.02)


def test_a_confocal_psf_is_the_excitation_times_the_emission_through_the_pinhole():
    psf = simulate_psf("confocal", pixel_um=0.01, excitation_nm=520, **OIL)
    widefield = gibson_lanni(psf.shape, 0.01, vectorial=True, **OIL)
    pinhole = simulate_psf("defocus", radius_px=0.61 * 0.52 / 1.4 / 0.01)
    expected = widefield * signal.fftconvolve(widefield, pinhole, "same")
    np.testing.assert_allclose(psf, expected / expected.sum(), atol=1e-3 * psf.max())


@settings(max_examples=300)
@given(st.floats(0.01, 12), st.sampled_from(["edof", "defocus"]))
def test_any_radius_gives_a_normalised_psf(radius, model):
    assert simulate_psf(model, radius_px=radius).sum() == pytest.approx(1)


def test_the_width_of_a_gaussian():
    assert fwhm(simulate_psf("gaussian", sigma_px=4)) == pytest.approx((9.42, 9.42), abs=0.03)


@pytest.mark.parametrize(("pixel", "verdict"), [(0.05, "sample it well"), (0.2, "too coarse")])
def test_sampling_is_judged(pixel, verdict):
    optics = PsfSettings(psf_model="gibson-lanni", pixel_um=pixel, **OIL)
    assert verdict in describe(simulate_psf("gibson-lanni", pixel_um=pixel, **OIL), optics)


@pytest.mark.parametrize(
    ("shape", "optics", "cause"),
    [
        ((9, 9), {"na": 1.4, "wavelength_nm": 0.52}, "micrometres"),
        ((9, 9), {"na": 1.4, "n_immersion": 1.333}, "immersion"),
        ((9, 9), {}, "numerical aperture"),
        ((10**5, 10**5), {"na": 1.4}, "limit"),
    ],
)
def test_slips_are_named(shape, optics, cause):
    with pytest.raises(InputError, match=cause):
        gibson_lanni(shape, 0.1, **optics)


@pytest.mark.parametrize(("shape", "spacing"), [(9, 0.1), ((9.5, 9), 0.1), ((9, 9), "fine")])
def test_a_grid_that_is_none_is_refused(shape, spacing):
    with pytest.raises(InputError, match="cannot be made"):
        gibson_lanni(shape, spacing, na=1.4)


def test_a_volume_without_planes_is_refused():
    with pytest.raises(InputError, match="at least one plane"):
        simulate_psf("gibson-lanni", 0, na=1.4, pixel_um=0.1, z_step_um=0.2)

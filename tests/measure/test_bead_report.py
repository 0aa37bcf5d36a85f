"""The report on beads gives the true widths and shifts, and names what is wrong."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, optimize, special

from napari_delad import InputError, measure_beads, simulate_psf
from napari_delad.cli import main
from napari_delad.io.header import Header
from napari_delad.io.images import write_image

DATA = Path(__file__).parents[3] / "shared" / "data" / "fluorescence"
CENTRES = np.array([(10.3, 20.5, 20.2), (9.6, 21.4, 55.7), (10.5, 56.8, 19.5), (11.1, 55.3, 57.4)])
FWHM = 2 * (2 * np.log(2)) ** 0.5


def gaussians(sigmas=(2, 1.6, 1.6), centres=CENTRES, degrees=0, seed=0):
    """Beads whose last sigma lies at an angle from x towards y."""
    light = np.full((22, 80, 80), 100.0)
    for centre in centres:
        z, y, x = (at - each for at, each in zip(np.ogrid[:22, :80, :80], centre, strict=True))
        turned = (x + 1j * y) * np.exp(-1j * np.radians(degrees))
        parts = zip((z, turned.imag, turned.real), sigmas, strict=True)
        light += 3000 * np.exp(-sum((at / sigma) ** 2 for at, sigma in parts) / 2)
    return np.random.default_rng(seed).poisson(light).astype(np.uint16)


def test_the_widths_lie_along_the_named_axes():
    report = measure_beads(gaussians((2.5, 2.1, 1.5)), pixel_um=0.1, z_step_um=0.3)
    true = FWHM * np.array([0.75, 0.21, 0.15])
    assert report.summary["axis"].tolist() == ["z", "y", "x"]
    assert report.summary["fwhm_um"].to_numpy() == pytest.approx(true, rel=0.02)
    table = report.table.sort_values("z")
    np.testing.assert_allclose(table[["fwhm_z_um", "fwhm_y_um", "fwhm_x_um"]], [true] * 4, 0.04)
    np.testing.assert_allclose(table[["z", "y", "x"]], sorted(CENTRES.tolist()), atol=0.1)
    assert "% wider along y than along x" in report.verdict
    assert "needs the NA" in str(report) and "bead_um" in str(report) and not report.fits


def test_an_oblique_asymmetry_is_found_without_any_metadata():
    report = measure_beads(gaussians((2, 1.5, 2.1), degrees=40))
    assert report.table["asymmetry"].median() == pytest.approx(0.4, abs=0.03)
    assert report.table["long_axis_deg"].median() == pytest.approx(40, abs=2)
    assert "asymmetric" in report.verdict and "fwhm_x_px" in report.table
    assert "in px" in " ".join(report.notes)


def test_the_size_of_a_small_bead_is_taken_out_without_optics():
    z, y, x = np.ogrid[-60:61, -60:61, -60:61]
    bead = ndimage.gaussian_filter((x**2 + y**2 + z**2 <= 7.5**2) * 1e4, (12, 7.5, 7.5))[
        ::3, ::3, ::3
    ]
    summary = measure_beads(bead, 0.15, pixel_um=0.03, z_step_um=0.03).summary
    true = FWHM * np.array([0.12, 0.075, 0.075])
    assert summary["fwhm_um"][2] > 1.08 * true[2]
    assert summary["without_bead_um"].to_numpy() == pytest.approx(true, rel=0.03)


@pytest.mark.parametrize("shift", [(0.35, -0.6, 0.15), (-1.3, 2.45, -7.7)])
def test_the_shift_between_channels_is_right_to_a_tenth_of_a_voxel(shift):
    second = gaussians((2.6, 2, 2), CENTRES[1:] + shift, seed=1)
    report = measure_beads(np.stack([gaussians(), np.zeros_like(second), second]))
    found = report.summary.query("channel == 2")["shift_px"].to_numpy()
    assert found == pytest.approx(shift, abs=0.1)
    assert ("shifted against channel 0" in report.verdict) == (shift[2] < -1)
    assert "Channel 1 was left out" in " ".join(report.notes)


def test_unrelated_beads_give_no_shift():
    report = measure_beads(np.stack([gaussians(centres=CENTRES[[n]]) for n in (0, 3)]))
    assert report.summary["shift_px"].isna().all() and "too few beads" in " ".join(report.notes)


def test_theory_is_the_airy_disc_and_a_closed_iris_is_noticed():
    half = optimize.brentq(lambda v: (2 * special.j1(v) / v) ** 2 - 0.5, 1, 2)
    y, x = np.ogrid[-40:40, -40:40]
    v = 2 * np.pi * 0.3 / 0.6 * 0.15 * np.hypot(y - 0.3, x + 0.4)
    image = 100 + 5000 * (2 * special.j1(v) / v) ** 2
    good, poor = (
        measure_beads(image, 0, na=na, wavelength_nm=600, pixel_um=0.15) for na in (0.3, 0.42)
    )
    assert good.summary["theory_um"].to_numpy() == pytest.approx(half * 2 / np.pi, rel=0.02)
    assert "within 25%" in good.verdict and "One plane" in " ".join(good.notes)
    assert poor.summary["ratio"].to_numpy() == pytest.approx(1.4, abs=0.05)
    assert "wider than in theory" in poor.verdict


def test_the_command_names_an_aberration_and_writes_the_table(tmp_path, capsys):
    optics = {"na": 1.2, "n_immersion": 1.333, "pixel_um": 0.1, "z_step_um": 0.25}
    bead = simulate_psf("gibson-lanni", 11, coma=0.4, **optics)
    beads, table = tmp_path / "beads.ome.tif", tmp_path / "beads.csv"
    image = np.random.default_rng(0).poisson(100 + 1e6 * bead).astype(np.uint16)
    write_image(image, beads, Header("ZYX", **optics))
    command = ["beads", str(beads), "--bead-um", "0", "-o", str(table)]
    assert main(command) == 0
    assert "coma (0.40 rad)" in " ".join(capsys.readouterr().out.split())
    assert pd.read_csv(table)["fwhm_y_um"].between(0.22, 0.3).tolist() == [True]
    assert main(command) == 2 and "already exists" in capsys.readouterr().err
    assert main(["beads", str(beads), "-o", str(beads), "--overwrite"]) == 2


@pytest.mark.parametrize("wrong", [{"pixel_um": 6.5}, {"z_step_um": 200}, {"bead_um": 5}])
def test_impossible_optics_are_named_and_not_fitted(wrong):
    report = measure_beads(gaussians(), **{"na": 1.2, "pixel_um": 0.1, "z_step_um": 0.3} | wrong)
    assert "No model was fitted" in report.verdict and len(report.table) == 4 and not report.fits


def test_an_image_without_beads_is_refused():
    for shape in ((32, 32), (2, 32, 32)):
        with pytest.raises(InputError, match="No bead stands out"):
            measure_beads(np.zeros(shape))


def test_real_beads_that_are_wider_one_way_get_that_remark():
    path = next((DATA / "haase_beads").glob("*.tif"), None)
    if path is None:
        pytest.skip("haase_beads is not at hand")
    report = measure_beads(path)
    assert "asymmetric" in report.verdict and "wider along y than along x" in report.verdict
    assert report.table["asymmetry"].between(0.3, 0.55).tolist() == [True] * 4

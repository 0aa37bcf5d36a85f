from functools import cache

import numpy as np
import pytest
from scipy import ndimage, signal
from simulated import gain_db, rms

from napari_delad import (
    BatchSettings,
    Recipe,
    deconvolve,
    gibson_lanni,
    iterate,
    load_recipe,
    run_batch,
    save_recipe,
)
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image
from napari_delad.io.recipes import recipe_from_toml
from napari_delad.pipeline.self_calibration import PHASE, most_detailed_boxes

LENS = {"na": 1.4, "wavelength_nm": 520, "n_immersion": 1.515}
OPTICS = LENS | {"pixel_um": 0.09, "z_step_um": 0.2, "axes": "ZYX"}
FAULTS = {"spherical": -0.6, "astigmatism_oblique": 0.3, "coma_y": 0.2}


def psf(**optics):
    return gibson_lanni((31, 63, 63), (0.2, 0.09, 0.09), vectorial=True, **LENS, **optics)


@cache
def spots(shape=(16, 40, 80), seed=0):
    scene = np.random.default_rng(seed).random(shape) < 0.0012
    return ndimage.gaussian_filter(scene * 1.0, (0.6, 1, 1))


def photographed(scene, psfs, seed=0):
    """The `psfs` are spread evenly over the scene's depth."""
    z = np.arange(len(scene))
    shares = [np.interp(z, np.linspace(0, z[-1], len(psfs)), row) for row in np.eye(len(psfs))]
    parts = zip(shares, psfs, strict=True)
    light = sum(signal.fftconvolve(scene * w[:, None, None], own, "same") for w, own in parts)
    gain = 2000 / light.max()
    return np.random.default_rng(seed).poisson(gain * light.clip(0)) + 100, gain * scene + 100


@pytest.fixture(scope="module")
def aberrated():
    image, truth = photographed(spots(), [psf(**FAULTS)])
    steps, kernels = iterate(image, **OPTICS), []
    for step in steps:
        if step.phase == PHASE and step.kernel and len(kernels) * 0.1 <= step.progress:
            kernels.append(step.kernel())
    return image, truth, step.snapshot(), kernels


def test_the_aberrations_are_found_and_said(aberrated):
    image, truth, result, _ = aberrated
    assert result.aberrations == pytest.approx({"astigmatism": 0, "coma": 0} | FAULTS, abs=0.08)
    assert any("oil of higher index" in note for note in result.notes)
    plain = deconvolve(image, aberrations="none", **OPTICS)
    assert plain.aberrations == {}
    assert gain_db(result.image, plain.image, truth) > 8.5


def test_the_steps_show_the_psf_as_it_changes(aberrated):
    first, *_, last = aberrated[3]
    wanted = psf(**FAULTS)
    shown = [each[len(each) // 2 - 15 :][:31, 1:-1, 1:-1] for each in (first, last)]
    assert rms(shown[1], wanted) < 0.3 * rms(shown[0], wanted)


def test_the_recipe_repeats_the_result_without_a_fit(aberrated, tmp_path):
    image, _, result, _ = aberrated
    save_recipe(result.recipe, tmp_path / "recipe.toml")
    *steps, last = iterate(image, recipe=load_recipe(tmp_path / "recipe.toml"))
    assert PHASE not in {step.phase for step in steps}
    np.testing.assert_allclose(last.snapshot().image, result.image, rtol=1e-3, atol=0.5)
    assert last.snapshot().aberrations == result.aberrations


@pytest.mark.parametrize("change", [{"aberrations": "none"}, {"na": 1.3}, {"n_sample": 1.4}])
def test_other_optics_void_the_fit(aberrated, change):
    recipe = aberrated[2].recipe
    assert recipe.changed(strength=2).psf.spherical is not None
    assert recipe.changed(**change).psf.zernike == (0,) * 5


def test_each_channel_of_a_movie_is_fitted_once():
    channels = [photographed(spots(), [psf(**faults)])[0] for faults in ({}, FAULTS)]
    movie = np.stack([channels, channels])
    *steps, last = iterate(movie, rl_iterations=2, method="rl", **OPTICS | {"axes": "TCZYX"})
    result, progress = last.snapshot(), [step.progress for step in steps]
    assert result.aberrations == {} and progress == sorted(progress)
    assert result.recipe.psf.of_channel(1).spherical == pytest.approx(-0.6, abs=0.08)
    assert sum("aberration" in note for note in result.notes) == 2
    assert result.psf.shape[0] == 2


@pytest.mark.parametrize("fit", ["auto", "once"])
def test_like_files_share_one_fit_which_a_rerun_reuses(tmp_path, fit):
    (tmp_path / "in").mkdir()
    recipe = Recipe().changed(method="rl", rl_iterations=2, **OPTICS)
    # The last file comes later, and has no aberration that it could show.
    for seed, faults in enumerate([FAULTS, FAULTS, {}]):
        image = photographed(spots(seed=seed), [psf(**faults)], seed)[0]
        write_image(image.astype(np.uint16), tmp_path / f"in/{seed}.tif", Header())
        if seed:
            run = run_batch([tmp_path / "in"], tmp_path / "out", recipe, BatchSettings(fit=fit))
            *_, last = (report.outcome for report in run if report.outcome)
    found = [read_image(path).header.recipe.psf.zernike for path in tmp_path.glob("out/*.tif")]
    assert found == [found[0]] * 3
    assert found[0][0] == pytest.approx(-0.6, abs=0.08)
    assert "spherical aberration" in last.message
    assert ("the strength are those of the series" in last.message) == (fit == "once")


@pytest.fixture(scope="module")
def watery():
    psfs = [psf(n_sample=1.34, depth_um=depth) for depth in np.linspace(0, 5, 6)]
    return photographed(spots((32, 36, 72)), psfs)


def test_a_blur_by_depth_beats_the_middle_psf(watery):
    image, truth = watery
    optics = OPTICS | {"n_sample": 1.34, "aberrations": "none", "camera_offset": 100}
    result = deconvolve(image, **optics)
    single = deconvolve(image, depth_variant=False, depth_um=2.5, **optics)
    assert not result.warnings
    # A stack's scale is a convention, so each result gets its best gain.
    truth, lights = truth - 100, [each.image - 100 for each in (result, single)]
    assert gain_db(*(x * np.vdot(x, truth) / np.vdot(x, x) for x in lights), truth) > 0.6


def test_a_scan_towards_the_objective_shows(watery):
    result = deconvolve(watery[0][::-1], n_sample=1.34, rl_iterations=1, **OPTICS)
    assert result.recipe.psf.z_direction == "shallower"
    assert result.aberrations == {}


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_recipe_with_a_depth_keeps_its_psf(version):
    text = f"version = {version}\n[psf]\npsf_model = 'gibson-lanni'\nna = 1.4\nn_sample = 1.34\n"
    grid = {"pixel_um": 0.09, "z_step_um": 0.2, "axes": "ZYX", "rl_iterations": 1}
    image = photographed(spots(), [psf()])[0]
    result = deconvolve(image, recipe=recipe_from_toml(f"{text}depth_um = 10"), **grid)
    scalar = gibson_lanni(result.psf.shape, (0.2, 0.09, 0.09), na=1.4, n_sample=1.34, depth_um=10)
    np.testing.assert_allclose(result.psf, scalar[::-1], atol=1e-7)
    assert not result.warnings
    assert recipe_from_toml(text).psf.vectorial


def test_the_regions_are_apart_and_on_the_detail():
    detail = np.zeros((50, 300, 100))
    detail[40:, 20:30, 90:], detail[40:, 200:210, :10] = 1, 2
    first, second = most_detailed_boxes(detail)
    assert (detail[first].sum(), detail[second].sum()) == (2000, 1000)
    assert most_detailed_boxes(detail[:, :50, :50]) is None

"""Fitting, previewing, judging and the history."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal
from simulated import DATA, bell, blocks, blurred, gain_db, needs_data, rms
from skimage.metrics import peak_signal_noise_ratio

from napari_delad import Recipe, Result, deconvolve, simulate_psf
from napari_delad.io.images import read_image
from napari_delad.measure import diagnostics as judge
from napari_delad.measure.profile import line_profile
from napari_delad.pipeline.dataset import arrange
from napari_delad.pipeline.history import Entry, History, write_gif
from napari_delad.pipeline.preview import judge_frame, preview, rough_preview
from napari_delad.pipeline.psf_search import fitted_width
from napari_delad.samples.plankton import simulate_plankton
from napari_delad.settings.recipe import with_preset

PSF = bell((15, 15), 2)
SCENE = blocks((200, 200))
IMAGE = blurred(SCENE, PSF, 2)


def test_the_edof_preset_needs_no_number():
    sample = simulate_plankton(seed=5, side=384, radius_px=18)
    result = deconvolve(sample.image, preset="edof")
    assert result.recipe.psf.radius_px == pytest.approx(18, rel=0.2)
    assert gain_db(result.image, sample.image, sample.truth) > 8.5
    assert result.image.max() < np.median(result.image) + 2, "bright rims"


@needs_data
def test_the_real_frame_and_its_crops_agree_on_the_radius():
    recipe, frame = with_preset(Recipe(), "edof"), read_image(DATA / "plankton/edof_frame.jpg")
    parts = [frame.pixels, frame.pixels[1024:, :1024], frame.pixels[1024:, 1400:]]
    whole, *crops = (fitted_width(arrange(part, recipe), recipe)["radius_px"] for part in parts)
    assert 70 <= whole <= 100 and crops == pytest.approx([whole] * 2, rel=0.25)


@pytest.mark.parametrize(("model", "name"), [("gaussian", "sigma_px"), ("defocus", "radius_px")])
def test_a_width_is_fitted_and_a_sharp_image_left_alone(model, name):
    image = blurred(SCENE, simulate_psf(model, **{name: 3}), 2)
    fitted = deconvolve(image, psf_model=model, method="fast").recipe.psf
    assert getattr(fitted, name) == pytest.approx(3, rel=0.2)
    sharp = blurred(SCENE, np.ones((1, 1))).astype(np.float32)
    result = deconvolve(sharp, psf_model=model)
    np.testing.assert_array_equal(result.image, sharp)
    assert "No blur" in result.notes[0]


@pytest.mark.parametrize("region", [np.s_[100:260, 120:300], np.s_[0:90, 300:384]])
def test_a_preview_matches_that_part_of_a_full_run(region):
    sample = simulate_plankton(seed=5, side=384, radius_px=18)
    full = deconvolve(sample.image, recipe=sample.recipe)
    *_, last = preview(arrange(sample.image, sample.recipe), sample.recipe, (), region)
    assert last.exact
    assert np.abs(last.pixels - full.image[region]).max() < 0.02 * np.ptp(full.image)


def test_a_rough_preview_is_close_to_the_full_run():
    image, region = np.tile(IMAGE, (3, 3)), np.s_[250:330, 260:350]
    recipe = Recipe().changed(psf_pixels=PSF, method="fast")
    full = deconvolve(image, recipe=recipe).image[region]
    assert rms(rough_preview(image, recipe, region), full) < 0.2 * rms(image[region], full)


def judged(psf=PSF, strength=1.0, truth=None):
    result = deconvolve(IMAGE, psf, method="fast", strength=strength)
    scene = arrange(IMAGE, result.recipe)
    return result, judge_frame(scene, result.image, result.psf, (), truth)


def test_the_measures_match_independent_ones():
    result, judgement = judged(truth=SCENE)
    residual = IMAGE - ndimage.convolve(result.image, PSF)
    assert rms(judgement.residual[8:-8, 8:-8], residual[8:-8, 8:-8]) < 1e-3
    assert judgement.flux_ratio == pytest.approx(result.image.sum() / IMAGE.sum(), abs=1e-5)
    expected = peak_signal_noise_ratio(SCENE, result.image.astype(float), data_range=np.ptp(SCENE))
    assert judgement.psnr[1] == pytest.approx(expected, abs=0.01)
    assert judgement.ssim[1] > judgement.ssim[0]
    cycles, before, after = judgement.spectra
    assert np.all((after > 2 * before)[(cycles > 0.09) & (cycles < 0.14)])


@pytest.mark.parametrize(
    ("psf", "strength", "verdict"),
    [
        (PSF, 1, judge.SOUND),
        (PSF, 0.03, judge.TOO_LITTLE),
        (PSF, 100, judge.TOO_MUCH),
        (bell((31, 31), 4.5), 1, judge.WRONG_PSF),
        (simulate_psf("defocus", radius_px=8), 1, judge.WRONG_PSF),
    ],
)
def test_the_verdict_names_what_is_wrong(psf, strength, verdict):
    assert judged(psf, strength)[1].verdict == verdict


@pytest.fixture(scope="module")
def psfs():
    optics = {"na": 1.4, "wavelength_nm": 520, "n_immersion": 1.515}
    spacing = {"pixel_um": 0.09, "z_step_um": 0.2}
    return {m: simulate_psf(m, 24, **optics, **spacing) for m in ("gibson-lanni", "confocal")}


@pytest.mark.parametrize(
    ("microscope", "model", "verdicts"),
    [
        ("gibson-lanni", "gibson-lanni", (judge.SOUND, judge.UNEXPLAINED)),
        ("confocal", "confocal", (judge.SOUND, judge.UNEXPLAINED)),
        ("gibson-lanni", "confocal", (judge.MISSING_CONE,)),
        ("confocal", "gibson-lanni", (judge.WRONG_PSF,)),
    ],
)
def test_a_stack_cut_from_a_specimen_is_judged_by_its_optics(psfs, microscope, model, verdicts):
    rng = np.random.default_rng(0)
    specimen = 2e5 * (rng.random((32, 80, 80)) < 0.002)
    light = signal.fftconvolve(specimen, psfs[microscope], "same")
    stack = rng.poisson(100 + light[4:-4, 8:-8, 8:-8].clip(0))
    result = deconvolve(stack, psfs[model], method="rl", iterations=5)
    scene = arrange(stack, result.recipe)
    assert judge_frame(scene, result.image, result.psf, (), None).verdict in verdicts


def test_a_line_profile_interpolates_and_leaves_the_outside_empty():
    rows, columns = np.indices((20, 20))
    levels = line_profile(10.0 * rows + columns, np.array([(1.0, 2.0), (19.0, 26.0)]))
    np.testing.assert_allclose(levels[:21], 12 + 6.8 * np.arange(21))
    assert len(levels) == 31 and np.isnan(levels[-1])


def test_the_history_thins_evenly_within_its_budget():
    image, history = np.zeros((10, 10), np.float32), History(budget_bytes=4000)
    for step in range(100):
        history.add(Entry(step, Result(image, image, (), Recipe())))
    steps = [entry.step for entry in history.entries]
    assert (len(steps), steps[0], steps[-1]) == (10, 0, 99)
    assert max(np.diff(steps)) <= 20


def test_a_gif_holds_each_frame(tmp_path):
    write_gif([IMAGE, SCENE], (0, 255), tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        gif.seek(1)
        assert gif.n_frames == 2 and rms(np.asarray(gif.convert("L")), SCENE) < 0.5

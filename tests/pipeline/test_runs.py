import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import bell, blocks, blurred, gain_db, rms

from napari_delad import Recipe, deconvolve, iterate, simulate_psf
from napari_delad.events import outcome
from napari_delad.io.header import Header
from napari_delad.io.images import write_image
from napari_delad.model.validity import UNKNOWN_SHOULDER
from napari_delad.pipeline.calibrate import Calibration, calibrate
from napari_delad.pipeline.dataset import arrange
from napari_delad.pipeline.resolve import resolve
from napari_delad.pipeline.run import run
from napari_delad.samples import load_sample
from napari_delad.samples.fluorescence import simulate_fluorescence
from napari_delad.samples.plankton import simulate_plankton

PSF = bell((11, 11), 1.5)
SCENE = blocks()
IMAGE = blurred(SCENE, PSF)


@pytest.mark.parametrize(
    ("method", "noise", "least_gain"),
    [
        ("fast", 0.5, 10.5),
        ("fast", 2.5, 6),
        ("fast", 12, 3.4),
        ("delad", 0.5, 9.4),
        ("delad", 2.5, 6.7),
        ("delad", 12, 4.3),
    ],
)
def test_it_sharpens_at_any_noise_level(method, noise, least_gain):
    image = blurred(SCENE, PSF, noise)
    assert gain_db(deconvolve(image, PSF, method=method).image, image, SCENE) > least_gain


def test_more_strength_is_smoother():
    results = [deconvolve(IMAGE, PSF, strength=s).image for s in (0.1, 1, 10)]
    roughness = [np.abs(np.diff(result, 2)).mean() for result in results]
    assert roughness[0] > 1.1 * roughness[1] > 1.1**2 * roughness[2]


def test_delad_is_the_default_and_its_stages_lead_to_the_result():
    result = deconvolve(IMAGE, PSF)
    assert (result.recipe.method, result.recipe.axes) == ("delad", "YX")
    errors = [rms(image, SCENE) for image in (IMAGE, *result.stages)]
    assert len(errors) == 4 and errors == sorted(errors, reverse=True)


def test_delad_lowers_its_loss_and_stays_sound_for_long():
    losses = []
    for step in iterate(IMAGE[:48, :48], PSF, steps=300):
        losses += [step.loss()] if step.phase == "DELAD" else []
    assert losses[-1] < losses[12] < losses[0]
    assert gain_db(step.snapshot().image, IMAGE[:48, :48], SCENE[:48, :48]) > 10.1


@given(st.floats(0.5, 3), st.floats(0, 20), st.floats(0.05, 20), st.booleans(), st.integers(0, 99))
def test_delad_never_runs_away_from_its_start(sigma, noise, strength, sparse, seed):
    scene = blocks((40, 40), seed) if seed % 2 else np.pad(np.full((6, 6), 900.0), 17) + 30
    psf = bell((15, 15), sigma)
    image = np.minimum(blurred(scene, psf, noise * (seed % 3), seed), 400)
    steps = iterate(image, psf, strength=strength, sparsity=sparse, steps=60)
    losses = [step.loss() for step in steps if step.phase == "DELAD"]
    assert losses[-1] <= 1.001 * min(losses)


def test_the_papers_schedule_learns_from_a_random_start():
    image, scene = IMAGE[:40, :40], SCENE[:40, :40]
    assert gain_db(deconvolve(image, PSF, schedule="paper", steps=0).image, image, scene) < -5
    assert gain_db(deconvolve(image, PSF, schedule="paper").image, image, scene) > 2


@pytest.mark.parametrize("prior", ["hessian", "sparsity"])
def test_the_papers_priors_can_be_dropped(prior):
    def first_loss(**settings):
        return next(iterate(IMAGE, PSF, schedule="paper", **{"sparsity": 1} | settings)).loss()

    assert first_loss(**{prior: 0}) < first_loss()


@pytest.mark.parametrize("stop", [3, 22, 999])
def test_the_recipe_of_any_iterate_reproduces_it(stop):
    for step in islice(iterate(IMAGE, PSF, strength=1.5), stop):
        result = step.snapshot()
    np.testing.assert_array_equal(deconvolve(IMAGE, recipe=result.recipe).image, result.image)


def test_a_stack_is_restored_as_a_volume_or_plane_by_plane():
    psf = bell((7, 9, 9), 1.3)
    scene = blocks((12, 40, 40))
    image = blurred(scene, psf)
    volume = deconvolve(image, psf)
    assert volume.recipe.axes == "ZYX" and any("was chosen" in note for note in volume.notes)
    planes = deconvolve(image, psf, axes="ZYX", stacks="planes", method="fast").image
    np.testing.assert_allclose(planes, deconvolve(image, psf[3], method="fast").image, atol=0.01)
    assert rms(volume.image, scene) < rms(planes, scene) < rms(image, scene)


def test_a_finished_run_can_go_on():
    *_, last = iterate(IMAGE, PSF, steps=4)
    *_, last = last.more(1)
    *_, last = last.more(2)
    np.testing.assert_array_equal(last.snapshot().image, deconvolve(IMAGE, PSF, steps=7).image)


def test_a_saved_calibration_restores_alike_and_leaves_its_dataset_as_it_was():
    movie = np.stack([IMAGE, IMAGE[::-1]]).astype(np.float32)
    movie[:, 30, 30] += 2000
    resolved = resolve(Recipe().changed(psf_pixels=PSF, axes="TYX", method="rl"), movie)
    dataset = arrange(movie, resolved.recipe)
    calibration, ready = outcome(calibrate(dataset, resolved.recipe))
    saved = Calibration.from_json(calibration.to_json(resolved.recipe), resolved.recipe)
    *_, last = run(dataset, resolved, calibration=saved)
    np.testing.assert_array_equal(
        last.snapshot().image, deconvolve(movie, PSF, axes="TYX", method="rl").image
    )
    assert "hot pixels" in last.snapshot().notes[-1]
    assert dataset.channels[0].raw.shoulder == UNKNOWN_SHOULDER < ready.channels[0].raw.shoulder


def test_the_recipe_of_a_blind_runs_snapshot_reproduces_it():
    image = blurred(blocks((160, 160)), np.eye(9) / 9)
    result = next(step for step in iterate(image) if step.snapshot).snapshot()
    assert rms(deconvolve(image, recipe=result.recipe).image, result.image) < 1e-3


def test_each_channel_gets_the_psf_of_the_files_wavelength(tmp_path):
    optics = {"na": 1.2, "pixel_um": 0.08, "n_immersion": 1.333}
    psfs = [simulate_psf("gibson-lanni", wavelength_nm=nm, **optics) for nm in (450, 680)]
    image = np.stack([blurred(SCENE, psf) for psf in psfs]).astype(np.float32)
    write_image(image, tmp_path / "a.tif", Header("CYX", wavelengths_nm=(450, 680), **optics))
    result = deconvolve(tmp_path / "a.tif", method="fast")
    assert result.notes[0].startswith("Read from the file")
    for restored, channel, psf in zip(result.image, image, psfs, strict=True):
        assert rms(restored, deconvolve(channel, psf, method="fast").image) < 0.5
    np.testing.assert_array_equal(deconvolve(image, recipe=result.recipe).image, result.image)


@pytest.mark.parametrize(
    ("name", "simulate", "least_gain"),
    [("plankton", simulate_plankton, 6.6), ("fluorescence", simulate_fluorescence, 7.8)],
)
def test_a_shipped_sample_is_its_seeds_and_sharpens(name, simulate, least_gain):
    sample, fresh = load_sample(name), simulate(seed=1)
    assert sample.recipe == fresh.recipe
    assert rms(sample.truth, fresh.truth) < 0.01 * sample.truth.max()
    result = deconvolve(sample.image, recipe=sample.recipe, method="fast")
    assert gain_db(result.image, sample.image, sample.truth) > least_gain


def test_the_package_and_its_docks_import_without_torch_and_the_api_without_qt():
    for modules, absent in (
        (
            "napari_delad.cli, napari_delad.gui.docks.deconvolve, napari_delad.gui.docks.judge",
            "torch",
        ),
        ("napari_delad.batch.run", "qtpy"),
    ):
        code = f"import sys, {modules}; print({absent!r} in sys.modules)"
        assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"

import subprocess
import sys

import numpy as np
import pytest
from npe2 import PluginManager
from simulated import bell, blocks, blurred

from napari_delad import Recipe, deconvolve, estimate_background, simulate_psf
from napari_delad.background.correct import Correction
from napari_delad.measure.diagnostics import SOUND
from napari_delad.samples.plankton import simulate_plankton

PSF = bell((11, 11), 1.5)
SCENE = blocks((128, 128))
IMAGE = blurred(SCENE, PSF)


def test_the_layers_menu_offers_the_docks(user):
    menus = PluginManager.instance().get_manifest("napari-delad").contributions.menus
    commands = [item.command for item in menus["napari/layers/filter"]]
    assert commands == ["napari-delad.deconvolve", "napari-delad.batch"]


def test_no_dock_imports_torch():
    docks = ("deconvolve", "psf", "background", "judge", "batch")
    imports = ", ".join(f"napari_delad.gui.docks.{name}" for name in docks)
    code = f"import sys, {imports}; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_a_background_is_shown_without_torch():
    code = """
import sys, numpy
from napari_delad.pipeline.background import frame_background
from napari_delad.settings.recipe import Recipe
image = numpy.random.default_rng(0).poisson(100, (64, 64))
for psf in ({}, {"psf_model": "gaussian", "sigma_px": 2}):
    frame_background(image, Recipe().changed(background="wavelet", **psf), (0, 0)).corrected()
sys.exit("torch" in sys.modules)
"""
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_the_psf_dock_redraws_and_shares_its_settings(user):
    dock, main = user.open("PSF"), user.open()
    user.choose(dock.psf.menu, "Widefield, from the optics")
    user.finish(dock.runner)
    assert "pixel_um" in dock.message.value
    for name, text in {"pixel_um": "0.08", "na": "1.4", "z_step_um": "0.2"}.items():
        user.type(main, name, text)
    user.finish(dock.runner)
    assert "FWHM" in dock.message.value and dock.side.item.image.shape[0] == 63
    user.click(dock, "Add as layer")
    layer = user.viewer.layers["PSF"]
    expected = simulate_psf("gibson-lanni", 32, na=1.4, pixel_um=0.08, z_step_um=0.2)
    np.testing.assert_array_equal(layer.data, expected)
    np.testing.assert_allclose(layer.scale, (0.2, 0.08, 0.08))


def test_fit_fills_in_the_width_until_the_image_changes(user):
    user.viewer.add_image(blurred(blocks((200, 200)), bell((25, 25), 3)))
    dock = user.open()
    user.choose(dock.psf.menu, "Gaussian")
    user.click(dock, "Fit")
    user.finish(dock.psf.runner)
    assert dock.state.values["sigma_px"] == pytest.approx(3, rel=0.2)
    assert dock.state.origin("sigma_px") == "fitted"
    user.viewer.add_image(IMAGE)
    assert dock.state.values["sigma_px"] is None


def test_beads_are_distilled_into_the_psf_in_use(user):
    beads = sum(bell((128, 128), 2, at) for at in ((30, 30.3), (90.6, 40), (60, 95)))
    user.viewer.add_image(np.random.default_rng(0).poisson(100 + 1e5 * beads), name="beads")
    dock = user.open("PSF")
    user.click(dock, "Distil")
    user.finish(dock.beads.runner)
    assert "3 of 3" in dock.beads.message.value
    assert dock.state.psf_layer.data.max() == pytest.approx(bell((31, 31), 2).max(), rel=0.06)


def test_the_background_dock_gives_the_apis_estimate(user):
    image = IMAGE + np.linspace(0, 80, 128)
    user.viewer.add_image(image, name="uneven", scale=(2, 2))
    dock = user.open("Background")
    user.type(dock, "wavelet_levels", "4")
    user.finish(dock.runner)
    user.click(dock, "Add as layers")
    layer = user.viewer.layers["uneven background"]
    np.testing.assert_allclose(layer.data, estimate_background(image, levels=4), rtol=1e-5)
    assert tuple(layer.scale) == (2, 2)


def test_the_background_dock_frees_a_rolling_background_of_flicker_and_blank_frames(user):
    background = np.full((20, 24), 200.0)
    background[:, :5] = 120
    flicker = (0.9, 1.2, 1.3, 0, 1, 1.1, 1.25, 0.8, 1)
    scenes = [background * (1 - np.eye(20, 24, shift) / 2) for shift in range(9)]
    user.viewer.add_image(np.reshape(flicker, (9, 1, 1)) * scenes, name="movie")
    dock = user.open("Background")
    dock.state.choose_preset("series")
    user.type(dock, "rolling_frames", "6")
    user.finish(dock.runner)
    user.click(dock, "Add as layers")
    layer = user.viewer.layers["movie background"]
    np.testing.assert_allclose(layer.data, background[None], rtol=1e-5)
    assert layer.data_to_world((0, 0, 0)) == (4, 0, 0)
    corrected = user.viewer.layers["movie corrected"].data[0]
    np.testing.assert_allclose(corrected, 200 * scenes[4] / background, rtol=1e-5)


def test_the_background_dock_shows_the_clear_water_of_an_edof_run(user):
    image = simulate_plankton(2, 256, 20).image
    user.viewer.add_image(image, name="frame")
    dock = user.open("Background")
    dock.state.choose_preset("edof")
    dock.state.set(radius_px=20)
    user.finish(dock.runner)
    restored = deconvolve(image, preset="edof", radius_px=20).image
    assert np.median(dock.view.background) == pytest.approx(restored.max(), abs=0.05)


def test_the_background_dock_follows_the_flat_field_of_a_recipe(user):
    user.viewer.add_image(IMAGE, name="cell")
    dock = user.open("Background")
    for flat in (np.ones((128, 128)), np.tile(np.linspace(1, 3, 128), (128, 1))):
        dock.state.load(Recipe().changed(background="flat-field", flat_pixels=flat))
        user.finish(dock.runner)
    user.click(dock, "Add as layers")
    np.testing.assert_allclose(user.viewer.layers["cell corrected"].data, 2 * IMAGE / flat, 1e-5)


def test_the_background_dock_shows_the_plane_of_a_3d_flat_field(user):
    flat = np.linspace(1, 3, 5 * 20 * 24).reshape(5, 20, 24)
    user.viewer.add_image(np.stack([50 * flat, 90 * flat], 1), axis_labels=tuple("zcyx"))
    dock = user.open("Background")
    user.viewer.dims.point = (3, 1, 0, 0)
    dock.state.set(background="flat-field", flat_pixels=flat)
    user.finish(dock.runner)
    np.testing.assert_allclose(dock.view.background, flat[3], 1e-5)
    np.testing.assert_allclose(dock.view.corrected, 2 * 90, 1e-5)


def moving_shadows():
    light = 150 + 60 * np.linspace(0, 1, 64) ** 2
    flicker = np.random.default_rng(0).uniform(0.9, 1.1, 9)
    return np.stack([f * light * (1 - blocks((64, 64), n) / 600) for n, f in enumerate(flicker)])


SHADOWS = moving_shadows().astype("f4")
FLAT = np.tile(np.linspace(1, 3, 64), (64, 1))
GAUSSIAN = {"psf_model": "gaussian", "sigma_px": 1}
EDOF = {"psf_model": "edof", "radius_px": 8, "sparsity": 1, "objects": "dark"}
WIDEFIELD = {"psf_model": "gibson-lanni", "na": 1.2, "pixel_um": 0.1, "z_step_um": 0.3}


@pytest.mark.parametrize(
    ("axes", "settings"),
    [
        ("TYX", GAUSSIAN | {"background": "wavelet", "objects": "bright"}),
        ("TYX", GAUSSIAN | {"background": "wavelet"}),
        ("TYX", GAUSSIAN | {"background": "wavelet-paper", "objects": "dark"}),
        ("TYX", GAUSSIAN | {"background": "rolling", "rolling_frames": 3, "objects": "dark"}),
        ("TYX", GAUSSIAN | {"background": "flat-field", "flat_pixels": FLAT}),
        ("TYX", EDOF | {"background": "wavelet"}),
        ("TYX", EDOF | {"background": "rolling", "rolling_frames": 4}),
        ("ZYX", WIDEFIELD | {"background": "wavelet", "objects": "dark"}),
    ],
    ids=["bright", "auto", "paper", "rolling", "flat", "edof", "edof-rolling", "volume"],
)
def test_the_background_dock_shows_what_a_run_hands_its_solver(user, monkeypatch, axes, settings):
    image = SHADOWS.copy()
    image[6, 20, 30] = np.nan
    recipe = Recipe().changed(axes=axes, method="fast", iterations=1, refinement=0, **settings)
    corrected, applied = [], Correction.applied
    with monkeypatch.context() as patch:
        patch.setattr(
            Correction, "applied", lambda *all: corrected.append(a := applied(*all)) or a.copy()
        )
        deconvolve(image, recipe=recipe)
    planes = [plane for each in corrected for plane in each.reshape(-1, *each.shape[-2:])]

    user.viewer.add_image(image, axis_labels=tuple(axes))
    dock = user.open("Background")
    dock.state.set(**settings)
    for index in (6, 1):
        user.viewer.dims.set_point(0, index)
        user.finish(dock.runner)
        assert dock.view.start == (index, 0, 0)
        assert any(np.array_equal(dock.view.corrected, plane) for plane in planes)
        errors = [np.nanstd(dock.view.corrected * dock.view.background / each) for each in image]
        assert settings.get("objects") != "dark" or np.argmin(errors) == index


def test_the_background_dock_needs_no_psf_for_a_stack(user):
    user.viewer.add_image(SHADOWS, axis_labels=tuple("zyx"))
    dock = user.open("Background")
    for preset in ("standard", "widefield"):  # the second lacks its optics
        dock.state.choose_preset(preset)
        user.finish(dock.runner)
        assert dock.message.value.startswith("The background runs from")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"axes": "YXC"}, "last axes"),
        ({"axes": "TZYX"}, "TZYX"),
        ({"axes": "ZYX", "background": "rolling"}, "Open a movie"),
        ({"background": "flat-field"}, "empty field"),
    ],
)
def test_the_background_dock_names_what_stops_it(user, settings, cause):
    user.viewer.add_image(SHADOWS)
    dock = user.open("Background")
    user.finish(dock.runner)
    dock.state.set(**settings)
    user.finish(dock.runner)
    assert cause in dock.message.value and not dock.add_button.enabled


@pytest.fixture
def judged(user):
    source = user.viewer.add_image(IMAGE, name="cell")
    user.viewer.add_image(SCENE, name="truth", visible=False)
    main = user.open()
    main.state.choose_psf("gaussian", sigma_px=1.5)
    result = user.run(main)
    return source, result, user.open("Judge")


def test_the_judge_gives_a_verdict_a_residual_and_a_profile(user, judged):
    _, result, dock = judged
    user.choose(dock.truths, "truth")
    user.finish(dock.runner)
    assert SOUND in dock.message.value and "PSNR" in dock.message.value
    user.click(dock, "Residual")
    assert user.viewer.layers["cell residual"].data[8:-8, 8:-8].std() == pytest.approx(1, abs=0.15)
    user.click(dock, "Line profile")
    user.viewer.layers["Line profile"].data = [np.array([(40, 10), (40, 90)])]
    before, after = (curve.getData()[1] for curve in dock.profile.curves.listDataItems())
    np.testing.assert_allclose(before, IMAGE[40, 10:91], atol=1e-3)
    np.testing.assert_allclose(after, result.data[40, 10:91], atol=1e-3)
    user.viewer.layers.remove("Line profile")
    assert dock.profile.curves.isHidden()
    user.click(dock, "Line profile")
    assert not dock.profile.curves.isHidden()

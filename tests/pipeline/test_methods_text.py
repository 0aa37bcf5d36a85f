"""The methods paragraph is true of its run, also when the result is read back from a file."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from napari_delad import InputError, Recipe, deconvolve, iterate, run_batch
from napari_delad.io.header import Header
from napari_delad.io.images import read_header, write_image
from napari_delad.pipeline.run import run
from napari_delad.pipeline.solve import Pool
from napari_delad.settings.methods_text import REFERENCES, methods_text


def photographed(*shape):
    rng = np.random.default_rng(0)
    points = 3e4 * (rng.random(shape) > 0.99)
    return rng.poisson(20 + ndimage.gaussian_filter(points, 1.5, axes=(-2, -1))).astype(np.uint16)


def cited(text):
    return {who.split()[0].rstrip(",") for who in REFERENCES if f"{who}: " in text}


@pytest.mark.parametrize(
    ("settings", "phases", "says", "cites"),
    [
        ({"method": "rl"}, ["Richardson-Lucy"], "for {} iterations", {"Richardson", "Lucy"}),
        ({"method": "delad"}, ["Landweber stage"], "{} Landweber iterations (", {"Chobola"}),
        ({"method": "fast", "refinement": 2}, ["Fast solver"], "{} iterations and 2 ", {"Almeida"}),
    ],
)
def test_it_states_the_iterations_that_ran_and_cites_only_their_method(
    settings, phases, says, cites
):
    steps = list(iterate(photographed(64, 64), sigma_px=2.5, pixel_um=0.1, **settings))
    count = sum(step.phase.startswith(*phases) and step.loss is not None for step in steps)
    text = steps[-1].snapshot().methods_text()
    assert says.format(count) in text
    assert f"napari-delad {version('napari-delad')}" in text
    assert "Gaussian model (set by the user: sigma 2.5 px)" in text
    assert "pixel size 0.1 µm (set by the user)" in text
    assert cited(text) == cites


def test_it_follows_further_iterations_and_those_of_workers():
    image, recipe = photographed(2, 48, 48), Recipe().changed(sigma_px=1.5, method="rl")
    *_, last = run(image[0], recipe.changed(rl_iterations=3))
    *_, later = last.more(2)
    assert "for 5 iterations" in later.snapshot().methods_text()
    with ThreadPoolExecutor(1) as executor:
        pool = Pool(executor, lambda: 1, lambda: None)
        *_, pooled = run(image, recipe.changed(rl_iterations=3), pool=pool)
    assert "for 3 iterations" in pooled.snapshot().methods_text()


@pytest.mark.parametrize("name", ["out.tif", "out.zarr"])
def test_each_value_has_its_source_in_each_channel_of_a_stored_result(tmp_path, name):
    header = Header("CYX", 0.1, na=1.2, wavelengths_nm=(450, None, 600)).with_modes(
        ["widefield", "confocal", "widefield"]
    )
    write_image(photographed(3, 48, 48), tmp_path / "in.tif", header)
    settings = {"n_sample": 1.34, "method": "rl", "rl_iterations": 2, "skip_channels": (2,)}
    text = deconvolve(tmp_path / "in.tif", **settings).methods_text()
    first, second = text.split("For channel 0, ")[1].split("For channel 1, ")
    assert "widefield model" in first
    assert "user: sample index 1.34; read from the image's metadata: NA 1.2, emission 450" in first
    assert "assumed: immersion index 1.333)" in first
    assert "confocal model" in second
    assert "assumed: emission 450 nm, excitation 423 nm, pinhole 1 Airy" in second
    assert "Channel 2 was left unchanged" in text
    assert "z step" not in text
    list(run_batch([tmp_path / "in.tif"], tmp_path / name, Recipe().changed(**settings)))
    assert methods_text(read_header(tmp_path / name).recipe) == text


def test_it_names_aberrations_the_blur_by_depth_and_the_background(tmp_path):
    optics = {"na": 1.3, "pixel_um": 0.1, "z_step_um": 0.6, "n_sample": 1.33, "coma": 0.25}
    settings = {"method": "rl", "rl_iterations": 1, "background": "wavelet", "vectorial": False}
    result = deconvolve(photographed(12, 32, 32), out=tmp_path / "a.zarr", **optics, **settings)
    text = result.methods_text()
    blended = next(note for note in result.notes if "blended" in note).split()[-4]
    for phrase in ("in 3D", "scalar", "user: coma along x 0.25 rad", f"at {blended} depths"):
        assert phrase in text
    assert cited(text) == {"Gibson", "Noll", "Chobola", "Richardson", "Lucy"}
    assert methods_text(read_header(tmp_path / "a.zarr").recipe) == text


def test_a_blank_image_and_an_unfinished_run_claim_no_restoration():
    assert "left the image unchanged" in deconvolve(np.ones((40, 40)), sigma_px=2).methods_text()
    steps = iterate(photographed(2, 48, 48), sigma_px=1.5, method="fast")
    with pytest.raises(InputError, match="unfinished"):
        next(step for step in steps if step.filled).snapshot().methods_text()


def test_a_result_of_an_earlier_release_is_not_credited_with_later_models():
    stored = Path(__file__).parents[1] / "io/stored/0.4.0/result.ome.tif"
    text = methods_text(read_header(stored).recipe)
    assert "version not recorded" in text
    assert "For channel 1, the point spread function (PSF) was a scalar confocal model" in text
    assert cited(text) == {"Gibson", "Richardson", "Lucy"}

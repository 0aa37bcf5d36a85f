from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from simulated import rms

from napari_delad import InputError, deconvolve
from napari_delad.background.correct import KEPT_RANKS, rolling_background
from napari_delad.cli import main
from napari_delad.io.images import read_image
from napari_delad.samples.plankton import simulate_plankton

SIDE, COUNT = 256, 9
DUST = np.s_[20:26, 30:36]
RUN = ["run", "in", "-o", "out", "--preset", "series"]


@pytest.fixture(scope="module")
def frames():
    """With dust on the sensor and a flickering lamp, and their truths."""
    part = np.s_[100 : 100 + SIDE, 100 : 100 + SIDE]
    samples = [simulate_plankton(seed, 768, radius_px=12) for seed in range(COUNT)]
    flicker = 1 + 0.03 * np.sin(np.arange(COUNT) * 2.0)[:, None, None]
    images = np.array([sample.image[part] for sample in samples]) * flicker
    images[(..., *DUST)] *= 0.6
    return np.rint(images).astype(np.uint8), np.array([sample.truth[part] for sample in samples])


@pytest.fixture
def files(tmp_path, monkeypatch, frames):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for number, image in enumerate(frames[0], 5):
        Image.fromarray(image).save(f"in/{number}.png")


@given(st.integers(2, 20), st.booleans(), st.integers(0, 99))
def test_the_rolling_ground_is_a_trimmed_mean(count, dark, seed):
    rng = np.random.default_rng(seed)
    images, gains = rng.integers(0, 255, (count, 5, 7), np.uint8), rng.uniform(0.9, 1.1, count)
    ranked = np.sort(images * gains[:, None, None], axis=0)[:: 1 if dark else -1]
    first, last = (round(share * count) for share in KEPT_RANKS)
    expected = ranked[first : max(last, first + 1)].mean(0)
    np.testing.assert_allclose(rolling_background(list(images), gains, dark), expected, rtol=1e-5)


def test_a_movie_loses_its_dust_and_keeps_its_animals(frames):
    images, truths = frames
    rolled = deconvolve(images, preset="series", axes="TYX", radius_px=12).image
    single = deconvolve(images, preset="edof", method="fast", axes="TYX", radius_px=12).image
    grounds = np.median(rolled, axis=(1, 2))
    np.testing.assert_allclose(grounds, np.median(images, axis=(1, 2)), rtol=0.02)
    clear = truths[(..., *DUST)].min((1, 2)) == truths.max()
    assert (single[(clear, *DUST)].min((1, 2)) < grounds[clear] - 50).all()
    assert (rolled[(clear, *DUST)].min((1, 2)) > grounds[clear] - 5).all()
    level = truths.max() / grounds[:, None, None]
    assert rms(rolled * level, truths) < 0.5 * rms(images * level, truths)


@pytest.mark.usefixtures("files")
def test_files_are_restored_like_a_movie_with_one_fitted_blur(frames):
    assert main(RUN) == 0
    results = [read_image(f"out/{number}.ome.tif") for number in range(5, 5 + COUNT)]
    (radius,) = {result.header.recipe.psf.radius_px for result in results}
    assert radius == pytest.approx(12, rel=0.2)
    movie = deconvolve(frames[0], preset="series", axes="TYX", radius_px=radius).image
    assert rms([result.pixels for result in results], movie) < 2  # their reference frames differ


@pytest.mark.usefixtures("files")
def test_a_rerun_keeps_the_fit_although_the_folder_has_changed():
    flags = ["--background", "wavelet"]
    assert main([*RUN, *flags]) == 0
    first = read_image("out/5.ome.tif").pixels
    for name in ["out/5.ome.tif", *(f"in/{number}.png" for number in range(7, 5 + COUNT))]:
        Path(name).unlink()
    assert main([*RUN, *flags]) == 0
    np.testing.assert_array_equal(read_image("out/5.ome.tif").pixels, first)


@pytest.mark.usefixtures("files")
def test_damaged_and_blank_neighbours_are_left_out():
    Path("in/7.png").write_bytes(Path("in/7.png").read_bytes()[:3000])
    Image.new("L", (SIDE, SIDE)).save("in/9.png")
    assert main([*RUN, "--radius-px", "12"]) == 1
    assert len(list(Path("out").glob("*.tif"))) == COUNT - 1
    assert not read_image("out/9.ome.tif").pixels.any()
    assert np.median(read_image("out/8.ome.tif").pixels) > 180


def test_one_frame_has_no_rolling_background(frames):
    with pytest.raises(InputError, match="other frames"):
        deconvolve(frames[0][0], preset="series")


@pytest.mark.usefixtures("files")
def test_each_folder_keeps_a_fit_of_its_own(frames):
    Path("other/in").mkdir(parents=True)
    for number, image in enumerate(frames[0][:3]):
        Image.fromarray(image * np.uint16(100)).save(f"other/in/{number}.png")
    run = ["run", "in", "other/in", *RUN[2:], "--radius-px", "12"]
    assert main(run) == 0
    first = read_image("out/5.ome.tif").pixels
    Path("out/5.ome.tif").unlink()
    assert main(run) == 0
    np.testing.assert_array_equal(read_image("out/5.ome.tif").pixels, first)

import numpy as np
import pytest
import pywt
from scipy import ndimage
from simulated import bell, rms

from napari_delad import InputError, deconvolve, estimate_background
from napari_delad.background.correct import median_level
from napari_delad.background.wavelet import lowest_band


def field(side):
    rng, (y, x) = np.random.default_rng(0), np.indices((side, side)) / side
    background = 100 + 40 * x + 30 * np.exp(-((x - 0.4) ** 2 + (y - 0.6) ** 2) / 0.1)
    objects = ndimage.gaussian_filter(4000.0 * (rng.random(x.shape) < 6e-4), 3)
    return background, objects, rng.normal(0, 1, x.shape)


def test_the_lowest_band_is_that_of_pywavelets():
    plane = np.random.default_rng(0).random((200, 181))
    approximation, *details = pywt.wavedec2(plane, "db6", level=3)
    empty = [tuple(map(np.zeros_like, level)) for level in details]
    expected = pywt.waverec2([approximation, *empty], "db6")[:200, :181]
    np.testing.assert_allclose(lowest_band(plane, 3), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("side", "sign", "most"), [(256, 1, 1.2), (256, -1, 1.31), (1100, 1, 0.82), (1100, -1, 0.9)]
)
def test_the_background_is_found_under_bright_and_dark_objects(side, sign, most):
    background, objects, noise = field(side)
    assert rms(estimate_background(background + sign * objects + noise), background) < most


def test_it_scales_with_the_image_and_keeps_any_shape():
    image = sum(field(96))
    np.testing.assert_allclose(
        estimate_background(1000 * image), 1000 * estimate_background(image), rtol=1e-3
    )
    for shape in ((1, 1), (1, 9), (5, 20, 30), (20, 30, 3)):
        np.testing.assert_allclose(estimate_background(np.full(shape, 7)), np.full(shape, 7), 1e-5)


def test_the_papers_recipe_stays_under_half_the_root_of_the_image():
    image = sum(field(256))
    background = estimate_background(image, "bright", paper=True)
    assert np.all(background / image.max() <= np.sqrt(image / image.max()) / 2 + 1e-6)
    assert 0.2 < background.mean() / image.mean() < 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (31, 45), (3, 40, 51)])
def test_the_median_level_is_the_median_and_leaves_the_frame_alone(shape):
    frame = np.random.default_rng(0).random(shape)
    frame.flags.writeable = False
    assert median_level(frame) == np.median(frame)


def test_a_flat_field_divides_out_vignetting():
    flat, _, noise = field(96)
    result = deconvolve(
        flat + noise, bell((5, 5), 1), background="flat-field", flat_pixels=flat / 9
    )
    assert rms(result.image, np.median(flat)) < 0.067
    with pytest.raises(InputError, match="flat field has shape"):
        deconvolve(flat, bell((5, 5), 1), background="flat-field", flat_pixels=flat[1:])

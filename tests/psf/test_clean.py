import numpy as np
import pytest
from simulated import bell

from napari_delad import InputError, simulate_psf
from napari_delad.psf.clean import clean_psf, resample_psf


def assert_same(psf, expected, tolerance=1e-5):
    side = max(*psf.shape, *expected.shape) | 1
    a, b = (np.pad(p, [((side - n) // 2,) * 2 for n in p.shape]) for p in (psf, expected))
    assert np.abs(a - b).max() <= tolerance * b.max()


@pytest.mark.parametrize("shape", [(21, 21), (20, 24), (15, 21, 21)])
def test_a_corner_origin_is_centred(shape):
    psf, notes = clean_psf(np.fft.ifftshift(7 * bell(shape, 1.5)))
    assert_same(psf, clean_psf(bell(shape, 1.5))[0])
    assert "corner" in notes[0]


@pytest.mark.parametrize(("shape", "centre"), [((64, 64), (14, 45)), ((24, 40, 40), (8, 12, 27))])
def test_a_stray_bead_on_an_offset_is_recovered(shape, centre):
    bead = bell(shape, 1.5, centre)
    image = 5000 * bead / bead.max() + np.random.default_rng(0).normal(100, 2, shape)
    psf, notes = clean_psf(image.astype(np.uint16))
    assert_same(psf, bell([13] * len(shape), 1.5), 0.02)
    assert "offset" in notes[0] and "centred" in notes[1]


@pytest.mark.parametrize(
    "psf",
    [
        np.ones((11, 11)) / 121,
        bell((9, 9), 4),
        np.pad(np.array([[1, 0, 0], [1, 0, 0], [1, 1, 1]]) / 5, ((0, 4), (0, 4))),
        np.pad(np.ones((1, 7)) / 7, ((7, 7), (8, 0))),
        simulate_psf("edof", radius_px=40)[25:-25, 25:-25],
        simulate_psf("gibson-lanni", planes=9, na=1.4, pixel_um=0.1, z_step_um=0.3),
    ],
)
def test_a_clean_psf_is_left_as_it_is(psf):
    assert_same(clean_psf(psf)[0], psf / psf.sum())


def test_zero_margins_are_dropped():
    assert clean_psf(np.pad(bell((5, 7), 1), 200))[0].shape == (5, 7)


def test_resampling_keeps_the_physical_width():
    assert_same(resample_psf(bell((41, 41), 6), (0.05, 0.05), (0.1, 0.1)), bell((21, 21), 3), 0.01)
    assert_same(resample_psf(bell((21, 21), 3), (0.1, 0.1), (0.05, 0.05)), bell((41, 41), 6), 0.03)


@pytest.mark.parametrize(
    ("psf", "cause"),
    [
        (np.zeros((5, 5)), "no positive"),
        (np.full((5, 5), np.nan), "NaN"),
        (np.ones(5), "rows and columns"),
        (np.ones((2, 2, 5, 5)), "2D or 3D"),
        (np.broadcast_to(1.0, (10**5, 10**5)), "limit"),
    ],
)
def test_a_bad_psf_is_refused(psf, cause):
    with pytest.raises(InputError, match=cause):
        clean_psf(psf)

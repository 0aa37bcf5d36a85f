"""Inputs that break other tools, with the right result of each, for every method with a PSF."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from simulated import bell, blocks, blurred, gain_db, rms

from napari_delad import InputError, deconvolve, iterate
from napari_delad.cli import main
from napari_delad.io.images import read_image
from napari_delad.io.recipes import flag

PSF = bell((11, 11), 1.5)
SCENE = blocks((64, 72))
IMAGE = blurred(SCENE, PSF)


@pytest.fixture(params=["fast", "delad", "rl", "the command"], scope="module")
def restore(request, tmp_path_factory):
    def through_the_api(image, psf=PSF, **settings):
        return deconvolve(image, psf, method=request.param, **settings).image

    def through_the_command(image, psf=PSF, **settings):
        source, kernel, out = (folder / name for name in ("in.npy", "psf.npy", "out.tif"))
        np.save(source, image)
        np.save(kernel, psf)
        flags = [f"{flag(name)}={value}" for name, value in ({"method": "fast"} | settings).items()]
        assert (
            main([*map(str, ("run", source, "--psf", kernel, "-o", out)), "--overwrite", *flags])
            == 0
        )
        return read_image(out).pixels.reshape(np.shape(image))

    folder = tmp_path_factory.mktemp("inputs")
    return through_the_command if request.param == "the command" else through_the_api


@pytest.fixture
def floor_db(request):
    """Picks the least gain for the method that `restore` uses."""
    method = request.node.callspec.params["restore"].replace("the command", "fast")
    return lambda **floors: floors[method]


def spot(shape, sigma=1.8):
    image = bell(shape, sigma)
    return image / image.max()


@given(st.sampled_from([(31, 32), (32, 37), (16, 23, 24)]), st.integers(7, 10))
def test_a_spot_stays_put_and_keeps_its_flux(restore, shape, side):
    image = 1000 * spot(shape)
    result = restore(image, bell([side] * len(shape), 1))
    assert result.shape == shape and result.dtype == np.float32
    np.testing.assert_allclose(ndimage.center_of_mass(result), np.array(shape) // 2, atol=0.05)
    assert result.sum() == pytest.approx(image.sum(), rel=0.01)
    assert result.max() > 1.2 * image.max()


@pytest.mark.parametrize("sigma", [1.6, 2])
def test_photons_on_a_black_ground_keep_their_flux(restore, sigma):
    image = np.random.default_rng(0).poisson(1000 * spot((48, 48), sigma))
    assert restore(image).sum() == pytest.approx(image.sum(), rel=0.01)


@pytest.mark.parametrize(("shape", "sigma"), [((96, 96), 1.5), ((48, 48), 2), ((16, 24, 24), 1.5)])
def test_a_lone_point_on_zeros_keeps_its_flux(restore, shape, sigma):
    psf, clean = bell([int(8 * sigma) | 1] * len(shape), sigma), 1e4 * bell(shape, sigma)
    for image in (clean, np.random.default_rng(0).poisson(clean)):
        assert restore(image, psf).sum() == pytest.approx(image.sum(), rel=0.01)


def test_a_dim_spot_keeps_its_flux_beside_a_bright_one(restore):
    shape = (64, 80)
    light = 3e4 * bell(shape, 2.1, (32, 25)) + 1e3 * bell(shape, 2.1, (32, 43))
    image, dim = np.random.default_rng(0).poisson(light), np.s_[25:40, 36:51]
    assert restore(image, bell((17, 17), 2))[dim].sum() == pytest.approx(image[dim].sum(), rel=0.02)


def test_a_delta_psf_gives_the_image_back(restore):
    noisy = blurred(SCENE, np.ones((1, 1)), noise=2)
    assert rms(restore(noisy, np.ones((1, 1))), SCENE) < 1.5 * rms(noisy, SCENE)


def test_an_l_shaped_psf_is_convolved_and_not_correlated(restore, floor_db):
    psf = np.zeros((7, 7))
    psf[:4, 3] = psf[3, 3:] = 1 / 7
    image = blurred(SCENE, psf, 0.5)
    assert gain_db(restore(image, psf), image, SCENE) > floor_db(fast=15.3, delad=15, rl=12.7)


def test_a_psf_may_be_larger_than_the_image(restore, floor_db):
    image, psf = IMAGE[:20, :20], bell((41, 41), 1.5)
    assert gain_db(restore(image, psf), image, SCENE[:20, :20]) > floor_db(
        fast=2.8, delad=0.7, rl=1.9
    )


def test_flat_and_ramp_images_hold_up_to_the_edge(restore):
    np.testing.assert_allclose(restore(np.full((40, 40), 100)), 100, rtol=1e-3)
    ramp = np.linspace(100, 1000, 80) * np.ones((60, 1))
    np.testing.assert_allclose(restore(ramp), ramp, rtol=0.02)


def test_volumes_are_as_safe_as_planes(restore):
    psf, shape = bell((7, 7, 7), 1.2), (16, 32, 32)
    np.testing.assert_allclose(restore(np.full(shape, 100), psf), 100, rtol=1e-3)
    ramp = np.broadcast_to(np.linspace(100, 1000, 32), shape)
    np.testing.assert_allclose(restore(ramp, psf), ramp, rtol=0.02)
    image = blurred(blocks(shape), psf)
    clean = restore(image, psf)
    np.testing.assert_allclose(restore(image / 1000, psf) * 1000, clean, atol=0.5)
    image[3, 4, 5], image[9, 20, 20] = np.nan, np.inf
    assert rms(restore(image, psf), clean) < 0.5


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_result_scales_with_the_image(restore, factor):
    np.testing.assert_allclose(restore(IMAGE * factor) / factor, restore(IMAGE), atol=0.3)


@pytest.mark.parametrize("axes", ["CYX", "TYX"])
def test_channels_and_frames_keep_their_ratio(restore, axes):
    image = np.stack([200 * spot((40, 40), 2.5), 1000 * spot((40, 40), 2.5)])
    dim, bright = restore(image, axes=axes)
    assert bright.max() / dim.max() == pytest.approx(5, rel=0.05)
    np.testing.assert_allclose([dim.sum(), bright.sum()], image.sum((1, 2)), rtol=0.01)


def test_a_frame_that_has_faded_is_not_made_worse(restore, floor_db):
    truth = 100 + np.array([20] * 7 + [0.1])[:, None, None] * SCENE
    movie = blurred(truth, PSF, noise=3)
    assert gain_db(restore(movie, axes="TYX")[-1], movie[-1], truth[-1]) > floor_db(
        fast=6.5, delad=6.1, rl=4.6
    )


def test_a_fade_has_no_step_in_it(restore):
    light = np.array([1, *np.geomspace(1 / 4, 1 / 24, 11), 1, 1, 1])[:, None, None]
    sharp = 3e4 * bell((32, 32), 0.8)
    movie = 100 + light * blurred(sharp, PSF, 0) + np.random.default_rng(0).normal(0, 1, (32, 32))
    peaks = ((restore(movie, axes="TYX") - 100) / light).max((1, 2))[1:-3]
    assert np.abs(np.diff(peaks)).max() < 0.12 * peaks.mean()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">u2", "f2", ">f4", "f8"])
def test_storage_makes_no_difference(restore, dtype):
    levels = (IMAGE / 2).round()
    image = np.asfortranarray(levels.astype(dtype).repeat(2, 1))[:, ::2]
    image.flags.writeable = False
    np.testing.assert_allclose(restore(image), restore(levels.astype("f4")), atol=1e-3)


def test_the_input_is_untouched_and_never_shared(restore):
    for image in (IMAGE.astype(np.float32), np.ones((9, 9), np.float32)):
        copy = image.copy()
        assert not np.shares_memory(restore(image), image)
        np.testing.assert_array_equal(image, copy)


def test_a_bright_peak_rises_past_its_type(restore):
    assert restore((60000 * spot((41, 41), 2.2)).astype(np.uint16)).max() > 65535


def test_negative_values_are_kept(restore, floor_db):
    image = (IMAGE - 120) / 20
    assert gain_db(restore(image), image, (SCENE - 120) / 20) > floor_db(
        fast=5.7, delad=7.2, rl=2.3
    )


def test_blank_frames_come_back_as_they_were(restore):
    movie = np.stack([np.zeros_like(IMAGE), IMAGE, np.full_like(IMAGE, 5)])
    result = restore(movie, axes="TYX")
    np.testing.assert_array_equal(result[::2], movie[::2])
    np.testing.assert_allclose(result[1], restore(IMAGE), atol=1e-3)


def test_nan_and_infinite_pixels_are_unobserved(restore):
    image = IMAGE.copy()
    image[10, 10], image[30, 41], image[50, 5] = np.nan, np.inf, -np.inf
    assert rms(restore(image), restore(IMAGE)) < 0.5


def test_saturated_pixels_do_not_ring(restore):
    scene = np.full((64, 64), 30.0)
    scene[28:35, 28:35] = 900
    result = restore(np.minimum(blurred(scene, PSF), 255))
    assert result.max() > 500
    assert rms(result[:22], 30) < 2 and result.min() > -1


def test_colour_goes_through_luma(restore, floor_db):
    grey = restore(IMAGE)
    as_rgb = restore(np.dstack([IMAGE] * 3))
    np.testing.assert_allclose(as_rgb, np.dstack([grey] * 3), atol=1e-3)
    alpha = np.linspace(0, 255, IMAGE.size).reshape(IMAGE.shape)
    tinted = restore(np.dstack([IMAGE + 10, IMAGE, IMAGE - 5, alpha]))
    np.testing.assert_allclose(tinted[..., 3], alpha, atol=1e-3)
    np.testing.assert_allclose(tinted[..., 0] - tinted[..., 2], 15, atol=1e-3)
    assert gain_db(tinted[..., 1], IMAGE, SCENE) > floor_db(fast=5.7, delad=7.2, rl=2.3)


def test_axes_in_any_order_give_the_same_result(restore):
    psf = bell((5, 7, 7), 1)
    volumes = np.stack([blurred(blocks((10, 24, 26), seed), psf, seed=seed) for seed in (0, 1)])
    expected = np.stack([restore(volume, psf) for volume in volumes])
    np.testing.assert_allclose(restore(volumes, psf, axes="CZYX"), expected, atol=1e-3)
    moved = restore(volumes.transpose(1, 0, 3, 2), psf, axes="ZCXY")
    np.testing.assert_allclose(moved.transpose(1, 0, 3, 2), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (30, 1), (2, 2), (3, 5, 5), (1, 1, 20, 20)])
def test_tiny_images_give_a_finite_result(restore, shape):
    result = restore(np.random.default_rng(0).random(shape))
    assert result.shape == shape and np.isfinite(result).all()


@pytest.mark.parametrize(
    ("image", "psf", "settings", "cause"),
    [
        (np.zeros((0, 5)), PSF, {}, "at least a pixel"),
        (IMAGE + 0j, PSF, {}, "real numbers"),
        (np.array([["a"]]), PSF, {}, "real numbers"),
        (IMAGE, IMAGE, {}, "image itself"),
        (IMAGE, bell((5, 5, 5), 1), {}, "not a volume"),
        (np.ones((8, 20, 20)), None, {}, "3D PSF"),
        (IMAGE, PSF, {"axes": "TYX"}, "one letter for each"),
        (IMAGE, PSF, {"axes": "YY"}, "one Y and one X"),
        (IMAGE, PSF, {"strenght": 2}, "Did you mean strength"),
        (IMAGE, PSF, {"strength": -1}, "strength"),
        (IMAGE, PSF, {"method": "magic"}, "method"),
        (IMAGE, None, {"preset": "widefield", "na": 1.2}, "pixel_um"),
        (np.broadcast_to(0, (10**6, 10**6)), PSF, {}, "limit"),
        ("nowhere.tif", PSF, {}, "no file"),
    ],
)
def test_bad_input_is_refused_with_its_cause(image, psf, settings, cause):
    with pytest.raises(InputError, match=cause):
        deconvolve(image, psf, **settings)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (30, 30), (64, 64, 3), (200, 25)])
@pytest.mark.parametrize("noise", [0, 3])
def test_blind_deconvolution_leaves_flat_and_noisy_images_alone(shape, noise):
    image = np.random.default_rng(0).normal(100, noise, shape).astype(np.float32)
    result = deconvolve(image)
    np.testing.assert_array_equal(result.image, image)
    assert "No blur was found" in result.notes[-1]


def test_no_picture_of_a_blind_run_is_worse_than_its_input():
    scene = blocks((160, 160))
    image = blurred(scene, np.eye(9) / 9)
    steps = (step for step in iterate(image) if step.phase == "Blind HS" and step.snapshot)
    gains = [gain_db(step.snapshot().image, image, scene) for step in steps]
    assert len(gains) > 1 and min(gains) > 5.7


@pytest.mark.parametrize(("method", "least_gain"), [("hs", 17.4), ("delad", 22.1)])
def test_blind_deconvolution_copes_with_colour_and_nan(method, least_gain):
    scene = blocks((160, 160))
    grey = blurred(scene, np.eye(7) / 7)
    image = np.dstack([grey + 9, grey, grey - 9])
    image[50, 60] = np.nan
    result = deconvolve(image, method=method)
    assert gain_db(result.image[..., 1], grey, scene) > least_gain
    assert len(result.stages) == 3 * (method == "delad")

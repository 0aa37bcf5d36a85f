"""The camera is read back from frames simulated with a known one."""

import numpy as np
import pytest
from scipy import ndimage
from simulated import bell, blocks, blurred

from napari_delad.model.noise import measure_camera, photon_limited
from napari_delad.psf.measure import measure_core

PSF = bell((11, 11), 1.5)


def photons(shape=(256, 256), background=0.0):
    rng = np.random.default_rng(0)
    spots = 3e4 * (rng.random(shape) < 4e-4)
    return ndimage.gaussian_filter(spots, 3) + background


def exposed(light, gain=1.0, offset=100.0, read_noise=2.0):
    rng = np.random.default_rng(1)
    return gain * rng.poisson(light) + rng.normal(offset, read_noise, light.shape)


@pytest.mark.parametrize("gain", [0.5, 4])
def test_gain_offset_and_read_noise_are_recovered(gain):
    camera = measure_camera([exposed(photons(), gain, read_noise=2 * gain)], PSF, 0, None)
    assert photon_limited(camera)
    assert camera.gain == pytest.approx(gain, rel=0.15)
    assert camera.offset == pytest.approx(100, abs=gain)
    assert camera.pedestal == pytest.approx(4 * gain, rel=0.3)


def test_the_offset_is_found_under_haze_that_leaves_nothing_dark():
    haze = np.linspace(100, 1000, 256) * np.ones((24, 256, 1))
    camera = measure_camera([exposed(haze, offset=500)], bell((5, 7, 7), 1), 0, None)
    assert camera.offset == pytest.approx(500, abs=25)


def test_an_even_background_counts_as_offset():
    camera = measure_camera([exposed(photons(background=50))], PSF, 0, None)
    assert camera.offset == pytest.approx(150, abs=4)


def test_a_given_offset_is_kept():
    assert measure_camera([exposed(photons())], PSF, 0, 90).offset == 90


def test_even_noise_is_not_taken_for_photons():
    camera = measure_camera([blurred(blocks((256, 256)), PSF, noise=3)], PSF, 0, None)
    assert not photon_limited(camera)
    assert camera.noise == pytest.approx(3, rel=0.1)


def test_an_inverted_frame_is_not_photon_limited():
    assert not photon_limited(measure_camera([2000 - exposed(photons())], PSF, 2000, None))


@pytest.mark.parametrize("frame", [np.zeros((20, 20)), np.eye(30), np.ones((1, 1))])
def test_frames_without_noise_give_a_usable_camera(frame):
    camera = measure_camera([frame], PSF, 0, None)
    assert camera.offset <= frame.min()
    assert min(camera.pedestal, camera.noise, camera.light, camera.peak) > 0


def test_the_core_of_a_gaussian_and_of_a_point():
    core = measure_core(bell((31, 31), 2), (64, 64))
    np.testing.assert_allclose(core.widths, 2 * np.sqrt(2 * np.pi), rtol=1e-3)
    assert core.halvings == (2, 2) and 0.4 < core.contrast < 0.7
    assert measure_core(np.ones((1, 1)), (64, 64)).contrast == 1

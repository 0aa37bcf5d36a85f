import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from simulated import bell, blocks, blurred, gain_db

from napari_delad import deconvolve, simulate_psf
from napari_delad.model.noise import measure_noise
from napari_delad.model.spectrum import Periodogram

SCENE = blocks((160, 160))


@given(st.floats(0.002, 0.05), st.floats(1, 3), st.integers(0, 99))
def test_the_noise_is_measured_within_a_tenth(noise, sigma, seed):
    psf = bell((21, 21), sigma)
    statistics = measure_noise(Periodogram([blurred(SCENE / 255, psf, noise, seed)]), psf)
    assert statistics.noise == pytest.approx(noise, rel=0.1)
    assert statistics.misfit < noise / 2


def test_a_wrong_psf_shows_as_misfit():
    image = blurred(SCENE / 255, np.eye(5) / 5, 0.002)
    statistics = measure_noise(Periodogram([image]), simulate_psf("defocus", radius_px=6))
    assert statistics.misfit > statistics.noise


def test_noise_that_jpeg_has_smeared_is_not_taken_for_detail():
    psf, packed = simulate_psf("edof", radius_px=10), io.BytesIO()
    Image.fromarray(blurred(SCENE, psf, 2).round().astype(np.uint8)).save(
        packed, "JPEG", quality=85
    )
    image = np.asarray(Image.open(packed))
    assert gain_db(deconvolve(image, psf, method="fast").image, image, SCENE) > 7.7

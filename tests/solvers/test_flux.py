"""The gain that keeps each object's light."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_delad.model.operators import Convolution
from napari_delad.solvers.postprocess import local_gain


@given(st.lists(st.integers(1, 30), min_size=2, max_size=3), st.floats(0.2, 5))
def test_an_even_excess_gets_an_even_gain(shape, factor):
    generator = torch.Generator().manual_seed(0)
    psf = torch.rand([3] * len(shape), generator=generator)
    light, blur = torch.rand(shape, generator=generator) + 0.1, Convolution(psf / psf.sum(), shape)
    np.testing.assert_allclose(local_gain(blur, (1 - factor) * light, light), factor, rtol=1e-4)


@given(st.integers(0, 1000), st.sampled_from([2, 3]))
def test_any_scene_clear_of_the_edges_gets_the_observed_flux(seed, ndim):
    rng = np.random.default_rng(seed)
    psf, (scene, observed) = rng.random([3] * ndim), 0.1 + rng.random((2, *[5] * ndim))
    psf, scene, observed = psf / psf.sum(), np.pad(scene, 7), np.pad(observed, 7)
    light, blur = ndimage.convolve(scene, psf), Convolution(torch.tensor(psf), scene.shape)
    gain = local_gain(blur, torch.tensor(light - observed), torch.tensor(light))[blur.window]
    assert (scene * gain.numpy()).sum() == pytest.approx(observed.sum(), rel=1e-4)

"""The gain that keeps each neighbourhood's light."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from napari_delad.engines.flux import local_gain

shapes = st.lists(st.integers(1, 45), min_size=2, max_size=3)


@given(shapes, st.floats(0.2, 1.9))
def test_an_even_excess_gets_an_even_gain(shape, factor):
    light = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.1
    gain = local_gain(light - factor * light, light)
    np.testing.assert_allclose(gain, np.full(shape, factor), rtol=1e-4)


@pytest.mark.parametrize("shape", [(160, 20), (20, 160), (160, 9, 12), (9, 160, 12)])
def test_spots_far_apart_each_get_their_own(shape):
    light, observed = (torch.zeros(shape).movedim(shape.index(160), 0) for _ in range(2))
    light[18:22], light[138:142] = 1.2, 40
    observed[18:22], observed[138:142] = 1, 50
    light, observed = (x.movedim(0, shape.index(160)) for x in (light, observed))
    np.testing.assert_allclose(light * local_gain(light - observed, light), observed, rtol=0.01)

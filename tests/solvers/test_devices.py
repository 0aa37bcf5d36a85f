"""What the engines would ask of a GPU."""

from itertools import islice

import numpy as np
import pytest
import torch
from device_watch import DeviceWatch
from simulated import bell, blocks, blurred

from napari_delad import deconvolve, iterate
from napari_delad.pipeline.psf_search import voted_radius
from napari_delad.samples.plankton import simulate_plankton
from napari_delad.solvers.blind.free_form import annealed_rounds, cartoon_rounds, paper_rounds
from napari_delad.solvers.blind.refine import refined_rounds
from napari_delad.solvers.blind.regions import Regions


def damaged(shape):
    psf = bell([5] * len(shape), 1)
    image = np.minimum(np.random.default_rng(0).poisson(blurred(blocks(shape), psf)), 150.0)
    image.flat[7] = np.nan
    return image, psf


def test_the_watch_sees_waits_and_faults():
    with DeviceWatch() as watch:
        x = torch.ones(3, device="cpu")
        float(x[x > 0].sum()), float(torch.ones(()))
        for fault in (x.double, x.numpy, lambda: x + torch.ones(3)):
            with pytest.raises(AssertionError):
                fault()
    assert watch.transfers == ["__getitem__", "__float__"]


@pytest.mark.parametrize("shape", [(24, 28), (8, 16, 16)])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "fast", "sparsity": 1},
        {"method": "delad", "sparsity": 1, "iterations": 1, "steps": 12},
        {"method": "delad", "schedule": "paper", "sparsity": 1},
        {"method": "rl"},
    ],
)
def test_iterations_never_wait_for_the_device(shape, settings):
    with DeviceWatch() as watch:
        steps = iterate(*damaged(shape), device="cpu", **settings)
        seen = [len(watch.transfers) for _ in islice(steps, 12)]
    assert 0 < seen[5] == seen[11]


@pytest.mark.parametrize(
    "rounds",
    [
        lambda *given: cartoon_rounds(*given, on_background=False),
        lambda *given: cartoon_rounds(*given, on_background=True),
        lambda *given: refined_rounds(*given, 0.01, 1, 8, robust=True),
        paper_rounds,
        lambda *given: annealed_rounds(*given, 0.01),
        lambda *given: refined_rounds(*given, 0.01, 1, 6),
    ],
)
def test_blind_rounds_never_wait_for_the_device(rounds):
    with DeviceWatch() as watch:
        pixels, kernel = (
            torch.tensor(x, dtype=torch.float32, device="cpu")
            for x in (blocks((1, 32, 32)) / 255, bell((5, 5), 1))
        )
        seen = [len(watch.transfers) for _ in rounds(Regions(pixels, pixels.sign()), kernel)]
    assert seen[0] == seen[-1]


def test_an_edof_run_asks_nothing_that_a_device_lacks():
    frame = simulate_plankton(0, 192, 15).image.astype(np.float32)
    with DeviceWatch() as watch:  # the first guess of a radius stays on the host
        recipe = deconvolve(frame, preset="edof", radius_px=15, steps=1, device="cpu").recipe
        list(voted_radius([frame], 15, recipe))
    assert watch.transfers


def test_a_blind_run_asks_nothing_that_a_device_lacks():
    with DeviceWatch() as watch:
        deconvolve(blurred(blocks((64, 64)), bell((9, 9), 2)), psf_size=7, device="cpu")
    assert watch.transfers

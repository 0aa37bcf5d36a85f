import weakref

import dask.array as da
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal
from simulated import bell, blocks, blurred

from napari_delad import InputError, deconvolve, gibson_lanni, iterate
from napari_delad.image import box_shape, whole_box
from napari_delad.io.images import read_image
from napari_delad.pipeline import frames
from napari_delad.pipeline.tiling import Tile, smallest_tile, split
from napari_delad.solvers import methods

PSF = bell((11, 11), 1.5)
LENS = {"na": 1.4, "wavelength_nm": 520, "n_immersion": 1.515}


def crossed(shape=(200, 230)):
    """Boxes, and lines that run through every tile."""
    scene = blocks(shape)
    for step in range(min(shape[-2:])):
        scene[..., step, step] = scene[..., step, -1 - step] = 250
    return np.random.default_rng(0).poisson(blurred(scene, bell([11] * len(shape), 1.5), 0) * 20)


def budget_for(image, method, share):
    copies = methods.METHODS[method].copies[image.ndim - 2]
    return max(4 * image.size * (4 + share * copies) / 1e9, 0.001)


def difference(first, second):
    return np.abs(np.asarray(first) - second).max() / np.ptp(second)


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(0, 40)), min_size=2, max_size=3),
    st.floats(0.02, 1.5),
)
def test_tiles_cover_a_frame_once_with_their_margins_and_within_the_budget(axes, share):
    shape, margins = zip(*axes, strict=True)
    budget = max(share * np.prod(shape), np.prod(smallest_tile(shape, margins)))
    tiles = split(Tile(whole_box(shape), whole_box(shape)), margins, np.prod, budget)
    covered = np.zeros(shape, np.uint8)
    for core, outer in tiles:
        covered[core] += 1
        for kept, seen, margin, n in zip(core, outer, margins, shape, strict=True):
            assert 0 <= seen.start <= max(kept.start - margin, 0)
            assert n >= seen.stop >= min(kept.stop + margin, n)
    assert (covered == 1).all()
    (size,) = {box_shape(tile.outer) for tile in tiles}
    assert np.prod(size) <= budget


@pytest.mark.parametrize("method", ["fast", "delad", "rl"])
@pytest.mark.parametrize("shape", [(200, 230), (12, 130, 140)])
def test_tiles_leave_no_seam(method, shape):
    image, psf = crossed(shape), bell([11] * len(shape), 1.5)
    share = 0.6 if len(shape) == 2 else 2.2
    tiled = deconvolve(image, psf, method=method, memory_gb=budget_for(image, method, share))
    assert "tiles" in tiled.notes[-1]
    whole = deconvolve(image, psf, method=method)
    assert difference(tiled.image, whole.image) < 0.005
    assert len(tiled.stages) == len(whole.stages)


def hazy(shape, **optics):
    """Beads, and a bright body whose haze lies across the cuts."""
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(2e5 * (rng.random(shape) < 5e-4), 1)
    scene[tuple(slice(n // 3, 2 * n // 3) for n in shape)] += 2000
    psf = gibson_lanni((23, 63, 63), (0.2, 0.09, 0.09), **LENS, **optics)
    return rng.poisson(signal.fftconvolve(scene, psf, "same").clip(0)), psf


def test_a_widefield_stacks_tiles_match_the_whole():
    image, psf = hazy((12, 32, 200))
    tiled, whole = (deconvolve(image, psf, method="rl", memory_gb=gb) for gb in (0.02, None))
    assert any("tiles" in note for note in tiled.notes)
    assert difference(tiled.image, whole.image) < 0.01


@pytest.mark.parametrize(
    ("shape", "n_sample", "gb"), [((16, 16, 260), 1.34, 0.053), ((150, 16, 16), 1.45, 0.053)]
)
def test_a_blur_by_depth_is_the_same_in_tiles_side_by_side_or_along_z(shape, n_sample, gb):
    image = hazy(shape, n_sample=n_sample, depth_um=2)[0]
    optics = LENS | {
        "pixel_um": 0.09,
        "z_step_um": 0.2,
        "n_sample": n_sample,
        "aberrations": "none",
    }
    tiled, whole = (deconvolve(image, axes="ZYX", memory_gb=m, **optics) for m in (gb, None))
    assert all(any(words in note for note in tiled.notes) for words in ("tiles", "blended"))
    assert difference(tiled.image, whole.image) < 0.01


def test_blind_deconvolution_tiles_with_one_psf():
    image = crossed()
    tiled, whole = (deconvolve(image, psf_size=13, memory_gb=gb) for gb in (0.007, None))
    assert "tiles" in tiled.notes[-1]
    np.testing.assert_array_equal(tiled.psf, whole.psf)
    assert difference(tiled.image, whole.image) < 0.005


@pytest.mark.parametrize("background", ["none", "wavelet"])
def test_a_frame_too_large_to_hold_is_only_read_in_parts(monkeypatch, tmp_path, background):
    image = crossed((300, 330)) * np.linspace(0.7, 1, 330)
    image[5, 7] = np.nan
    settings = {"method": "fast", "refinement": 0, "background": background, "objects": "bright"}
    held = deconvolve(image, PSF, **settings).image
    monkeypatch.setattr(frames, "IN_MEMORY_PIXELS", 2**16)
    whole = deconvolve(image, PSF, **settings).image
    reads = []

    class Watched:
        shape, dtype, __array__ = image.shape, image.dtype, None

        def __getitem__(self, box):
            reads.append(image[box].size)
            return image[box]

    result = deconvolve(Watched(), PSF, memory_gb=0.008, out=tmp_path / "r.zarr", **settings)
    assert max(reads) <= 2**16
    assert difference(result.image, whole) < 0.005
    assert np.std(whole - held) < 0.005 * np.ptp(held)
    assert read_image(tmp_path / "r.zarr").header.recipe == result.recipe
    assert [path.name for path in tmp_path.iterdir()] == ["r.zarr"]


@pytest.mark.parametrize("lazy", [da.from_array, zarr.array])
def test_lazy_arrays_in_any_axis_order_give_the_same(tmp_path, lazy):
    image = np.stack([crossed((60, 70)), np.zeros((60, 70))], axis=1).astype(">u2")
    expected = deconvolve(image, PSF, method="fast", axes="YCX").image
    for out in (None, tmp_path / "r.zarr"):
        result = deconvolve(lazy(image), PSF, method="fast", axes="YCX", out=out)
        np.testing.assert_array_equal(result.image, expected)
    with pytest.raises(InputError, match="already exists"):
        deconvolve(image, PSF, axes="YCX", out=out)


def test_the_result_fills_in_tile_by_tile():
    image = crossed()
    steps = iterate(image, PSF, method="fast", memory_gb=0.005)
    untouched = [np.mean(step.snapshot().image == image) for step in steps if step.filled]
    assert len(untouched) >= 4 and untouched == sorted(untouched, reverse=True)
    assert untouched[0] > 0.5 and untouched[-1] < 0.01


def test_a_tiles_buffers_are_gone_before_the_next_is_begun(monkeypatch):
    engine, earlier, alive = methods.METHODS["fast"], weakref.WeakSet(), []

    def watched(problem, recipe):
        alive.append(len(earlier))
        earlier.add(problem.observed)
        return engine.restore(problem, recipe)

    monkeypatch.setitem(methods.METHODS, "fast", engine._replace(restore=watched))
    deconvolve(crossed(), PSF, method="fast", memory_gb=0.005)
    assert len(alive) >= 4 and not any(alive)


@pytest.mark.parametrize("most", [150**2, 0])
def test_running_out_of_memory_leads_to_smaller_tiles(monkeypatch, most):
    image, engine = crossed(), methods.METHODS["fast"]
    whole = deconvolve(image, PSF, method="fast").image

    def cramped(problem, recipe):
        for done, step in enumerate(engine.restore(problem, recipe)):
            if done == 2 and problem.observed.numel() > most:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            yield step

    monkeypatch.setitem(methods.METHODS, "fast", engine._replace(restore=cramped))
    if most:
        assert difference(deconvolve(image, PSF, method="fast").image, whole) < 0.005
    else:
        with pytest.raises(InputError, match="memory ran out"):
            deconvolve(image, PSF, method="fast")


def test_a_budget_that_no_tile_fits_is_refused_with_what_would_do():
    with pytest.raises(InputError, match=r"needs 0\.\d\d GB even in tiles"):
        deconvolve(crossed(), bell((101, 101), 15), memory_gb=0.002)


def test_images_past_the_limits_are_refused_unread():
    with pytest.raises(InputError, match="out="):
        deconvolve(da.zeros((2**16, 2**16), chunks=2**15), PSF)
    with pytest.raises(InputError, match="limit"):
        deconvolve(da.zeros((2**20, 2**20), chunks=2**19), PSF, out="never.zarr")

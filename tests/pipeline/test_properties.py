"""What holds for any shape, type, scale and PSF, and what is refused before it costs anything."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from simulated import blocks, blurred, rms

from napari_delad import deconvolve

TYPES = ["uint8", "int16", ">u2", "float16", "float32", "float64"]


@st.composite
def images_and_psfs(draw):
    ndim, rng = draw(st.integers(2, 3)), np.random.default_rng(draw(st.integers(0, 99)))
    shape = draw(st.tuples(*[st.integers(5, 40 if ndim == 2 else 14)] * ndim))
    psf = rng.random(draw(st.tuples(*[st.integers(1, 6)] * ndim))) ** 4
    psf[tuple(n // 2 for n in psf.shape)] = 1
    image = np.rint(blurred(blocks(shape), psf / psf.sum(), noise=2))
    return image.astype(draw(st.sampled_from(TYPES))), psf


@settings(max_examples=40)
@given(images_and_psfs(), st.sampled_from(["fast", "delad", "rl"]), st.integers(-30, 30))
def test_a_result_is_sound_and_follows_the_scale_of_its_image_alone(pair, method, power):
    image, psf = pair
    before, axes = image.copy(), "ZYX"[-image.ndim :]
    found = deconvolve(image, psf, method=method, axes=axes)
    result, used = found.image, found.psf[(None,) * (image.ndim - found.psf.ndim)]
    assert (result.shape, result.dtype) == (image.shape, np.float32)
    assert result.min() >= -1e-3 and np.isfinite(result).all()
    inner = tuple(slice(k // 2, n - k // 2) for k, n in zip(used.shape, image.shape, strict=True))
    if image[inner].size > 50:
        again = ndimage.convolve(result, used)
        assert rms(again[inner], image[inner]) < 3 + 0.25 * image.std(dtype=float)
    np.testing.assert_array_equal(image, before)
    factor = 2.0**power
    scaled = deconvolve(image.astype(float) * factor, 7 * psf, method=method, axes=axes).image
    assert rms(scaled / factor, result) < 0.002 * result.max()


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is a Linux resource limit")
def test_oversized_input_is_refused_under_a_cap_on_memory_and_processor_time(tmp_path):
    zarr.create_array(tmp_path / "huge.zarr", shape=(2**20, 2**20), dtype="u1")
    zarr.create_array(tmp_path / "wide.zarr", shape=(30_000, 30_000), dtype="f4")
    np.save(tmp_path / "small.npy", blocks())
    with (tmp_path / "claims.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (500_000, 500_000)}
        np.lib.format.write_array_header_1_0(file, header)
    script = """
import resource, sys, psutil, napari_delad.batch.run, zarr
from napari_delad.cli import main
resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + 2**30] * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for words in sys.argv[1:]:
    assert main(["run", "-o", "out.tif", *words.split()])
"""
    runs = [
        "huge.zarr",
        "small.npy --psf wide.zarr",
        "small.npy --psf-model defocus --radius-px 1e5",
        "claims.npy",
    ]
    ended = subprocess.run(
        [sys.executable, "-c", script, *runs], cwd=tmp_path, capture_output=True, text=True
    )
    said = ended.stderr.splitlines()
    assert ended.returncode == 0 and len(said) == 4, ended.stderr
    assert "limit" in said[0] and "4096" in said[1] and "500" in said[2] and "claims.npy" in said[3]
    assert not (tmp_path / "out.tif").exists()

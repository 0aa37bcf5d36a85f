"""An OME-Zarr filled in any order equals one written whole, and survives being cut off."""

import pickle
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import zarr

from napari_delad import InputError
from napari_delad.io import ome_zarr
from napari_delad.io.header import Header
from napari_delad.io.images import read_header, read_image, read_pyramids, write_image
from napari_delad.io.ome_zarr import OmeZarrWriter
from napari_delad.settings.recipe import Recipe

SIZES = {"T": 2, "C": 2, "Z": 5, "Y": 21, "X": 38, "S": 3}


@pytest.fixture(autouse=True)
def small_levels(monkeypatch):
    monkeypatch.setattr(ome_zarr, "COARSEST_SIDE", 10)
    monkeypatch.setattr(ome_zarr, "PLANE_CHUNK", {"Y": 16, "X": 16})
    monkeypatch.setattr(ome_zarr, "VOLUME_CHUNK", {"Z": 4, "Y": 16, "X": 32})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


def image(axes):
    return np.random.default_rng(0).uniform(1, 100, [SIZES[axis] for axis in axes]).astype("f4")


def halved(pixels, axes):
    for axis in map(axes.index, "YX"):
        pairs = np.array_split(pixels, range(2, pixels.shape[axis], 2), axis)
        pixels = np.stack([pair.mean(axis) for pair in pairs], axis)
    return pixels


@pytest.mark.parametrize("axes", ["YX", "XZY", "CYXS", "TYTX"])
def test_boxes_at_any_alignment_make_the_whole_pyramid(path, axes):
    pixels = image(axes)
    writer = OmeZarrWriter(path, pixels.shape, "float32", Header(axes))
    shown = pickle.loads(pickle.dumps(writer.levels))
    cuts = [(slice(n // 2 | 1, None), slice(0, n // 2 | 1)) for n in pixels.shape]
    for box in product(*cuts):
        writer[box] = pixels[box]
    (pyramid,) = read_pyramids(path)
    assert len(shown) == 3
    for level, read in zip(shown, pyramid.levels, strict=True):
        np.testing.assert_allclose(level, pixels, rtol=1e-5)
        np.testing.assert_array_equal(read, level)
        pixels = halved(pixels, axes)


def test_coarse_levels_of_integers_are_rounded_and_lie_on_the_finest(path):
    pixels = np.tile(np.uint8([[255, 255], [255, 254]]), (10, 10))
    write_image(pixels, path, Header("YX", pixel_um=0.5, origin=(0, 1, 2)))
    group = zarr.open_group(path, mode="r")
    np.testing.assert_array_equal(group["1"], np.full((10, 10), 255, np.uint8), strict=True)
    scale, shift = group.attrs["ome"]["multiscales"][0]["datasets"][1]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([1, 1], [1.25, 2.25])


def test_a_full_disk_spares_earlier_boxes_and_the_writer_goes_on(path, monkeypatch):
    pixels, header = image("CYX"), Header("CYX", channel_names=("a", "b"))
    pixels[0, 0, :2], pixels[1, 0, 0] = (np.nan, 500), -3
    writer = OmeZarrWriter(path, pixels.shape, pixels.dtype, header)
    writer[:, :7] = pixels[:, :7]

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"a\.zarr.*No space"):
        patch.setattr(Path, "replace", full)
        writer[:, 7:] = pixels[:, 7:]
    scrap = path / "0/c/0/0/0.abc.partial"
    scrap.write_bytes(b"left by a kill")

    writer = OmeZarrWriter.reopen(path)
    np.testing.assert_array_equal(writer.levels[0][:, :7], pixels[:, :7])
    assert not np.any(writer.levels[0][:, 7:]) and not scrap.exists()
    writer[:, 7:] = pixels[:, 7:]
    assert read_header(path) == header
    writer.describe(final := replace(header, stamp="done", recipe=Recipe(), pixel_um=0.1))
    np.testing.assert_array_equal(read_image(path).pixels, pixels)
    assert read_header(path) == final
    first, second = zarr.open_group(path, mode="r").attrs["ome"]["omero"]["channels"]
    assert (first["window"]["max"], second["window"]["min"]) == (500, -3)


def test_a_writer_replaces_nothing_and_reopens_only_its_own(path):
    zarr.create_group(path)
    with pytest.raises(InputError, match="already exists"):
        OmeZarrWriter(path, (4, 4), "uint8", Header())
    with pytest.raises(InputError, match="not a result"):
        OmeZarrWriter.reopen(path)
    with pytest.raises(InputError, match="missing"):
        OmeZarrWriter.reopen(path.with_name("missing.zarr"))
    assert list(path.parent.iterdir()) == [path]


def test_axes_of_length_one_stay_in_the_levels_and_floats_are_not_cut_to_integers(path):
    writer = OmeZarrWriter(path, (1, 1, 30), "uint8", Header("ZYX"))
    assert [level.shape for level in writer.levels] == [(1, 1, 30), (1, 1, 15), (1, 1, 8)]
    with pytest.raises(TypeError, match="rounded"):
        writer[:, :, :] = np.full((1, 1, 30), 300.5)


def test_wider_integers_never_wrap_around(path):
    writer = OmeZarrWriter(path, (2, 2), "uint8", Header())
    writer[:] = np.uint16(255)
    with pytest.raises(InputError, match="0 to 255"):
        writer[:] = np.uint16(300)
    np.testing.assert_array_equal(writer.levels[0], 255)

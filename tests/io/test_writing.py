"""What is written comes back, other readers understand it, and a failure leaves nothing."""

import os
from dataclasses import replace
from pathlib import Path

import dask.array
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from napari_delad import InputError
from napari_delad.io import lazy as blocks
from napari_delad.io import ome_zarr
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import open_image, read_header, read_image, write_image
from napari_delad.settings.recipe import Recipe

SIZES = {"T": 5, "C": 2, "Z": 3, "Y": 8, "X": 9, "S": 3}
HEADER = Header(
    axes="CZYX",
    pixel_um=0.0645,
    z_step_um=0.2,
    na=1.4,
    n_immersion=1.518,
    channel_names=('<b>Hoechst</b> & "é"', "=GFP &amp; 緑"),
    wavelengths_nm=(None, 520.5),
    confocal=True,
    recipe=Recipe().changed(strength=2.0),
    time_step_s=1.5,
    stamp="a1 <é>",
    origin=(1.0, -2.0, 3.5),
)


def image(axes, dtype="float32"):
    shape = [SIZES[axis] for axis in axes]
    return np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)


@pytest.fixture(params=[".ome.tif", ".zarr"])
def path(request, tmp_path):
    return tmp_path / f"= cellule é{request.param}"


@pytest.mark.parametrize(
    "axes", ["YX", "ZYX", "CYX", "ZCYX", "CTZYX", "YXS", "CZYXS", "YXC", "XYZ", "TTCYX", "SYX"]
)
def test_pixels_and_header_come_back(path, axes):
    header = replace(HEADER, axes=axes)
    if "C" not in axes:
        header = replace(header, channel_names=("DAPI",), wavelengths_nm=(450.0,))
    write_image(image(axes), path, header)
    read = read_image(path)
    np.testing.assert_array_equal(read.pixels, image(axes), strict=True)
    assert read.header == header


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", ">u2", "int64", "float16", "float64"])
def test_dtype_is_kept_and_unknown_axes_stay_unknown(path, dtype):
    write_image(image("ZYX", dtype), path, Header())
    pixels, header = read_image(path)
    np.testing.assert_array_equal(pixels, image("ZYX", dtype))
    assert (pixels.dtype.name, header) == (np.dtype(dtype).name, Header())


@pytest.mark.parametrize(
    ("axes", "shape", "left"),
    [("TZYX", (1, 3, 8, 9), "ZYX"), ("ZYX", (5, 8, 1), "ZYX"), ("YX", (1, 1), "YX")],
)
def test_only_rows_and_columns_survive_a_length_of_one(path, axes, shape, left):
    write_image(np.ones(shape, np.uint8), path, Header(axes))
    pixels, header = read_image(path)
    assert (pixels.shape, header.axes) == (shape[-len(left) :], left)


def test_a_recipe_of_megabytes_comes_back(path):
    psf = np.random.default_rng(0).random((63, 95, 95))
    header = Header("YX", recipe=Recipe().changed(psf_pixels=psf))
    write_image(image("YX"), path, header)
    assert read_header(path) == header


@pytest.mark.parametrize("axes", ["ZCYX", "YXC", "ZYX"])
def test_other_readers_see_a_grey_calibrated_ome_tiff(tmp_path, axes):
    write_image(image(axes), tmp_path / "a.tif", replace(HEADER, axes=axes))
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        assert tiff.series[0].axes == read_header(tmp_path / "a.tif").axes
        stated = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (stated["PhysicalSizeX"], stated["PhysicalSizeXUnit"]) == (0.0645, "µm")


def test_other_readers_see_ome_zarr_in_the_standard_order(tmp_path):
    write_image(image("ZCYX"), tmp_path / "a.zarr", replace(HEADER, axes="ZCYX"))
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    (pyramid,) = group.attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in pyramid["axes"]] == list("czyx")
    scale = pyramid["datasets"][0]["coordinateTransformations"][0]["scale"]
    assert scale == [1, 0.2, 0.0645, 0.0645]
    np.testing.assert_array_equal(group["0"], image("ZCYX").swapaxes(0, 1))


def test_a_recipe_from_a_later_release_does_not_hide_the_pixels(tmp_path, caplog):
    path = tmp_path / "a.tif"
    write_image(image("CZYX"), path, HEADER)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("version = 3", "version = 99"))
    assert read_image(path).header == replace(HEADER, recipe=None)
    assert "version 99" in caplog.text


def test_nothing_is_overwritten_unasked(path):
    write_image(image("YX"), path, Header())
    with pytest.raises(InputError, match="already exists"):
        write_image(image("ZYX"), path, Header())
    assert read_image(path).pixels.ndim == 2
    write_image(image("ZYX"), path, Header(), overwrite=True)
    assert read_image(path).pixels.ndim == 3
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_of_other_files_is_never_replaced(path):
    path.mkdir()
    (path / "notes.txt").touch()
    with pytest.raises(InputError, match="folder of other files"):
        write_image(image("YX"), path, Header(), overwrite=True)
    assert (path / "notes.txt").exists()


def test_a_failed_write_leaves_the_old_image_and_no_scraps(path):
    write_image(image("YX"), path, Header())
    with pytest.raises(InputError, match="No space"), atomic_write(path, True) as scratch:
        scratch.mkdir()
        (scratch / "chunk").touch()
        raise OSError(28, "No space left on device")
    np.testing.assert_array_equal(read_image(path).pixels, image("YX"))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("a.jpg", "YX", "must end in"),
        ("a.png", "YX", "not float32"),
        ("missing/a.tif", "YX", "could not be written"),
        ("missing/a.zarr", "YX", "could not be written"),
        ("a.tif", "ZYX", "names 3 axes"),
        ("a.zarr", "XX", "one Y and one X"),
    ],
)
def test_bad_requests_are_refused(tmp_path, name, axes, message):
    with pytest.raises(InputError, match=message):
        write_image(image("YX"), tmp_path / name, Header(axes))
    assert not list(tmp_path.iterdir())


class Metered:
    """A lazy array that notes the size of each read."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.reads = values, values.shape, values.dtype, []

    def __getitem__(self, box):
        self.reads.append(self.values[box].nbytes)
        return self.values[box]


@pytest.mark.parametrize("axes", ["ZYX", "YXS", "XCY"])
def test_a_lazy_image_is_read_once_and_in_blocks(path, monkeypatch, axes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
    monkeypatch.setattr(ome_zarr, "PLANE_CHUNK", {"Y": 4, "X": 8})
    monkeypatch.setattr(ome_zarr, "VOLUME_CHUNK", {"Z": 2, "Y": 4, "X": 4})
    lazy = Metered(image(axes))
    write_image(lazy, path, Header(axes))
    np.testing.assert_array_equal(read_image(path).pixels, lazy.values)
    assert max(lazy.reads) <= 200 and sum(lazy.reads) == lazy.values.nbytes


def test_dask_zarr_and_opened_files_are_written(path, tmp_path):
    pixels = image("ZYX")
    np.save(tmp_path / "a.npy", pixels)
    stored = zarr.create_array(tmp_path / "source.zarr", data=pixels, chunks=(2, 3, 4))
    for lazy in (dask.array.from_zarr(stored), stored, open_image(tmp_path / "a.npy").pixels):
        write_image(lazy, path, Header(), overwrite=True)
        np.testing.assert_array_equal(read_image(path).pixels, pixels)


def test_a_large_tiff_is_a_bigtiff(tmp_path, monkeypatch):
    for name, limit in [("small.tif", 10**5), ("big.tif", 10**3)]:
        monkeypatch.setattr("napari_delad.io.tiff.LARGEST_CLASSIC_FILE", limit)
        write_image(image("CZYX"), tmp_path / name, HEADER)
        with tifffile.TiffFile(tmp_path / name) as tiff:
            assert tiff.is_bigtiff == (name == "big.tif")
            np.testing.assert_array_equal(tiff.asarray(), image("CZYX"))


def test_a_full_disk_names_the_output_and_leaves_nothing(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(InputError, match=f"{path.name} could not be written: No space"):
        write_image(image("CZYX"), path, HEADER)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2"])
@pytest.mark.parametrize("axes", ["YX", "YXS", "SXY"])
def test_a_png_carries_the_header(tmp_path, axes, dtype):
    header = replace(HEADER, axes=axes, channel_names=("緑",), wavelengths_nm=None)
    write_image(image(axes, dtype), tmp_path / "a.png", header)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").pixels, image(axes, dtype))
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.size == (9, 8)
        picture.verify()
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:-40])
    assert read_header(tmp_path / "a.png") == header


def test_a_stack_is_no_png(tmp_path):
    with pytest.raises(InputError, match="one plane, not 3"):
        write_image(image("ZYX", "uint8"), tmp_path / "a.png", Header())


@pytest.mark.skipif(np.longdouble().itemsize == 8, reason="there is no wider float here")
@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_floats_that_could_not_be_read_back_are_not_written(tmp_path, name):
    with pytest.raises(InputError, match="float64"):
        write_image(np.ones((4, 4), np.longdouble), tmp_path / name, Header())
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_replacing_a_link_to_a_zarr_leaves_its_target_and_no_scrap(tmp_path):
    real, link = tmp_path / "real.zarr", tmp_path / "link.zarr"
    write_image(np.ones((4, 4)), real, Header())
    link.symlink_to(real)
    write_image(np.zeros((4, 4)), link, Header(), overwrite=True)
    assert read_image(real).pixels.all() and not read_image(link).pixels.any()
    assert set(tmp_path.iterdir()) == {real, link}


@pytest.mark.parametrize("name", ["a.tif", "a.zarr", "a.png"])
def test_a_psf_path_that_is_not_utf8_does_not_cost_the_result(tmp_path, name):
    recipe = Recipe().changed(psf_file="caf\udce9.tif", strength=2)
    write_image(np.ones((4, 4), np.uint8), tmp_path / name, Header(recipe=recipe))
    assert read_header(tmp_path / name).recipe.strength == 2

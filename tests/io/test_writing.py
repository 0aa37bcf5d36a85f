"""What is written comes back, other readers understand it, and a failure leaves nothing."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr

from napari_delad import InputError
from napari_delad.io.files import written_whole
from napari_delad.io.header import Header
from napari_delad.io.images import read_header, read_image, write_image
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
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("version = 1", "version = 99"))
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
    with pytest.raises(InputError, match="No space"), written_whole(path, True) as scratch:
        scratch.mkdir()
        (scratch / "chunk").touch()
        raise OSError(28, "No space left on device")
    np.testing.assert_array_equal(read_image(path).pixels, image("YX"))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("a.png", "YX", "must end in"),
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

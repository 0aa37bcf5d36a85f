"""Files as other programs write them: what is read, what is not invented, and what is refused."""

import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from napari_delad import InputError
from napari_delad.io.header import Header
from napari_delad.io.images import read_header, read_image, read_pyramids, series_names
from napari_delad.io.series import axis_roles

STACK = np.random.default_rng(0).integers(0, 60000, (5, 2, 16, 24), np.uint16)
PLANE = STACK[0, 0]


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "cells.tif"


def test_ome_units_are_converted(tif):
    metadata = {
        "axes": "ZCYX",
        **{f"PhysicalSize{axis}": 65 for axis in "XY"},
        **{f"PhysicalSize{axis}Unit": "nm" for axis in "XY"},
        "PhysicalSizeZ": 0.3,
        "Channel": {
            "Name": ["DAPI", "GFP"],
            "EmissionWavelength": [0.45, 0.5],
            "EmissionWavelengthUnit": ["µm", "µm"],
            "AcquisitionMode": ["SpinningDiskConfocal"] * 2,
        },
    }
    tifffile.imwrite(tif, STACK, ome=True, metadata=metadata)
    pixels, header = read_image(tif)
    np.testing.assert_array_equal(pixels, STACK)
    stated = Header("ZCYX", 0.065, 0.3, None, None, ("DAPI", "GFP"), (450, 500), True)
    assert header == stated.with_modes(["spinning-disk"] * 2)


@pytest.mark.parametrize(
    ("options", "pixel_um"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (1, 1), "resolutionunit": "centimeter"}, None),
        ({"resolution": (10, 10), "resolutionunit": "none"}, None),
        ({"resolution": (1e5, 1e5), "resolutionunit": "centimeter"}, 0.1),
        ({"imagej": True, "resolution": (10, 10)}, None),
        ({"imagej": True, "resolution": (10, 10), "metadata": {"unit": "pixel"}}, None),
        ({"imagej": True, "resolution": (72, 72), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True, "resolution": (10, 10), "metadata": {"unit": "\\u00B5m"}}, 0.1),
        ({"imagej": True, "resolution": (1, 1), "metadata": {"unit": "microns"}}, 1),
        ({"ome": True, "metadata": {"PhysicalSizeX": 1, "PhysicalSizeY": 1}}, None),
    ],
)
def test_a_pixel_size_is_never_invented(tif, options, pixel_um):
    tifffile.imwrite(tif, PLANE, **options)
    assert read_header(tif).pixel_um == pytest.approx(pixel_um)


def test_oblong_pixels_do_not_pass_as_square(tif):
    tifffile.imwrite(tif, PLANE, imagej=True, resolution=(10, 5), metadata={"unit": "um"})
    assert read_header(tif) == Header("YX", oblong_pixel_um=(0.2, 0.1))


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_three_unnamed_planes_have_no_axes(tif, photometric):
    planar = "separate" if photometric == "rgb" else None
    tifffile.imwrite(tif, STACK[:3, 0], photometric=photometric, planarconfig=planar)
    pixels, header = read_image(tif)
    assert (pixels.shape, header.axes) == ((3, 16, 24), None)


def test_axes_of_length_one_are_dropped_from_the_image_but_not_from_the_tiff_header(tif):
    tifffile.imwrite(tif, STACK[:, :1], metadata={"axes": "ZCYX"})
    pixels, header = read_image(tif)
    assert (pixels.shape, header.axes) == ((5, 16, 24), "ZYX")
    assert len(read_header(tif).axes) == tifffile.imread(tif).ndim == 4


def test_other_axes_become_channels_or_time():
    assert axis_roles("PEYX", (2, 9, 8, 8), spectral="E") == "TCYX"
    assert axis_roles("ECYX", (9, 2, 8, 8), spectral="E") == "TCYX"
    assert axis_roles("YXS", (8, 8, 2)) == "YXC"


def test_each_series_has_its_own_header(tif):
    with tifffile.TiffWriter(tif, ome=True) as writer:
        for name, size in [("wide", 0.5), ("close", 0.1)]:
            sizes = {"PhysicalSizeX": size, "PhysicalSizeY": size}
            writer.write(PLANE * size, metadata={"Name": name, **sizes})
    assert series_names(tif) == ["wide", "close"]
    pixels, header = read_image(tif, 1)
    np.testing.assert_array_equal(pixels, PLANE * 0.1)
    assert header.pixel_um == 0.1
    with pytest.raises(InputError, match="0 to 1"):
        read_image(tif, 2)


def write_pyramid(group):
    datasets = []
    for level in range(2):
        group.create_array(str(level), data=STACK[None, :, 0, :: 2**level, :: 2**level])
        moves = [
            {"type": "scale", "scale": [1, 150, 50 * 2**level, 50 * 2**level]},
            {"type": "translation", "translation": [0, 0, 500, 1000]},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": moves})
    space = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    group.attrs["multiscales"] = [
        {
            "version": "0.4",
            "axes": [{"name": "c", "type": "channel"}, *space],
            "datasets": datasets,
            "coordinateTransformations": [{"type": "scale", "scale": [1, 2, 2, 2]}],
        }
    ]
    group.attrs["omero"] = {"channels": [{"label": "GFP"}]}


@pytest.mark.parametrize("inside", ["", "A/1/0"])
def test_ome_zarr_pyramid(tmp_path, inside):
    path = tmp_path / "cells.zarr"
    root = zarr.create_group(path, zarr_format=2)
    write_pyramid(root.create_group(inside) if inside else root)
    pixels, header = read_image(path)
    np.testing.assert_array_equal(pixels, STACK[:, 0])
    assert header == Header("ZYX", 0.1, 0.3, channel_names=("GFP",), origin=(0, 1, 2))
    (pyramid,) = read_pyramids(path)
    assert [level.shape for level in pyramid.levels] == [(5, 16, 24), (5, 8, 12)]


def test_ome_zarr_with_coordinate_systems(tmp_path):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    steps = [{"type": "scale", "scale": [2, 2]}, {"type": "translation", "translation": [3, 4]}]
    move = {"type": "sequence", "transformations": steps, "output": {"name": "intrinsic"}}
    pyramid = {
        "coordinateSystems": [{"name": "intrinsic", "axes": axes}],
        "datasets": [{"path": "0", "coordinateTransformations": [move]}],
    }
    ome = {"version": "0.6", "multiscales": [pyramid]}
    zarr.create_group(tmp_path / "a.zarr", attributes={"ome": ome}).create_array("0", data=PLANE)
    assert read_header(tmp_path / "a.zarr") == Header("YX", 2, origin=(0, 3, 4))


@pytest.mark.parametrize("samples", [(), (3,), (4,)])
def test_png_keeps_sixteen_bits(tmp_path, samples):
    pixels = np.random.default_rng(0).integers(0, 65536, (8, 9, *samples), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    read = read_image(tmp_path / "a.png")
    np.testing.assert_array_equal(read.pixels, pixels)
    assert read.header == Header("YXS"[: pixels.ndim])


def test_grey_with_alpha_becomes_rgba(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.stack([PLANE, PLANE // 2], -1)))
    expected = np.stack([PLANE, PLANE, PLANE, PLANE // 2], -1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").pixels, expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_is_read_with_a_trailer_but_not_cut_short(tmp_path, mode):
    path = tmp_path / "a.jpg"
    Image.fromarray(STACK[:3, 0].T.astype(np.uint8)).convert(mode).save(path)
    with Image.open(path) as picture:
        expected, whole = np.array(picture), path.read_bytes()
    for trailer in (b"", b"camera notes"):
        path.write_bytes(whole + trailer)
        np.testing.assert_allclose(read_image(path).pixels, expected, atol=2)
    path.write_bytes(whole[:-50])
    with pytest.raises(InputError, match=r"a\.jpg"):
        read_image(path)


def test_a_palette_gives_colours_not_indices(tmp_path):
    Image.new("RGB", (9, 8), (255, 0, 0)).convert("P").save(tmp_path / "a.bmp")
    assert read_image(tmp_path / "a.bmp").pixels[0, 0].tolist() == [255, 0, 0]


def test_npy_is_read_but_never_unpickled(tmp_path):
    np.save(tmp_path / "numbers.npy", STACK[:, :1])
    np.testing.assert_array_equal(read_image(tmp_path / "numbers.npy").pixels, STACK[:, 0])
    np.save(tmp_path / "objects.npy", np.array([[{}, {}]] * 2))
    with pytest.raises(InputError, match=r"objects\.npy"):
        read_image(tmp_path / "objects.npy")


@pytest.mark.parametrize("kept", [0, 0.001, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    "options", [{}, {"ome": True}, {"imagej": True}, {"metadata": None, "compression": "zlib"}]
)
def test_a_truncated_tiff_is_refused(tif, options, kept):
    tifffile.imwrite(tif, STACK, **options)
    whole = tif.read_bytes()
    tif.write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(InputError, match=r"cells\.tif"):
        read_image(tif)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.npy", "a.zarr", "a.txt"])
def test_a_file_that_is_no_image_is_named(tmp_path, name):
    (tmp_path / name).write_text("not an image")
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name)


def test_a_claimed_terabyte_is_refused_with_the_limit(tmp_path, tif):
    tifffile.imwrite(tif, PLANE, ome=True)
    claim = tifffile.tiffcomment(tif).replace('SizeZ="1"', 'SizeZ="2000000000"')
    tifffile.tiffcomment(tif, claim)
    zarr.create_array(tmp_path / "a.zarr", shape=(10**6, 10**6), dtype="u1")
    for path in (tif, tmp_path / "a.zarr"):
        with pytest.raises(InputError, match="past the limit"):
            read_image(path)


def test_a_missing_vendor_reader_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, "napari_delad.io.nikon", raising=False)
    (tmp_path / "a.nd2").touch()
    with pytest.raises(InputError, match=r"napari-delad\[formats\]"):
        read_image(tmp_path / "a.nd2")


def test_an_animated_png_is_not_taken_for_its_first_frame(tmp_path):
    first, second = (Image.new("L", (6, 5), level) for level in (0, 50))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="animated"):
        read_image(tmp_path / "a.png")

"""Inputs that break other plugins, where it is the docks' own code that has to get them right."""

import dask.array as da
import numpy as np
import pytest
import zarr
from napari.layers import Image
from qtpy.QtWidgets import QLineEdit
from simulated import bell, blocks, blurred, rms

from napari_delad import deconvolve
from napari_delad.gui import layers
from napari_delad.gui.files import header_of

PSF, PSF_3D = bell((7, 7), 1.2), bell((3, 5, 5), 1)
PLANE, VOLUME = blurred(blocks((32, 36)), PSF), blurred(blocks((6, 20, 24)), PSF_3D)
DAMAGED = np.where(np.eye(32, 36, 30), np.nan, PLANE)
RGBA = np.dstack([PLANE, PLANE * 0.8, PLANE / 2, np.full_like(PLANE, 255)]).astype("u1")
PLACED = {"scale": (0.3, 0.1, 0.1), "translate": (1, -2, 3), "units": "um"}


def restored(user, dock, data, psf, psf_layer=None, **layer):
    user.viewer.layers.clear()
    source = user.viewer.add_image(data, name="=<b>é</b> 1", **layer)
    psf = user.viewer.add_image(psf, name="psf", visible=False, **psf_layer or {})
    dock.state.choose_psf(layer=psf)
    return source, user.run(dock)


@pytest.mark.parametrize(
    ("data", "layer", "axes", "method"),
    [
        (DAMAGED.astype(">f4"), {}, "YX", "rl"),
        (DAMAGED.astype("f2")[:31, ::-1], {}, "YX", "delad"),
        (np.stack([DAMAGED, 0 * PLANE]), {"axis_labels": tuple("tyx")}, "TYX", "hs"),
        (da.from_array((VOLUME * 250).astype("u2")), {}, "ZYX", "delad"),
        (RGBA, {"rgb": True}, "YXS", "fast"),
        (RGBA[..., :3], {"rgb": False}, "YXC", "fast"),
        (VOLUME[..., :3], {"rgb": False}, "ZYX", "fast"),
        (np.stack([VOLUME, 5 * VOLUME], 1), {"axis_labels": tuple("zcyx")}, "ZCYX", "fast"),
        (zarr.array(VOLUME[:3]), {}, "CYX", "fast"),
        ([da.from_array(VOLUME), da.from_array(VOLUME[:, ::2, ::2])], PLACED, "ZYX", "rl"),
    ],
)
def test_each_kind_of_layer_gives_the_apis_result_in_its_place(user, data, layer, axes, method):
    dock, psf = user.open(), PSF_3D if "Z" in axes else PSF
    dock.state.set(method=method)
    source, result = restored(user, dock, data, psf, **layer)
    pixels = np.asarray(layers.full_data(source))
    expected = deconvolve(pixels, psf, axes=axes, method=method).image
    np.testing.assert_array_equal(result.data, expected)
    assert (result.name, result.rgb) == ("=<b>é</b> 1 deconvolved", source.rgb)
    assert (result.units, result.axis_labels) == (source.units, source.axis_labels)
    np.testing.assert_allclose(result.extent.world, source.extent.world)
    if source.ndim > 2:
        box = dock.native.findChild(QLineEdit, "axes")
        assert (box.text() or box.placeholderText()) == axes


@pytest.mark.parametrize(
    ("data", "psf", "method", "said"),
    [
        (VOLUME, PSF_3D, "hs", "cannot be estimated"),
        (PLANE[:1, :1], PSF, "rl", "Done"),
        (0 * VOLUME, PSF_3D, "fast", "Done"),
        (0 * PLANE, PSF, "hs", "Done"),
    ],
)
def test_an_awkward_image_gives_a_result_or_a_cause(user, data, psf, method, said):
    dock = user.open()
    dock.state.set(method=method)
    _, result = restored(user, dock, data, psf)
    assert said in dock.message.value and dock.runs.run_button.enabled
    assert result is None or (result.data.shape == data.shape and np.isfinite(result.data).all())


def test_a_colour_result_looks_like_its_source_on_the_canvas(user):
    dock = user.open()
    dock.state.set(method="fast")
    source, result = restored(user, dock, RGBA, PSF, rgb=True)
    looks = []
    for shown in (source, result):
        source.visible, result.visible = shown is source, shown is result
        looks.append(user.viewer.screenshot(flash=False).mean((0, 1)))
    np.testing.assert_allclose(*looks, atol=3)


def test_a_psf_layer_with_another_pixel_size_is_resampled(user):
    dock, fine = user.open(), bell((13, 13), 2.4)
    dock.state.set(method="fast")
    size = {"scale": (50, 50), "units": "nm"}
    _, result = restored(user, dock, PLANE, fine, size, scale=(0.1, 0.1), units="um")
    assert "resampled" in dock.message.value
    assert rms(result.data, deconvolve(PLANE, PSF, method="fast").image) < 1.5


def test_a_bad_psf_layer_is_refused_with_its_cause(user):
    dock = user.open()
    user.viewer.add_image(VOLUME, scale=(2, 1, 1), units=("s", "um", "um"))
    for psf, cause in [
        (PSF_3D, "axes TYX, is not a volume"),
        (0 * PSF, "no positive value"),
        ([da.zeros((10**5, 10**5), chunks=10**4), da.zeros((9, 9))], "past the limit"),
    ]:
        dock.state.choose_psf(layer=user.viewer.add_image(psf, name="psf", visible=False))
        assert user.run(dock) is None and cause in dock.message.value


@pytest.mark.parametrize(
    ("labels", "units", "axes"),
    [
        ("Time Channel y x", "px px um um", "TCYX"),
        ("z y x c", "um um um px", "ZYXC"),
        ("t z x y", "px px px px", "TZYX"),
        ("a b c d", "ms um um um", "TZYX"),
        ("zone z y x", "px um um um", None),
    ],
)
def test_axes_are_read_from_labels_and_units(labels, units, axes):
    layer = Image(np.ones((2, 2, 5, 5)), axis_labels=labels.split(), units=units.split())
    header = header_of(layer)
    assert (header.axes, header.pixel_um) == (axes, 1 if "um" in units else None)

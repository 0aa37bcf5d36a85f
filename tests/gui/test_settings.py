"""The docks show the resolver's values and warnings, and a saved layer says what it holds."""

import numpy as np
import pytest
import tifffile
from napari.layers._layer_actions import _split_stack
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLineEdit
from simulated import bell, blocks, blurred

from napari_delad import deconvolve
from napari_delad.gui import layers
from napari_delad.gui.channels import parts, whole
from napari_delad.gui.files import saver
from napari_delad.gui.workers import error_message
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

PLANE = blurred(blocks((24, 28)), bell((7, 7), 1.2)).astype("f4")
PAIR = np.stack([PLANE, PLANE[::-1]])
HEADER = Header("CYX", 0.1, None, 1.2, 1.333, wavelengths_nm=(525, 632))


@pytest.fixture
def dock(user):
    dock = user.open()
    dock.state.set(method="fast", iterations=3)
    return dock


def opened(user, path, pixels, header):
    write_image(pixels, path, header)
    return whole(user.viewer.open(path, plugin="napari-delad")[0])


def saved(layer, path):
    saver(layer, path)()
    return read_image(path)


def test_typed_optics_stay_with_their_image_and_go_into_its_result(user, dock, tmp_path):
    first = opened(user, tmp_path / "a.ome.tif", PAIR, HEADER)
    second = opened(user, tmp_path / "b.ome.tif", PAIR, HEADER)
    state, box = dock.state, dock.native.findChild(QLineEdit, "na")
    for name, text in {
        "na": "1,1",
        "pixel_um": "0,13",
        "channel_wavelengths_nm 0": "500",
        "channel_wavelengths_nm 1": "600",
    }.items():
        user.type(dock, name, text)
    assert "na = 1.1, but the file says 1.2" in dock.runs.warnings.value
    user.type(dock, "strength", "2")
    result = user.run(dock)
    header = saved(result, tmp_path / "c.ome.tif").header
    assert (header.na, header.pixel_um, header.wavelengths_nm) == (1.1, 0.13, (500, 600))

    state.choose_image(second)
    assert (box.text(), state.origin("na"), state.values["strength"]) == ("1.2", "read", 1)
    assert state.values["channel_wavelengths_nm"] == (525, 632)
    assert not (dock.message.value or dock.runs.plot.isVisible() or dock.runs.warnings.value)
    state.choose_image(first)
    assert (box.text(), state.origin("na")) == ("1.1", "typed")
    box.clear()
    assert (box.placeholderText(), state.values["na"], state.origin("na")) == ("1.2", 1.2, "read")
    user.qtbot.keyClick(box, Qt.Key.Key_Return)
    assert box.text() == "1.2"
    state.choose_preset("confocal")
    assert state.values["strength"] == 1
    state.choose_image(result)
    assert "already a result" in dock.runs.warnings.value


def test_an_unfinished_iterate_is_named_and_saved_without_the_recipe(user, dock, tmp_path):
    opened(user, tmp_path / "a.ome.tif", PAIR, HEADER)
    layer, history = user.run(dock), dock.runs.history
    history.scrubber.value = 0
    assert layer.name == f"a deconvolved (iterate {history.entries[0].step}, unfinished)"
    assert saved(layer, tmp_path / "b.ome.tif").header.recipe is None
    history.scrubber.value = history.scrubber.max
    pixels, header = saved(layer, tmp_path / "b.ome.tif")
    assert layer.name == "a deconvolved"
    again = deconvolve(tmp_path / "a.ome.tif", recipe=header.recipe)
    np.testing.assert_array_equal(again.image, pixels)


def test_a_split_channel_keeps_its_own_wavelength(user, dock, tmp_path):
    user.viewer.add_image(PAIR, metadata={layers.HEADER: HEADER})
    _split_stack(user.viewer.layers)
    red = user.viewer.layers[1]
    red.name = "red"
    dock.state.choose_image(red)
    assert (dock.state.values["wavelength_nm"], dock.state.origin("wavelength_nm")) == (632, "read")
    header = saved(user.run(dock), tmp_path / "b.ome.tif").header
    assert (header.axes, header.pixel_um, header.wavelengths_nm) == ("YX", 0.1, (632,))


@pytest.mark.parametrize("alone", [True, False])
def test_a_tiff_that_napari_opened_is_saved_calibrated(user, dock, tmp_path, alone):
    metadata = {"axes": "ZCYX", "unit": "um", "spacing": 0.5}
    stack, path = np.stack([PAIR] * 3), tmp_path / "a.tif"
    tifffile.imwrite(path, stack, imagej=True, resolution=(4, 4), metadata=metadata)
    if not alone:
        user.viewer.add_points()
    (source,) = user.viewer.open(path, plugin="napari")
    dock.state.choose_psf("gaussian", sigma_px=1)
    header = saved(user.run(dock), tmp_path / "b.ome.tif").header
    assert (header.axes, header.pixel_um, header.z_step_um) == ("ZCYX", 0.25, 0.5)
    assert list(source.scale) == ([0.5, 1, 0.25, 0.25] if alone else [1] * 4)
    assert user.viewer.dims.order == (1, 0, 2, 3)
    assert not alone or user.viewer.dims.current_step[0] == 1  # still the middle plane


def test_the_line_profile_follows_a_side_view(user, dock):
    volume = np.random.default_rng(0).random((9, 10, 12), np.float32)
    user.viewer.add_image(volume, scale=(2, 1, 1), name="v")
    dock.state.choose_psf("gaussian", sigma_px=1)
    user.run(dock)
    judge = user.open("Judge")
    user.viewer.dims.order = (1, 0, 2)
    user.viewer.dims.set_point(1, 7)
    user.click(judge, "Line profile")
    user.viewer.layers["Line profile"].data = [np.array([(6, 1), (6, 10)])]
    curve = judge.profile.curves.getPlotItem().listDataItems()[0]
    np.testing.assert_allclose(curve.yData, volume[3, 7, 1:11], atol=1e-6)


def test_a_psf_with_channels_is_drawn_and_used_channel_by_channel(user, dock, tmp_path):
    psfs = np.stack([bell((9, 9), 1), bell((9, 9), 1.6)]).astype("f4")
    opened(user, tmp_path / "a.ome.tif", PAIR, HEADER)
    layer = opened(user, tmp_path / "psf.ome.tif", psfs, Header("CYX"))
    viewer = user.open("PSF")
    user.viewer.layers.selection.active = parts(layer)[1]
    for choice in ({"psf_file": str(tmp_path / "psf.ome.tif")}, {"layer": layer}):
        dock.state.choose_psf(**choice)
        user.finish(viewer.runner)
        np.testing.assert_allclose(viewer.view.psf, psfs[1], atol=1e-6)
    np.testing.assert_allclose(user.run(dock).metadata["delad_psf"], psfs, atol=1e-6)


def test_only_running_out_of_memory_is_reported_as_such(caplog):
    assert "not enough memory" in error_message(MemoryError())
    assert "ValueError: bad memoryview" in error_message(ValueError("bad memoryview"))
    assert caplog.records.pop().message == "A worker failed"


def test_a_dll_that_fails_to_start_on_windows_is_explained():
    error = OSError("A dynamic link library (DLL) initialization routine failed")
    error.winerror = 1114
    assert "import torch before napari" in error_message(error)

"""A file's channels are coloured layers, and are restored and saved as one image."""

import numpy as np
import pytest
from napari.layers._layer_actions import _duplicate_layer
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QFileDialog
from simulated import bell, blocks, blurred

from napari_delad import InputError, deconvolve
from napari_delad.gui.channels import channel_colours, parts
from napari_delad.gui.files import header_of, write_channels
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

STACK = np.stack([blurred(blocks((6, 20, 24), n), bell((3, 5, 5), 1)) for n in (0, 1)], 1)
STACK = STACK.astype("f4")
HEADER = Header("ZCYX", 0.1, 0.3, 1.2, 1.333, ("GFP", "<b>red"), (525, 632))


@pytest.fixture
def dock(user, tmp_path):
    write_image(STACK, tmp_path / "a.ome.tif", HEADER)
    user.viewer.open(tmp_path / "a.ome.tif", plugin="napari-delad")
    dock = user.open()
    dock.state.set(method="fast", iterations=3)
    return dock


def test_channels_come_back_coloured_and_are_saved_as_one_file(user, dock, tmp_path, monkeypatch):
    viewer, cells = user.viewer, dock.psf.channels.cells
    viewer.layers[1].colormap = "red"
    user.type(dock, "channel_strengths 1", "4")
    cells["skip_channels", 0].click()
    green, red = parts(user.run(dock))
    assert [layer.name for layer in viewer.layers][::3] == ["GFP: a", "<b>red: a deconvolved"]
    assert (green.colormap.name, red.colormap.name, red.blending) == ("green", "red", "additive")
    assert tuple(red.scale) == (0.3, 0.1, 0.1)
    expected = deconvolve(tmp_path / "a.ome.tif", method="fast", iterations=3, strength=4).image
    np.testing.assert_array_equal(red.data, expected[:, 1])
    np.testing.assert_array_equal(green.data, STACK[:, 0])
    green.visible = False
    assert red.blending != "additive"  # or the input would shine through

    for name in ("a", "b"):
        path = tmp_path / f"{name}.ome.tif"
        monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, p=path: (str(p), ""))
        user.click(dock, "Save result…")
        user.finish(dock.runs.saving)
        assert dock.message.value.startswith("Saved" if name == "b" else "a.ome.tif is open")
    viewer.layers.save(str(tmp_path / "c.ome.tif"), selected=True, plugin="napari-delad")
    for name in ("b", "c"):
        pixels, header = read_image(tmp_path / f"{name}.ome.tif")
        np.testing.assert_array_equal(pixels, np.stack([green.data, red.data], 1))
        assert (header.axes, header.steps()) == ("ZCYX", HEADER.steps())
        assert (header.channel_names, header.wavelengths_nm) == (HEADER.channel_names, (525, 632))
    again = deconvolve(tmp_path / "a.ome.tif", recipe=header.recipe)
    np.testing.assert_array_equal(again.image, pixels)
    with pytest.raises(InputError, match="all the channels of one image"):
        write_channels("d.ome.tif", [each.as_layer_data_tuple() for each in viewer.layers[1:3]])


def test_the_table_sets_one_channel_and_an_emptied_cell_gets_the_files_value(user, dock):
    state, cells = dock.state, dock.psf.channels.cells
    assert not cells["channel_pinholes_airy", 0].isVisibleTo(dock.native)
    cells["channel_modes", 1].textActivated.emit("confocal")
    user.type(dock, "channel_pinholes_airy 1", "0,7")
    for number, text in enumerate(("500", "600")):
        user.type(dock, f"channel_wavelengths_nm {number}", text)
    cells["channel_wavelengths_nm", 0].clear()
    user.qtbot.keyClick(cells["channel_wavelengths_nm", 0], Qt.Key.Key_Return)
    green, red = map(state.run_input().recipe().psf.of_channel, (0, 1))
    assert (green.psf_model, green.wavelength_nm) == ("gibson-lanni", 525)
    assert (red.psf_model, red.wavelength_nm, red.pinhole_airy) == ("confocal", 600, 0.7)
    assert not cells["channel_pinholes_airy", 0].isEnabled()


def test_a_copy_of_a_channel_stands_alone_and_one_layer_still_restores_all(user, dock):
    image, layers = dock.state.image, user.viewer.layers
    layers.selection.active = layers[1]
    _duplicate_layer(layers)
    header = header_of(layers[2])
    assert (header.axes, header.wavelengths_nm) == ("ZYX", (632,))
    assert [name for name, _ in dock.layer_options(None)] == ["a", layers[2].name]
    del layers[2], layers[0]
    assert dock.state.image is image
    assert user.run(dock).data.shape == STACK.shape


def test_the_views_and_the_other_docks_follow_the_channels(user, dock):
    viewer, sides = user.viewer, dock.runs.compare.sides
    user.click(dock, "Preview")
    user.wait(lambda: dock.preview.output.layer)
    assert [layer.ndim for layer in parts(dock.preview.output.layer)] == [3, 3]
    result = user.run(dock)
    user.wait(lambda: sides.plots and not sides.runner.busy)
    plot = sides.plots["X", "result"]
    viewer.fit_to_view()
    user.wait(lambda: plot.plane.shape == (6, 24, 2))
    np.testing.assert_array_equal(plot.plane, result.data[:, :, 10].transpose(0, 2, 1))
    assert plot.extent == "2.4 x 1.8 µm"
    user.qtbot.mouseClick(plot, Qt.MouseButton.LeftButton, pos=QPoint(plot.width() // 2, 1))
    assert viewer.dims.current_step[0] == 0

    viewer.layers.selection.active = parts(result)[1]
    judge = user.open("Judge")
    user.click(judge, "Judge")
    user.finish(judge.runner)
    user.click(judge, "Residual")
    assert viewer.layers["a residual"].data.shape == (6, 20, 24)
    assert judge.message.value.startswith("<b>red: ")
    user.click(judge, "Line profile")  # which selects the line, and must keep the channel
    viewer.layers["Line profile"].data = [np.array([(0.2, 0), (1.7, 2.0)])]
    for number in (1, 0):
        distance, along_line = judge.profile.curves.listDataItems()[0].getData()
        assert distance[-1] == pytest.approx(2.5)
        ends = STACK[0, number, [2, 17], [0, 20]]
        np.testing.assert_allclose(along_line[[0, -1]], ends, rtol=1e-4)
        user.choose(judge.channels, "GFP")
    user.finish(judge.runner)
    assert judge.message.value.startswith("GFP: ")
    user.click(dock, "Curtain")
    np.testing.assert_array_equal(viewer.layers[-1].data, STACK[:, 1, :, :12])
    user.close(dock)
    assert "Side views" not in viewer.window.dock_widgets


@pytest.mark.parametrize(
    ("stated", "colours"),
    [
        ({"colours": ("#00FFFF", "#FF0000")}, ["#00FFFF", "#FF0000"]),
        ({"colours": ("#FFFFFF",) * 2, "wavelengths_nm": (450, None)}, ["blue", "gray"]),
        ({"wavelengths_nm": (520, 530)}, ["green", "magenta"]),
    ],
)
def test_no_two_channels_share_a_colour(stated, colours):
    assert channel_colours(Header(**stated), 2) == colours

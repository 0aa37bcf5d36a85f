import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QLineEdit

FRAME = np.full((80, 120), 200, np.uint8)
FRAME[10:15, 10:15], FRAME[40:60, 70:100], FRAME[65:73, 20:28] = 50, 100, 180


def find(user, dock):
    user.click(dock, "Find objects")
    user.finish(dock.runner)
    return dock.message.value


def test_a_click_labels_the_plane_on_show_and_a_row_centres_its_object(user, tmp_path, monkeypatch):
    dock, viewer = user.open("Objects"), user.viewer
    assert "Open a frame" in find(user, dock)
    movie = np.stack([np.full_like(FRAME, 200), FRAME])
    source = viewer.add_image(movie, scale=(1, 2, 2), translate=(0, 9, 0), units=("s", "um", "um"))
    viewer.dims.set_point(0, 0)
    assert find(user, dock).startswith("0 objects.")
    viewer.dims.set_point(0, 1)
    assert find(user, dock).startswith("3 objects, median diameter 18 µm.")
    labels = viewer.layers[-1]
    assert labels.features["area_um2"].tolist() == [100, 2400, 256]
    assert labels.get_value(source.data_to_world((1, 50, 80)), world=True) == 2
    assert sum(dock.spectrum.columns()["objects, size spectrum"]) == 3

    viewer.dims.set_point(0, 0)
    largest = dock.table.visualRect(dock.table.model().index(0, 0)).center()
    user.qtbot.mouseClick(dock.table.viewport(), Qt.MouseButton.LeftButton, pos=largest)
    assert viewer.scene.camera.center[-2:] == pytest.approx((9 + 2 * 49.5, 2 * 84.5))
    assert (viewer.dims.point[0], labels.selected_label) == (1, 2)
    user.qtbot.keyClick(dock.table, Qt.Key.Key_Down)
    assert labels.selected_label == 3

    user.type(dock, "cut", "30")
    user.wait(lambda: len(labels.features) == 2)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "t.csv"), ""))
    user.click(dock, "Save table…")
    user.wait(lambda: "Saved 2 rows" in dock.message.value)
    assert pd.read_csv(tmp_path / "t.csv")["area_px"].tolist() == [25, 600]
    user.type(dock, "object_pixel_um", "big")
    assert "pixel_um = 'big'" in find(user, dock)
    viewer.layers.remove(labels)
    assert dock.found is None and not dock.save_button.enabled


def test_the_batch_measures_with_the_pixel_size_and_the_cut_of_the_other_docks(user, tmp_path):
    np.save(tmp_path / "frame.npy", FRAME)
    user.viewer.add_image(FRAME)
    main, objects, batch = (user.open(name) for name in ("Deconvolve", "Objects", "Batch"))
    main.state.choose_preset("edof")
    main.state.set(radius_px=3, method="fast")
    user.type(main, "pixel_um", "22.5")
    assert objects.native.findChild(QLineEdit, "object_pixel_um").placeholderText() == "22.5"
    user.type(objects, "cut", "40")
    batch.inputs.value, batch.output.value = str(tmp_path / "frame.npy"), str(tmp_path / "out")
    user.click(batch, "Export for EcoTaxa")
    user.click(batch, "Run")
    user.finish(batch.runner)
    assert "delad-objects.csv and delad-ecotaxa.zip" in batch.message.value
    table = pd.read_csv(tmp_path / "out" / "delad-objects.csv")
    assert set(table["cut"]) == {40}
    np.testing.assert_allclose(table["diameter_um"], 22.5 * table["diameter_px"], rtol=1e-4)

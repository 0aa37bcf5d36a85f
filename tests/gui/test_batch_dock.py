import csv

import numpy as np
import pytest
from qtpy.QtWidgets import QComboBox, QFileDialog
from simulated import bell, blocks, blurred

from napari_delad import Recipe, deconvolve, save_recipe
from napari_delad.gui.docks.batch import duration
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

PSF = bell((7, 7), 1.2)
IMAGES = [blurred(blocks((40, 44), seed), PSF).astype("f4") for seed in range(3)]


@pytest.fixture
def dock(user, tmp_path):
    (tmp_path / "in").mkdir()
    for number, image in enumerate(IMAGES):
        write_image(image, tmp_path / "in" / f"é {number}.tif", Header("YX", pixel_um=0.2))
    dock = user.open("Batch")
    dock.inputs.value, dock.output.value = str(tmp_path / "in"), str(tmp_path / "out")
    return dock


def run(user, dock):
    user.click(dock, "Run")
    user.finish(dock.runner)
    return dock.message.value


def test_a_folder_gets_the_docks_settings_but_not_the_open_images(user, dock, tmp_path):
    (tmp_path / "in" / "=cut.tif").write_bytes(b"II*\0")
    user.viewer.add_image(np.stack(IMAGES), axis_labels=tuple("tyx"), units=("s", "um", "um"))
    main = user.open()
    user.viewer.add_image(PSF, name="<b>psf")
    user.choose(main.psf.menu, "<b>psf")
    user.type(main, "strength", "2")
    main.state.set(method="fast")
    assert dock.summary.value == "Strength: 2; Method: fast; PSF: <b>psf"

    said = run(user, dock)
    assert "3 restored, 1 failed" in said and dock.progress.value == 100
    assert dock.outcomes.toPlainText().startswith("=cut.tif failed: ")
    pixels, header = read_image(tmp_path / "out" / "é 1.ome.tif")
    expected = deconvolve(IMAGES[1], PSF, method="fast", strength=2).image
    np.testing.assert_array_equal(pixels, expected)
    assert (header.axes, header.pixel_um) == ("YX", 0.2)
    with open(said.split("The results table is ")[1], encoding="utf-8-sig") as table:  # noqa: PTH123
        assert sorted(row["status"] for row in csv.DictReader(table)) == ["done"] * 3 + ["failed"]
    assert "3 kept" in run(user, dock)

    user.type(main, "strength", "3")
    said = run(user, dock)
    assert "recipe has changed" in said and "Replace earlier outputs" in said and "--" not in said
    user.click(dock, "Replace earlier outputs")
    assert "3 restored" in run(user, dock)


def test_chosen_files_get_a_recipe_file_and_the_forms_options(user, dock, tmp_path, monkeypatch):
    files = [str(tmp_path / "in" / f"é {number}.tif") for number in (0, 2)]
    recipe = Recipe().changed(method="fast", psf_model="gaussian", sigma_px=1.2)
    save_recipe(recipe, tmp_path / "r.toml")
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: (files, ""))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "r.toml"), ""))
    user.click(dock, "Files…")
    user.choose(dock.recipes, "From a file…")
    assert dock.recipes.native.currentText() == "r.toml"
    dock.native.findChild(QComboBox, "format").setCurrentText("png")
    user.type(dock, "workers", "many")
    assert "workers = 'many'" in run(user, dock)
    user.type(dock, "workers", "")
    assert "2 restored" in run(user, dock)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["é 0.png", "é 2.png"]


def test_stop_and_closing_end_a_batch_and_leave_no_part_of_an_output(user, dock, tmp_path):
    dock.state.choose_psf("gaussian", sigma_px=1.2, steps=10**5)
    for end in (lambda: user.click(dock, "Stop"), lambda: user.close(dock)):
        user.click(dock, "Run")
        user.wait(lambda: dock.status.progress > 0)
        end()
        user.wait_for_workers()
        left = {path.name for path in (tmp_path / "out").iterdir()}
        assert left == {"delad-results.csv", ".delad-unfinished"}  # the second marks the cut


def test_the_time_left_is_in_a_fitting_unit():
    assert [duration(seconds) for seconds in (0.2, 600, 34000)] == ["1 s", "10 min", "9.4 h"]

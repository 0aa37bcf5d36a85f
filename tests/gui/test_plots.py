"""Every plot saves its picture and its numbers."""

import csv

import numpy as np
import pytest
from PIL import Image
from qtpy.QtWidgets import QFileDialog, QMessageBox

from napari_delad.gui.plots import ImagePlot, LinePlot


@pytest.fixture
def save_as(monkeypatch, tmp_path):
    def choose(name):
        monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / name), ""))
        return tmp_path / name

    return choose


def rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def test_a_line_plot_saves_its_numbers_and_its_picture(qtbot, save_as):
    qtbot.addWidget(plot := LinePlot("", "distance (µm)", log_y=True, y_label="power"))
    plot.draw("input", "#ff0000", [0.5, 1.5], np.array([10.0, 1000.0]))
    plot.draw("result", "#0000ff", [0.5, 1.5], np.array([20.0, 30.0]))
    table = save_as("plot.csv")
    plot.export.save_numbers()
    assert rows(table) == [
        ["distance (µm)", "power, input", "power, result"],
        ["0.5", "10.0", "20.0"],
        ["1.5", "1000.0", "30.0"],
    ]
    plot.resize(320, 200)
    qtbot.wait(20)
    picture = save_as("plot.png")
    plot.export.save_picture()
    colours = set(map(tuple, np.asarray(Image.open(picture))[::2, ::2, :3].reshape(-1, 3)))
    assert {(255, 255, 255), (255, 0, 0), (0, 0, 255)} <= colours


def test_a_psf_is_saved_in_its_own_values_on_axes_in_um(qtbot, save_as):
    qtbot.addWidget(plot := ImagePlot("", 100, "XZ"))
    plot.draw_psf(np.array([[1.0, 2.0], [3.0, 4.0]]), aspect=3, pixel_um=0.1)
    table = save_as("psf.csv")
    plot.export.save_numbers()
    assert rows(table) == [
        ["z (µm) \\ x (µm)", "0.0", "0.1"],
        ["0.0", "1.0", "2.0"],
        ["0.3", "3.0", "4.0"],
    ]


def test_a_name_that_gains_its_suffix_replaces_no_file_unasked(qtbot, save_as, monkeypatch):
    qtbot.addWidget(plot := LinePlot("", "x"))
    (mine := save_as("mine").with_suffix(".csv")).write_text("kept")
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.No)
    plot.export.save_numbers()
    assert mine.read_text() == "kept"

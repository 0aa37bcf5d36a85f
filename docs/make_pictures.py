"""Follow the tutorial with mouse clicks in napari, and save its pictures.

It needs a display: `xvfb-run -a -s "-screen 0 1366x768x24" python docs/make_pictures.py`.
"""

from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from unittest.mock import patch

import numpy as np
from PIL import Image
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QAbstractButton, QApplication, QFileDialog, QMenu, QScrollArea

from napari_delad.gui.samples import open_demo

FOLDER = Path(__file__).resolve().with_name("pictures")
ACROSS_A_FILAMENT_UM = np.array([(5.0, 3.7), (3.8, 5.1)])


def settle(runner=None, seconds: float = 1) -> None:
    """Wait for a runner, and then for the drawing that follows it."""
    until = monotonic() + seconds
    while monotonic() < until:
        QApplication.processEvents()
        sleep(0.01)
        if runner and runner.busy:
            until = monotonic() + seconds


def shoot(viewer, name: str) -> None:
    settle()
    picture = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")
    picture.save(FOLDER / f"{name}.png", optimize=True)


def dock(viewer, name: str):
    """Open a dock from the Plugins menu, or bring its tab to the front."""
    if (title := f"{name} (DELAD)") not in viewer.window.dock_widgets:
        menus = viewer.window.plugins_menu.findChildren(QMenu)
        next(a for menu in menus for a in menu.actions() if a.text() == title).trigger()
    widget = viewer.window.dock_widgets[title]
    widget.native.parent().raise_()
    settle()
    return widget


def click(widget, text: str, runner=None) -> None:
    (button,) = (b for b in widget.native.findChildren(QAbstractButton) if b.text() == text)
    assert button.isVisible() and button.isEnabled(), text
    widget.native.findChild(QScrollArea).ensureWidgetVisible(button, 0, 0)
    QTest.mouseClick(button, Qt.MouseButton.LeftButton, pos=QPoint(8, button.height() // 2))
    settle(runner)


def save(widget, text: str, name: str, runner) -> None:
    with patch.object(QFileDialog, "getSaveFileName", return_value=(name, "")):
        click(widget, text, runner)
    assert Path(name).exists(), widget.message.value


def plankton(viewer) -> None:
    main = dock(viewer, "Deconvolve")
    click(main, "Preview", main.preview.runner)
    click(main, "Run", main.runs.runner)
    click(main, "Curtain")
    shoot(viewer, "run")
    click(main, "Curtain")

    objects = dock(viewer, "Objects")
    click(objects, "Find objects", objects.runner)
    shoot(viewer, "objects")
    cell = objects.table.visualRect(objects.table.rows.index(0, 1))
    QTest.mouseClick(objects.table.viewport(), Qt.MouseButton.LeftButton, pos=cell.center())
    settle()
    save(objects, "Save table…", "objects.csv", None)


def stack(viewer) -> None:
    main = dock(viewer, "Deconvolve")
    shoot(viewer, "channels")
    click(main, "Run", main.runs.runner)
    click(main, "Curtain")
    shoot(viewer, "stack")
    click(main, "Sides")
    click(main, "Grid")
    shoot(viewer, "figure")
    click(main, "Grid")
    save(main, "Save result…", "restored.ome.tif", main.runs.saving)

    judge = dock(viewer, "Judge")
    click(judge, "Judge", judge.runner)
    click(judge, "Line profile")
    viewer.layers["Line profile"].data = [ACROSS_A_FILAMENT_UM]
    shoot(viewer, "judge")
    save(judge, "Report…", "report.html", judge.report.runner)
    click(judge, "Methods text")
    print(QApplication.clipboard().text())


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        viewer = open_demo()
        viewer.window.resize(1366, 768)
        settle()
        viewer.reset_view()
        plankton(viewer)
        viewer.layers.clear()
        viewer.open_sample("napari-delad", "channels")
        stack(viewer)
        viewer.close()

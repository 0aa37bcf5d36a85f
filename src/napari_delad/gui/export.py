"""Save a plot as a picture, or its numbers as a table."""

import csv
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from qtpy.QtCore import QPoint, Qt
from qtpy.QtGui import QImage, QPainter, QRegion
from qtpy.QtWidgets import QFileDialog, QMenu, QMessageBox, QToolButton, QVBoxLayout, QWidget

from napari_delad.errors import InputError, WriteError
from napari_delad.io.atomic import atomic_write

Columns = Mapping[str, Iterable[Any]]
"""A table's columns under their headings, which name the units. They may differ in length."""
PICTURE_SCALE = 4  # a dock's plot is then about 1300 pixels wide, enough for print


def ask_where_to_save(parent: QWidget, title: str, name: str) -> Path | None:
    """Ask for a file with the suffix of `name`. The user has agreed to replace one that exists."""
    suffix = Path(name).suffix
    chosen, _ = QFileDialog.getSaveFileName(parent, title, name, f"*{suffix}")
    if not chosen or chosen.lower().endswith(suffix):
        return Path(chosen) if chosen else None
    path = Path(chosen + suffix)  # the dialog has not asked about this name
    if path.exists():
        answer = QMessageBox.question(parent, title, f"{path.name} exists. Replace it?")
        return path if answer == QMessageBox.StandardButton.Yes else None
    return path


class ExportButton(QToolButton):  # type: ignore[misc]
    """A menu in the top right corner of any plot widget, which saves a PNG or a CSV file."""

    def __init__(self, plot: QWidget, name: str, columns: Callable[[], Columns]) -> None:
        super().__init__(plot)
        self._name, self._columns = name, columns
        self.setText("Save…")
        self.setToolTip("Save this plot's picture or its numbers.")
        self.setStyleSheet(
            "QToolButton { padding: 0 2px; font-size: 8pt; color: gray; background: transparent; }"
            "QToolButton::menu-indicator { image: none; }"
        )
        self.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        menu = QMenu(self)
        menu.addAction("Picture (PNG)…", self.save_picture)
        menu.addAction("Numbers (CSV)…", self.save_numbers)
        self.setMenu(menu)
        corner = QVBoxLayout(plot)
        corner.setContentsMargins(0, 0, 0, 0)
        corner.addWidget(self, 0, Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignRight)

    def save_picture(self) -> None:
        self._save(".png", self._write_picture)

    def save_numbers(self) -> None:
        self._save(".csv", self._write_numbers)

    def _save(self, suffix: str, write: Callable[[Path], None]) -> None:
        if path := ask_where_to_save(self.window(), "Save the plot", self._name + suffix):
            try:
                with atomic_write(path, overwrite=True) as scratch:
                    write(scratch)
            except InputError as error:
                QMessageBox.warning(self.window(), "Save the plot", str(error))

    def _write_picture(self, path: Path) -> None:
        plot = self.parentWidget()
        picture = QImage(plot.size() * PICTURE_SCALE, QImage.Format.Format_RGB32)
        picture.setDevicePixelRatio(PICTURE_SCALE)
        picture.fill(Qt.GlobalColor.white)
        self.hide()
        with QPainter(picture) as painter:
            QWidget.render(plot, painter, QPoint(), QRegion(), QWidget.RenderFlag.DrawChildren)
        self.show()
        if not picture.save(str(path), "PNG"):
            raise WriteError(f"The picture could not be written to {path.parent}.")

    def _write_numbers(self, path: Path) -> None:
        columns = self._columns()
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # so Excel reads "µm"
            csv.writer(file).writerows([list(columns), *zip_longest(*columns.values())])

"""The table of what belongs to each channel: its mode, wavelength, pinhole, strength and skip."""

from functools import partial
from html import escape
from math import prod
from typing import Any, get_args

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QGridLayout,
    QLabel,
    QLineEdit,
    QSizePolicy,
    QWidget,
)

from napari_delad.gui import layers
from napari_delad.gui.channels import Channels, channel_labels
from napari_delad.gui.files import header_of
from napari_delad.gui.forms import as_text
from napari_delad.gui.state import SCALAR_OF, ViewerState
from napari_delad.gui.widgets import SPACING, as_widget
from napari_delad.settings.base import from_text
from napari_delad.settings.effects import models_in_use
from napari_delad.settings.psf import MODE_MODELS, MODEL_SETTINGS, Mode
from napari_delad.settings.recipe import CHOSEN, FIELDS

MODES, PINHOLES, SKIPPED = "channel_modes", "channel_pinholes_airy", "skip_channels"
HEADINGS = {
    MODES: "Mode",
    "channel_wavelengths_nm": "nm",
    PINHOLES: "Pinhole",
    "channel_strengths": "Strength",
    SKIPPED: "Skip",
}
WIDTHS = {MODES: 92, SKIPPED: 22}
NUMBER_WIDTH, MOST_ROWS = 44, 64


class ChannelTable:
    """A row for each channel of the chosen image. It is hidden if there is only one."""

    def __init__(self, state: ViewerState) -> None:
        self._state, self._labels = state, list[str]()
        self.cells: dict[tuple[str, int], Any] = {}
        self._headings: dict[str, QLabel] = {}
        self._grid = QGridLayout(table := QWidget())
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(SPACING)
        self._grid.setColumnStretch(0, 1)
        self.widget = as_widget(table)

    @property
    def count(self) -> int:
        """The number of rows."""
        state = self._state
        shape = () if state.image is None else layers.full_data(state.image).shape
        count = prod(n for axis, n in zip(state.axes, shape, strict=False) if axis == "C")
        return count if 1 < count <= MOST_ROWS else 0

    def replaces(self, name: str) -> bool:
        """Whether a form should leave this setting to the table."""
        if name == "strength":  # it stays, to set all channels at once, while they agree
            return bool(self.count and self._state.values["channel_strengths"])
        return bool(self.count) and name in (*HEADINGS, *map(SCALAR_OF.get, HEADINGS))

    def refresh(self) -> None:
        state, count = self._state, self.count
        self.widget.visible = bool(count)
        if isinstance(state.image, Channels) and len(state.image.labels) == count:
            labels = list(state.image.labels)
        else:
            labels = channel_labels(header_of(state.image), count) if count else []
        if labels != self._labels:
            self._build(labels)
        used = {name for model in models_in_use(state.values) for name in MODEL_SETTINGS[model]}
        used |= {"channel_strengths", SKIPPED, *filter(state.is_typed, HEADINGS)}
        skipped, modes = state.values[SKIPPED] or (), self._column(MODES)
        for name, heading in self._headings.items():
            heading.setVisible(name in used)
            origin = state.origin(name if state.values[name] else SCALAR_OF.get(name, name))
            heading.setToolTip(f"{FIELDS[name].description} These values are {origin}.")
            for number, value in enumerate(self._column(name)):
                cell = self.cells[name, number]
                cell.setVisible(name in used)
                own = MODEL_SETTINGS[MODE_MODELS.get(modes[number], "given")]
                applies = name != PINHOLES or name in own
                cell.setEnabled(name == SKIPPED or (number not in skipped and applies))
                self._show(cell, name, value if applies else None, origin not in CHOSEN)

    def _column(self, name: str) -> list[Any]:
        """Return the value that each channel has now."""
        values, count = self._state.values, len(self._labels)
        if name == SKIPPED:
            return [number in (values[name] or ()) for number in range(count)]
        if name == MODES:
            modes = (mode for mode, model in MODE_MODELS.items() if model == values["psf_model"])
            usual = next(modes, "widefield")
        else:
            usual = values[SCALAR_OF[name]]
        return [*(values[name] or ()), *[usual] * count][:count]

    @staticmethod
    def _show(cell: Any, name: str, value: Any, rounded: bool) -> None:
        if name == SKIPPED:
            cell.setChecked(value)
        elif name == MODES:
            cell.setCurrentText(str(value))
        elif not cell.isModified() or _parsed(name, cell.text()) not in (value, ""):
            cell.setText(as_text(value, rounded))
            cell.setCursorPosition(0)

    def _build(self, labels: list[str]) -> None:
        while (item := self._grid.takeAt(0)) is not None:
            item.widget().hide()
            item.widget().deleteLater()
        self._labels, self.cells = labels, {}
        self._headings = {name: QLabel(text) for name, text in HEADINGS.items() if labels}
        for column, heading in enumerate(self._headings.values(), 1):
            heading.setStyleSheet("font-size: 8pt;")
            self._grid.addWidget(heading, 0, column)
        for number, text in enumerate(labels):
            label = QLabel(text)
            label.setTextFormat(Qt.TextFormat.PlainText)
            label.setStyleSheet("font-size: 8pt;")
            label.setToolTip(f"<p>Channel {number}: {escape(text)}</p>")
            label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
            self._grid.addWidget(label, number + 1, 0)
            for column, name in enumerate(HEADINGS, 1):
                self.cells[name, number] = cell = self._cell(name, number)
                cell.setObjectName(f"{name} {number}")
                cell.setToolTip(FIELDS[name].description)
                cell.setFixedWidth(WIDTHS.get(name, NUMBER_WIDTH))
                self._grid.addWidget(cell, number + 1, column)

    def _cell(self, name: str, number: int) -> Any:
        """Make a control that reports only what the user does."""
        if name == SKIPPED:
            cell = QCheckBox()
            cell.clicked.connect(self._skip)
        elif name == MODES:
            cell = QComboBox()
            cell.setStyleSheet("QComboBox { font-size: 8pt; padding: 3px 0 3px 2px; }")
            cell.addItems(get_args(Mode))
            cell.textActivated.connect(partial(self._set, name, number))
        else:
            cell = QLineEdit()
            cell.textEdited.connect(partial(self._typed, name, number))
            cell.editingFinished.connect(partial(self._editing_finished, name, number))
        return cell

    def _skip(self, *_: object) -> None:
        ticked = (n for n in range(len(self._labels)) if self.cells[SKIPPED, n].isChecked())
        self._state.set(skip_channels=tuple(ticked) or None)

    def _typed(self, name: str, number: int, text: str) -> None:
        if text.strip():
            self._set(name, number, _parsed(name, text))

    def _editing_finished(self, name: str, number: int) -> None:
        """An emptied cell gets the file's value back, or else the default."""
        cell, state = self.cells.get((name, number)), self._state
        if cell is None or cell.text().strip():
            return
        cell.setModified(False)
        column = self._column(name)
        state.set(**dict.fromkeys((name, SCALAR_OF[name])))
        column[number] = self._column(name)[number]
        if column != self._column(name):
            self._set_column(name, column)

    def _set(self, name: str, number: int, value: Any) -> None:
        column = self._column(name)
        column[number] = value
        self._set_column(name, column)

    def _set_column(self, name: str, column: list[Any]) -> None:
        if name == MODES:
            self._state.set(channel_modes=tuple(column))
        elif len(set(column)) == 1:
            self._state.set(**{SCALAR_OF[name]: column[0]})
        else:
            self._state.set(**{SCALAR_OF[name]: None, name: tuple(column)})


def _parsed(name: str, text: str) -> Any:
    return from_text(FIELDS[SCALAR_OF[name]], text)

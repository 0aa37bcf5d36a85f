"""Small pyqtgraph views that read well in both of napari's themes, and that can be saved."""

from collections.abc import Sequence
from html import escape

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QSize
from qtpy.QtWidgets import QSizePolicy

from napari_delad.gui.export import Columns, ExportButton
from napari_delad.gui.widgets import AXIS_COLOUR
from napari_delad.image import Array

DECADES = 4


class _Plot(pg.PlotWidget):  # type: ignore[misc]
    """A plot that is at least `height` high, and grows into the free height of its dock."""

    def __init__(self, tooltip: str, height: int, name: str) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setToolTip(tooltip)
        self.setMinimumHeight(height)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.getPlotItem().layout.setContentsMargins(1, 1, 4, 5)  # or the lowest label is cut
        self.setStyleSheet("QGraphicsView { background: transparent; border: none; }")
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(AXIS_COLOUR)
            self.getAxis(side).setTextPen(AXIS_COLOUR)
            self.getAxis(side).enableAutoSIPrefix(False)
        self.export = ExportButton(self, name, self.columns)

    def sizeHint(self) -> QSize:
        return QSize(120, self.minimumHeight())  # pyqtgraph's 640x480 would squeeze the canvas

    def label_axes(self, x_label: str, y_label: str) -> None:
        """Name each axis with its unit, as in "distance (µm)"."""
        self._labels = x_label, y_label
        self.setLabel("bottom", escape(x_label), color=AXIS_COLOUR)
        self.setLabel("left", escape(y_label), color=AXIS_COLOUR)

    def columns(self) -> Columns:
        raise NotImplementedError


class LinePlot(_Plot):
    """A few named curves, with their legend above them."""

    def __init__(
        self,
        tooltip: str,
        x_label: str,
        height: int = 130,
        log_y: bool = False,
        *,
        y_label: str = "",
        log_x: bool = False,
        name: str = "plot",
    ) -> None:
        super().__init__(tooltip, height, name)
        self.setLogMode(x=log_x, y=log_y)
        self.label_axes(x_label, y_label)
        self._curves: dict[str, pg.PlotDataItem] = {}
        self._legend: dict[str, str] = {}
        self.hide()  # until there is something to draw

    def draw(self, name: str, colour: str, x: Sequence[float] | Array, y: Array) -> None:
        """Draw or redraw a curve. With one more `x` than `y` it is a histogram over those edges."""
        if name not in self._curves:
            self._curves[name] = self.plot(pen=pg.mkPen(colour, width=2), name=name)
            self._legend[name] = f'<span style="color: {colour}">▬ {escape(name)}</span>'
            self.setTitle("&nbsp; ".join(self._legend.values()), size="9pt", justify="left")
        steps = "center" if len(x) > len(y) else None
        self._curves[name].setData(x, y, connect="finite", stepMode=steps)
        self.show()

    def clear_curves(self) -> None:
        self.getPlotItem().clear()
        self._curves, self._legend = {}, {}
        self.hide()

    def columns(self) -> Columns:
        """Return x and y of each curve. Curves that follow one another on the same x share it."""
        x_label, y_label = self._labels
        columns: dict[str, Array] = {}
        last_x = np.empty(0)
        for name, curve in self._curves.items():
            x, y = curve.getOriginalDataset()
            if x is not None and not np.array_equal(x, last_x):
                columns[f"{x_label}, {name}" if columns else x_label] = last_x = x
            columns[f"{y_label}, {name}" if y_label else name] = np.empty(0) if y is None else y
        return columns


class ImagePlot(_Plot):
    """A plane with its axes. Without a title it is a thumbnail, which has no room for them."""

    def __init__(self, tooltip: str, height: int, title: str = "") -> None:
        super().__init__(tooltip, height, title.lower() or "image")
        self.invertY(True)
        self._down = "z" if title.upper() in ("XZ", "YZ") else "y"
        self._across = "y" if title.upper() == "YZ" else "x"
        self._titled, self._plane, self._steps = bool(title), np.empty((0, 0)), (1.0, 1.0)
        if title:
            self.setTitle(title, color=AXIS_COLOUR, size="9pt", justify="left")
        self.item = pg.ImageItem(axisOrder="row-major")
        self.addItem(self.item)
        self._label("px")

    def draw(
        self,
        plane: Array,
        levels: Sequence[float],
        aspect: float = 1,
        step: float = 1,
        unit: str = "px",
    ) -> None:
        """Show a plane whose pixels are `step` of `unit` wide, and `aspect` times as high."""
        self._plane, self._steps = plane, (step * aspect, step)
        self._label(unit)
        self.setAspectLocked(True)
        self.item.setImage(plane, levels=levels)
        self.item.setRect(0, 0, plane.shape[1] * step, plane.shape[0] * step * aspect)
        self.autoRange(padding=0)

    def draw_psf(
        self,
        plane: Array,
        aspect: float = 1,
        decades: float = DECADES,
        pixel_um: float | None = None,
    ) -> None:
        """Show a plane of a PSF on a log scale."""
        self.item.setColorMap(pg.colormap.get("inferno"))
        share = np.maximum(plane / plane.max(), 10.0**-decades)
        self.draw(np.log10(share), (-decades, 0), aspect, pixel_um or 1, "µm" if pixel_um else "px")
        self._plane = plane

    def columns(self) -> Columns:
        """Return the plane as a table, with y down the first column and x along the headings."""
        down, across = (
            (np.arange(n) * step).round(6)
            for n, step in zip(self._plane.shape[:2], self._steps, strict=True)
        )
        grey = self._plane if self._plane.ndim == 2 else self._plane.mean(-1)
        corner = "{1} \\ {0}".format(*self._labels)
        return {corner: down} | dict(zip(map(str, across), grey.T, strict=True))

    def _label(self, unit: str) -> None:
        self.label_axes(f"{self._across} ({unit})", f"{self._down} ({unit})")
        self.showAxes((self._titled, False, False, self._titled))

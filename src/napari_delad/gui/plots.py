"""Small pyqtgraph views that read well in both of napari's themes."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QSize
from qtpy.QtWidgets import QSizePolicy

from napari_delad.gui.widgets import AXIS_COLOUR
from napari_delad.image import Array

DECADES = 4


class _SmallPlot(pg.PlotWidget):  # type: ignore[misc]
    def __init__(self, tooltip: str, height: int) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setToolTip(tooltip)
        self.setFixedHeight(height)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.setStyleSheet("background: transparent; border: none;")

    def sizeHint(self) -> QSize:
        return QSize(120, self.height())  # pyqtgraph's own 640x480 would squeeze the canvas


class LinePlot(_SmallPlot):
    """A few named curves with a legend."""

    def __init__(self, tooltip: str, x_label: str, height: int = 130, log_y: bool = False) -> None:
        super().__init__(tooltip, height)
        self.setLogMode(y=log_y)
        self.setLabel("bottom", x_label, color=AXIS_COLOUR)
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(AXIS_COLOUR)
            self.getAxis(side).setTextPen(AXIS_COLOUR)
            self.getAxis(side).enableAutoSIPrefix(False)
        self.addLegend(offset=(-2, 1), labelTextColor=AXIS_COLOUR, verSpacing=-8)
        self._curves: dict[str, pg.PlotDataItem] = {}
        self.hide()  # until there is something to draw

    def draw(self, name: str, colour: str, x: Sequence[float] | Array, y: Array) -> None:
        if name not in self._curves:
            self._curves[name] = self.plot(pen=pg.mkPen(colour, width=2), name=name)
        self._curves[name].setData(x, y, connect="finite")
        self.show()


class ImagePlot(_SmallPlot):
    def __init__(self, tooltip: str, height: int, title: str = "") -> None:
        super().__init__(tooltip, height)
        self.hideAxis("left")
        self.hideAxis("bottom")
        self.invertY(True)
        if title:
            self.setTitle(title, color=AXIS_COLOUR, size="9pt")
        self.item = pg.ImageItem(axisOrder="row-major")
        self.addItem(self.item)

    def draw(self, plane: Array, levels: Sequence[float], aspect: float = 1) -> None:
        """Show a plane whose pixels are `aspect` times as high as they are wide."""
        self.setAspectLocked(True, 1 / aspect)
        self.item.setImage(plane, levels=levels)
        self.autoRange(padding=0)

    def draw_psf(self, plane: Array, aspect: float = 1, decades: float = DECADES) -> None:
        self.item.setColorMap(pg.colormap.get("inferno"))
        share = np.maximum(plane / plane.max(), 10.0**-decades)
        self.draw(np.log10(share), (-decades, 0), aspect)

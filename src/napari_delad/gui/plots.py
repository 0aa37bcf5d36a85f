"""Small pyqtgraph views that read well in both of napari's themes."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QSize

from napari_delad.image import Array

INK = "#8a8f98"
BEFORE, AFTER, THIRD = "#e08a2e", "#2e9be0", "#4fae62"
DECADES = 4


class _Compact(pg.PlotWidget):  # type: ignore[misc]
    def __init__(self, tooltip: str, height: int) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setToolTip(tooltip)
        self.setFixedHeight(height)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.setStyleSheet("background: transparent; border: none;")

    def sizeHint(self) -> QSize:
        return QSize(120, self.height())  # pyqtgraph's own 640x480 would squeeze the canvas


class Curves(_Compact):
    """A few named curves."""

    def __init__(self, tooltip: str, x_label: str, height: int = 130, log_y: bool = False) -> None:
        super().__init__(tooltip, height)
        self.setLogMode(y=log_y)
        self.setLabel("bottom", x_label, color=INK)
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(INK)
            self.getAxis(side).setTextPen(INK)
            self.getAxis(side).enableAutoSIPrefix(False)
        self._legend = self.addLegend(offset=(-2, 1), labelTextColor=INK, verSpacing=-8)
        self._curves: dict[str, pg.PlotDataItem] = {}
        self.hide()  # until there is something to draw

    def draw(self, name: str, colour: str, x: Sequence[float] | Array, y: Array) -> None:
        if name not in self._curves:
            self._curves[name] = self.plot(pen=pg.mkPen(colour, width=2), name=name)
        self._curves[name].setData(x, y, connect="finite")
        self.show()

    def wipe(self) -> None:
        for curve in self._curves.values():
            self.removeItem(curve)
        self._curves.clear()


class LossPlot(Curves):
    """Each phase has a loss of its own, so each curve is scaled to fill the height."""

    def __init__(self) -> None:
        super().__init__("The loss against the step, scaled within each phase of the run.", "", 100)
        self.hideAxis("left")
        self.getAxis("bottom").showLabel(False)
        self._legend.setColumnCount(3)
        self._legend.anchor((1, 0), (1, 0), (-12, -8))
        self.setYRange(0, 1.6, padding=0.02)  # leaves the top to the legend
        self._losses: dict[str, dict[int, float]] = {}
        self._marker = pg.InfiniteLine(pen=pg.mkPen(INK, width=1))
        self.addItem(self._marker, ignoreBounds=True)

    def extend(self, points: Sequence[tuple[str, int, float]]) -> None:
        for phase, step, loss in points:
            self._losses.setdefault(phase, {})[step] = loss
        for number, (phase, losses) in enumerate(self._losses.items()):
            values = np.array(list(losses.values()))
            values = np.log(values) if values.min() > 0 else values
            scaled = (values - values.min()) / (np.ptp(values) or 1)
            self.draw(phase, (BEFORE, AFTER, THIRD)[number % 3], list(losses), scaled)

    def mark(self, step: int) -> None:
        self._marker.setValue(step)

    def wipe(self) -> None:
        super().wipe()
        self._losses.clear()
        self.mark(0)


class Picture(_Compact):
    def __init__(self, tooltip: str, height: int, title: str = "") -> None:
        super().__init__(tooltip, height)
        self.hideAxis("left")
        self.hideAxis("bottom")
        self.invertY(True)
        if title:
            self.setTitle(title, color=INK, size="9pt")
        self.item = pg.ImageItem(axisOrder="row-major")
        self.addItem(self.item)

    def draw(self, plane: Array, levels: Sequence[float], aspect: float = 1) -> None:
        """`aspect` is a pixel's height over its width."""
        self.setAspectLocked(True, 1 / aspect)
        self.item.setImage(plane, levels=levels)
        self.autoRange(padding=0)

    def draw_psf(self, plane: Array, aspect: float = 1, decades: float = DECADES) -> None:
        self.item.setColorMap(pg.colormap.get("inferno"))
        share = np.maximum(plane / plane.max(), 10.0**-decades)
        self.draw(np.log10(share), (-decades, 0), aspect)

"""The plots of a run. They are painted directly, since importing pyqtgraph would stall it."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from napari.utils.colormaps import ensure_colormap
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QSizePolicy, QWidget

from napari_delad.gui.export import ExportButton
from napari_delad.gui.widgets import AXIS_COLOUR, BLUE, GREEN, ORANGE
from napari_delad.image import Array

LEAST_HEIGHT, MARGIN, FONT_POINTS = 130, 3, 8
PSF_DECADES = 2.5
# What each phase reports. The others report the objective that they minimise, which has no unit.
QUANTITIES = {
    "Fast solver": "residual / noise",
    "Richardson-Lucy": "residual / noise",
    "Landweber stages": "change / noise",
}
Align = Qt.AlignmentFlag


class _Painted(QWidget):  # type: ignore[misc]
    def __init__(self, tooltip: str) -> None:
        super().__init__()
        self.setToolTip(tooltip)
        self.setMinimumHeight(LEAST_HEIGHT)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def paintEvent(self, event: object) -> None:
        with QPainter(self) as painter:
            font = painter.font()
            font.setPointSize(FONT_POINTS)
            painter.setFont(font)
            painter.setPen(QColor(AXIS_COLOUR))
            self._paint(painter, painter.fontMetrics().height())

    def _paint(self, painter: QPainter, line: int) -> None:
        """Paint the plot. A `line` of text is so many pixels high."""
        raise NotImplementedError


class LossPlot(_Painted):
    """The loss against the step, with a pair of axes for each phase in which it falls."""

    def __init__(self) -> None:
        super().__init__("The loss against the step, for each phase of the run in which it falls.")
        self.losses: dict[str, dict[int, float]] = {}
        self.marked = 0
        self.export = ExportButton(self, "loss", self.columns)

    def extend(self, points: Sequence[tuple[str, int, float]]) -> None:
        for phase, step, loss in points:
            if np.isfinite(loss):
                self.losses.setdefault(phase, {})[step] = loss
        self.update()

    def mark(self, step: int) -> None:
        self.marked = step
        self.update()

    def reset(self) -> None:
        self.losses.clear()
        self.mark(0)

    @property
    def curves(self) -> dict[str, dict[int, float]]:
        """The phases on show. Under a strong prior a residual rises as the scene improves."""
        return {phase: own for phase, own in self.losses.items() if _falls([*own.values()])}

    def columns(self) -> dict[str, list[object]]:
        rows = [
            (phase, QUANTITIES.get(phase, "loss"), step, loss)
            for phase, losses in self.curves.items()
            for step, loss in losses.items()
        ]
        names = ("phase", "quantity", "step", "value")
        return {name: [row[n] for row in rows] for n, name in enumerate(names)}

    def _paint(self, painter: QPainter, line: int) -> None:
        curves, colours = self.curves, cycle((ORANGE, BLUE, GREEN))
        width = self.width() / max(len(curves), 1)
        for number, (phase, losses) in enumerate(curves.items()):
            panel = QRectF(number * width, 0, width - 2 * MARGIN, self.height())
            self._paint_phase(painter, panel, line, phase, losses, QColor(next(colours)))

    def _paint_phase(
        self,
        painter: QPainter,
        panel: QRectF,
        line: int,
        phase: str,
        losses: dict[int, float],
        colour: QColor,
    ) -> None:
        values, first, last = np.array([*losses.values()]), min(losses), max(losses)
        high, low = f"{values.max():.3g}", f"{values.min():.3g}"
        indent = max(map(painter.fontMetrics().horizontalAdvance, (high, low))) + MARGIN
        area = panel.adjusted(indent, 2 * line + MARGIN, 0, -line - MARGIN)

        def across(step: int) -> float:
            return float(area.left() + area.width() * (step - first) / max(last - first, 1))

        painter.setPen(QColor(AXIS_COLOUR))
        painter.drawText(panel.adjusted(0, line, 0, 0), QUANTITIES.get(phase, "loss"))
        painter.drawPolyline(QPolygonF([area.topLeft(), area.bottomLeft(), area.bottomRight()]))
        beside = QRectF(panel.left(), area.top(), indent - MARGIN, area.height())
        painter.drawText(beside, Align.AlignRight | Align.AlignTop, high)
        painter.drawText(beside, Align.AlignRight | Align.AlignBottom, low)
        below = QRectF(area.left(), area.bottom() + MARGIN, area.width(), line)
        painter.drawText(below, Align.AlignLeft, str(first))
        painter.drawText(below, Align.AlignHCenter, "step")
        painter.drawText(below, Align.AlignRight, str(last))
        if first <= self.marked <= last:
            painter.drawLine(QLineF(at := across(self.marked), area.top(), at, area.bottom()))
        painter.setPen(QPen(colour, 2))
        painter.drawText(panel, phase)
        heights = area.bottom() - area.height() * (values - values.min()) / (np.ptp(values) or 1)
        points = list(map(QPointF, map(across, losses), heights))
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.drawPolyline(QPolygonF(points))
        painter.drawEllipse(points[-1], 1.5, 1.5)  # a single loss makes no line
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)


def _falls(losses: list[float]) -> bool:
    half = len(losses) // 2
    return sum(losses[len(losses) - half :]) <= sum(losses[:half])


class PlanePlot(_Painted):
    """A plane in its true proportions, with a title and its size."""

    def __init__(
        self, tooltip: str, name: str, on_click: Callable[[float, float], None] | None = None
    ) -> None:
        """`on_click` gets the row and the column that were clicked."""
        super().__init__(tooltip)
        self.plane: Array = np.zeros((0, 0))
        """The values on show, with any channels on a last axis."""
        self.title = self.extent = ""
        self.marked_row: float | None = None
        self._picture, self._aspect, self._on_click = QImage(), 1.0, on_click
        self.export = ExportButton(self, name, self.columns)

    def draw(
        self, plane: Array, colours: Array, title: str, steps_um: Sequence[float | None]
    ) -> None:
        """Show a plane in RGB `colours` of 0 to 1. Its rows and columns are `steps_um` apart."""
        self.plane, self.title, (rows, columns) = plane, title, plane.shape[:2]
        down, across = steps_um
        self._aspect, self.extent = rows / columns, f"{columns} x {rows} px"
        if down and across:
            self._aspect *= down / across
            self.extent = f"{columns * across:.3g} x {rows * down:.3g} µm"
        levels = (255 * np.nan_to_num(colours).clip(0, 1)).astype(np.uint8).tobytes()
        self._picture = QImage(levels, columns, rows, 3 * columns, QImage.Format_RGB888).copy()
        self.update()

    def draw_psf(self, psf: Array, z_step_um: float | None, pixel_um: float | None) -> None:
        """Show a plane's PSF, or the XZ cut through the peak of a volume's, on a log scale."""
        volume = psf.ndim == 3
        plane = psf[:, psf.max((0, 2)).argmax()] if volume else psf
        shades = 1 + np.log10(np.maximum(plane / plane.max(), 10**-PSF_DECADES)) / PSF_DECADES
        colours = ensure_colormap("inferno").map(shades.ravel())[:, :3].reshape(*plane.shape, 3)
        steps = (z_step_um if volume else pixel_um, pixel_um)
        self.draw(plane, colours, "PSF, XZ" if volume else "PSF", steps)

    def columns(self) -> dict[str, Array]:
        names = ("row", "column", "channel")
        places = zip(names, np.indices(self.plane.shape), strict=False)
        return {name: place.ravel() for name, place in places} | {"value": self.plane.ravel()}

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self._on_click is not None and self.plane.size:
            at, area = event.position(), self._area
            down, across = at.y() - area.top(), at.x() - area.left()
            shares = np.clip([down / area.height(), across / area.width()], 0, 1)
            self._on_click(*shares * self.plane.shape[:2] - 0.5)

    @property
    def _area(self) -> QRectF:
        line = self.export.height()
        room = QRectF(self.rect()).adjusted(0, line, 0, 0 if self._is_wide else -line)
        width = min(room.width(), room.height() / self._aspect)
        area = QRectF(0, 0, width, width * self._aspect)
        area.moveCenter(room.center())
        return area

    @property
    def _is_wide(self) -> bool:
        """Whether the size fits beside the title."""
        text = self.fontMetrics().horizontalAdvance(f"{self.title}, {self.extent}")
        return bool(text + self.export.width() < self.width())

    def _paint(self, painter: QPainter, line: int) -> None:
        if not self.plane.size:
            return
        area = self._area
        painter.drawImage(area, self._picture)
        painter.drawText(QRectF(self.rect()), self.title + f", {self.extent}" * self._is_wide)
        if not self._is_wide:
            below = QRectF(0, area.bottom(), self.width(), line)
            painter.drawText(below, Align.AlignHCenter, self.extent)
        if self.marked_row is not None:
            at = area.top() + area.height() * (self.marked_row + 0.5) / len(self.plane)
            painter.setPen(QPen(QColor(ORANGE), 1, Qt.PenStyle.DotLine))
            painter.drawLine(QLineF(area.left(), at, area.right(), at))

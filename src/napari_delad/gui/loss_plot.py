"""The loss of a run. It is painted here, as pyqtgraph takes as long to load as the whole dock."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from napari_delad.gui.controls import AFTER, BEFORE, INK, THIRD

HEIGHT, MARGIN = 100, 4


class LossPlot(QWidget):  # type: ignore[misc]
    """Each phase has a loss of its own, so each curve is scaled to fill the height."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("The loss against the step, scaled within each phase of the run.")
        self.setFixedHeight(HEIGHT)
        self.losses: dict[str, dict[int, float]] = {}
        self.marked = self._reached = 0

    def extend(self, points: Sequence[tuple[str, int, float]]) -> None:
        for phase, step, loss in points:
            if np.isfinite(loss):
                self.losses.setdefault(phase, {})[step] = loss
        self.update()

    def mark(self, step: int) -> None:
        self.marked, self._reached = step, max(step, self._reached)
        self.update()

    def wipe(self) -> None:
        self.losses.clear()
        self.marked = self._reached = 0
        self.update()

    @property
    def caption(self) -> str:
        known = [losses[self.marked] for losses in self.losses.values() if self.marked in losses]
        return f"step {self.marked}" + "".join(f", loss {loss:.4g}" for loss in known)

    def paintEvent(self, event: object) -> None:
        if not self.losses:
            return
        line = self.fontMetrics().height()
        area = QRectF(self.rect()).adjusted(MARGIN, line + MARGIN, -MARGIN, -line - MARGIN)
        last = max(self._reached, *map(max, self.losses.values()))

        def across(step: int) -> float:
            return float(area.left() + area.width() * (step - 1) / max(last - 1, 1))

        with QPainter(self) as painter:
            painter.setPen(QColor(INK))
            painter.drawLine(QLineF(area.bottomLeft(), area.bottomRight()))
            painter.drawLine(QLineF(at := across(self.marked), area.top(), at, area.bottom()))
            corner = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignBottom
            painter.drawText(self.rect(), corner, self.caption)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            left, colours = MARGIN, cycle((BEFORE, AFTER, THIRD))
            for (phase, losses), colour in zip(self.losses.items(), colours, strict=False):
                painter.setPen(QPen(QColor(colour), 2))
                painter.drawText(left, self.fontMetrics().ascent(), phase)
                left += self.fontMetrics().horizontalAdvance(phase) + line
                heights = area.bottom() - area.height() * _shares(list(losses.values()))
                points = list(map(QPointF, map(across, losses), heights))
                painter.drawPolyline(QPolygonF(points))
                painter.drawEllipse(points[-1], 1.5, 1.5)  # a single loss makes no line


def _shares(losses: list[float]) -> np.ndarray:
    """From 0 to 1, and on a log scale if there can be one."""
    values = np.log(losses) if min(losses) > 0 else np.array(losses)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))

"""Text on napari's canvas."""

from napari import Viewer
from napari.components.overlays import TextOverlay
from qtpy.QtWidgets import QLabel

from napari_delad.gui.napari_private import canvas_widget

LIVE_NAME, LIVE_PLACE = "delad_live_label", (10, 40)  # below a label at the top left
LIVE_STYLE = "color: white; background: black; padding: 2px 4px; font-size: 11pt;"


class CanvasLabel:
    """A line of text at a `position` such as "top_left", apart from the user's own overlay."""

    def __init__(self, viewer: Viewer, position: str) -> None:
        self._overlays, self._position = viewer.canvas.overlays, position
        self._key = f"delad_{position}"

    def show(self, text: str) -> None:
        """Show a text, or nothing if it is empty."""
        if text and self._key not in self._overlays:
            self._overlays[self._key] = TextOverlay(position=self._position)
        if self._key in self._overlays:
            self._overlays[self._key].update({"text": text, "visible": bool(text)})

    def hide(self) -> None:
        self.show("")


class LiveLabel:
    """Text that changes during a run. An overlay takes a quarter of a second to draw new glyphs."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer

    def show(self, text: str) -> None:
        """Show a text, or nothing if it is empty."""
        if (canvas := canvas_widget(self._viewer)) is None:
            return
        if (label := canvas.findChild(QLabel, LIVE_NAME)) is None:
            label = QLabel(canvas)
            label.setObjectName(LIVE_NAME)
            label.setStyleSheet(LIVE_STYLE)
            label.move(*LIVE_PLACE)
        label.setText(text)
        label.adjustSize()
        label.setVisible(bool(text))

    def hide(self) -> None:
        self.show("")

"""Text on napari's canvas."""

from napari import Viewer
from napari.components.overlays import TextOverlay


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

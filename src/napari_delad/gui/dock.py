"""What every dock shares: the state, a message line, scrolling, and an orderly end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from magicgui.widgets import Container, Widget
from napari import Viewer
from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import QApplication, QComboBox, QDockWidget, QFrame, QScrollArea, QSizePolicy

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.state import acquire_state, release_state
from napari_delad.gui.widgets import Dropdown, Message, column

WIDTH, HEIGHT = 340, 560
OUR_DOCK = "napari_delad"  # a property of the frames around our docks


class _ScrollArea(QScrollArea):  # type: ignore[misc]
    def sizeHint(self) -> QSize:
        return QSize(WIDTH, HEIGHT)


class Dock(Container[Any]):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(labels=False)
        self.state = acquire_state(napari_viewer)
        self.viewer = self.state.viewer
        self._message = Message()
        self._on_change: list[Callable[[], object]] = []
        self._on_close: list[Callable[[], object]] = [lambda: release_state(self.state)]
        self._on_undock: list[Callable[[], object]] = []
        self.on_close(self._empty_menus)
        self.native_parent_changed.connect(self._watch_parent)
        self.listen(self.state.changed, self._refresh)
        self.listen(self.viewer.layers.events.removing, self._guard_canvas)
        QApplication.instance().aboutToQuit.connect(self.shut_down)

    @property
    def message(self) -> Message:
        return self._message

    def lay_out(self, *widgets: Widget) -> None:
        self._body = column(*widgets)
        self._body.native.layout().addStretch()
        self._body.margins = (2, 0, 4, 0)
        scroller = _ScrollArea()
        scroller.setFrameShape(QFrame.Shape.NoFrame)
        scroller.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroller.setWidgetResizable(True)
        scroller.setMinimumWidth(WIDTH)
        scroller.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        scroller.setWidget(self._body.native)
        self.margins = (0, 0, 0, 0)
        self.native.layout().addWidget(scroller)
        self._refresh()

    def on_change(self, *refreshers: Callable[[], object]) -> None:
        """Call these whenever the state changes."""
        self._on_change += refreshers

    def on_close(self, *closers: Callable[[], object]) -> None:
        self._on_close += closers

    def on_undock(self, tidy: Callable[[], object]) -> None:
        """Call this if the dock is closed and the viewer stays."""
        self._on_undock.append(tidy)

    def listen(self, signal: Any, slot: Callable[..., object]) -> None:
        """Connect to something that outlives the dock."""
        signal.connect(slot)
        self.on_close(lambda: signal.disconnect(slot))

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Show a bad input as a message."""
        try:
            yield
        except InputError as error:
            self.message.error(str(error))

    def image_menu(self) -> Dropdown:
        menu = Dropdown(
            "Image",
            "The image to restore. It is never changed.",
            lambda: self.layer_options(None, "result", "derived"),
            lambda: self.state.image,
            self.state.choose_image,
        )
        self.on_change(menu.reset_choices)
        return menu

    def layer_options(self, *roles: str | None) -> list[tuple[str, Any]]:
        return [(layer.name, layer) for layer in layers.images(self.viewer, *roles)]

    def shut_down(self, *_: object) -> None:
        """End all work. Closing a dock sends no close event, so its destruction calls this."""
        closers, self._on_close, self._on_change = self._on_close, [], []
        if closers:
            QApplication.instance().aboutToQuit.disconnect(self.shut_down)
        for close in reversed(closers):
            with suppress(RuntimeError):  # at exit, Qt may have deleted the object already
                close()

    def reset_choices(self, *_: Any) -> None:
        """napari calls this when layers are renamed, moved, added or removed."""
        self._refresh()

    def _refresh(self) -> None:
        for refresh in self._on_change:
            refresh()

    def _empty_menus(self) -> None:
        """Qt would hold on to the layers in them, out of the garbage collector's sight."""
        for menu in self.native.findChildren(QComboBox):
            menu.blockSignals(True)
            menu.clear()

    def _guard_canvas(self, *_: object) -> None:
        """As a layer is removed, napari sends the canvas' pending commands to whichever OpenGL
        context is current. After a dock's repaint that is the window's, and the next draw crashes.
        """
        self.viewer.window._qt_viewer.canvas.native.makeCurrent()

    def _discard(self) -> None:
        """napari leaves a closed dock's widgets to the garbage collector, which may run in a worker
        and takes their Python side apart while Qt still calls it.
        """
        tidiers, self._on_undock = self._on_undock, []
        with suppress(RuntimeError):  # they went with the window
            for tidy in tidiers if self.native.parent() is None else ():
                tidy()
            self.native.deleteLater()
        self.shut_down()

    def _watch_parent(self, *_: object) -> None:
        parent = self.native.parent()
        while parent is not None and not isinstance(parent, QDockWidget):
            parent = parent.parent()
        if parent is not None:
            parent.setProperty(OUR_DOCK, True)
            parent.destroyed.connect(lambda *_: self._discard())
            QTimer.singleShot(0, lambda: _share_a_tab_bar(parent))


def _share_a_tab_bar(new: QDockWidget) -> None:
    """Stacked, two of these docks would not fit a laptop's screen."""
    with suppress(RuntimeError):  # it was closed at once
        window = new.parent()
        for other in window.findChildren(QDockWidget) if window is not None else ():
            if other is not new and other.isVisible() and other.property(OUR_DOCK):
                window.tabifyDockWidget(other, new)
                new.show()
                new.raise_()
                return

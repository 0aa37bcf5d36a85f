"""What every dock shares: the bench, a message line, scrolling, and an orderly end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from magicgui.widgets import Container, Widget
from napari import Viewer
from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import QApplication, QComboBox, QDockWidget, QFrame, QScrollArea, QSizePolicy

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.bench import join_bench, leave_bench
from napari_delad.gui.controls import Menu, Message, column

WIDTH, HEIGHT = 340, 560
OURS = "napari_delad"  # a property of the frames around our docks


class _Scroller(QScrollArea):  # type: ignore[misc]
    def sizeHint(self) -> QSize:
        return QSize(WIDTH, HEIGHT)


class Dock(Container[Any]):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(labels=False)
        self.bench = join_bench(napari_viewer)
        self.viewer = self.bench.viewer
        self._message = Message()
        self._refreshers: list[Callable[[], object]] = []
        self._closers: list[Callable[[], object]] = [lambda: leave_bench(self.bench)]
        self._tidiers: list[Callable[[], object]] = []
        self.on_close(self._empty_menus)
        self.native_parent_changed.connect(self._watch_parent)
        self.listen(self.bench.changed, self._refresh)
        self.listen(self.viewer.layers.events.removing, self._guard_canvas)
        QApplication.instance().aboutToQuit.connect(self.shut)

    @property
    def message(self) -> Message:
        return self._message

    def lay_out(self, *widgets: Widget) -> None:
        self._body = column(*widgets)
        self._body.native.layout().addStretch()
        self._body.margins = (2, 0, 4, 0)
        scroller = _Scroller()
        scroller.setFrameShape(QFrame.Shape.NoFrame)
        scroller.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroller.setWidgetResizable(True)
        scroller.setMinimumWidth(WIDTH)
        scroller.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        scroller.setWidget(self._body.native)
        self.margins = (0, 0, 0, 0)
        self.native.layout().addWidget(scroller)
        self._refresh()

    def keep_fresh(self, *refreshers: Callable[[], object]) -> None:
        """Call these whenever the bench changes."""
        self._refreshers += refreshers

    def on_close(self, *closers: Callable[[], object]) -> None:
        self._closers += closers

    def on_dismissal(self, tidy: Callable[[], object]) -> None:
        """Call this if the dock is closed and the viewer stays."""
        self._tidiers.append(tidy)

    def listen(self, signal: Any, slot: Callable[..., object]) -> None:
        """Connect to something that outlives the dock."""
        signal.connect(slot)
        self.on_close(lambda: signal.disconnect(slot))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Show a bad input as a message."""
        try:
            yield
        except InputError as error:
            self.message.complain(str(error))

    def image_menu(self) -> Menu:
        menu = Menu(
            "Image",
            "The image to restore. It is never changed.",
            lambda: self.layer_options(None, "result", "derived"),
            lambda: self.bench.image,
            self.bench.choose_image,
        )
        self.keep_fresh(menu.reset_choices)
        return menu

    def layer_options(self, *roles: str | None) -> list[tuple[str, Any]]:
        return [(layer.name, layer) for layer in layers.images(self.viewer, *roles)]

    def shut(self, *_: object) -> None:
        """End all work. Closing a dock sends no close event, so its destruction calls this."""
        closers, self._closers, self._refreshers = self._closers, [], []
        if closers:
            QApplication.instance().aboutToQuit.disconnect(self.shut)
        for close in reversed(closers):
            with suppress(RuntimeError):  # at exit, Qt may have deleted the object already
                close()

    def reset_choices(self, *_: Any) -> None:
        """napari calls this when layers are renamed, moved, added or removed."""
        self._refresh()

    def _refresh(self) -> None:
        for refresh in self._refreshers:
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
        tidiers, self._tidiers = self._tidiers, []
        with suppress(RuntimeError):  # they went with the window
            for tidy in tidiers if self.native.parent() is None else ():
                tidy()
            self.native.deleteLater()
        self.shut()

    def _watch_parent(self, *_: object) -> None:
        parent = self.native.parent()
        while parent is not None and not isinstance(parent, QDockWidget):
            parent = parent.parent()
        if parent is not None:
            parent.setProperty(OURS, True)
            parent.destroyed.connect(lambda *_: self._discard())
            QTimer.singleShot(0, lambda: _share_a_tab_bar(parent))


def _share_a_tab_bar(new: QDockWidget) -> None:
    """Stacked, two of these docks would not fit a laptop's screen."""
    with suppress(RuntimeError):  # it was closed at once
        window = new.parent()
        for other in window.findChildren(QDockWidget) if window is not None else ():
            if other is not new and other.isVisible() and other.property(OURS):
                window.tabifyDockWidget(other, new)
                new.show()
                new.raise_()
                return

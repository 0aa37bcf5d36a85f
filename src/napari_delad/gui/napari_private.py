"""Every use of napari's private API. Each does nothing on a napari that lacks what it uses."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from napari import Viewer


def unwrapped(viewer: Viewer) -> Viewer:
    """Return the viewer behind the proxy that napari hands to a plugin's widget."""
    return getattr(viewer, "__wrapped__", viewer)


@contextmanager
def keeping_selection(viewer: Viewer) -> Iterator[None]:
    """Leave the layers that are added within this block unselected.

    Selecting a layer takes napari as long as adding it, and the two together stall the GUI.
    """
    layers, selected = viewer.layers, viewer.layers.selection.active
    activates = getattr(layers, "_activate_on_insert", False)
    if activates:
        layers._activate_on_insert = False
    try:
        yield
    finally:
        if activates:
            layers._activate_on_insert = activates
    if selected is not None and layers.selection.active is not selected:
        layers.selection.active = selected


def make_canvas_current(viewer: Viewer) -> None:
    """Activate the canvas' OpenGL context. Call this before a layer is removed.

    napari then sends the canvas' pending commands to whichever context is current. After a dock
    has been repainted that is the window's, and the next draw would crash.
    """
    if (canvas := canvas_widget(viewer)) is not None:
        canvas.makeCurrent()


def canvas_widget(viewer: Viewer) -> Any:
    """Return the Qt widget in which napari draws."""
    with suppress(AttributeError):
        return viewer.window._qt_viewer.canvas.native
    return None

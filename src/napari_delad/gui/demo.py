"""Open napari on the plankton sample, ready to Run."""

import napari
from qtpy.QtWidgets import QApplication

from napari_delad.gui.deconvolve import DeconvolveDock


def open_demo() -> napari.Viewer:
    viewer = napari.Viewer(title="napari-delad")
    screen = QApplication.primaryScreen().availableGeometry()
    viewer.window.resize(min(screen.width(), 1600), min(screen.height(), 1000))
    # Under the name that napari's menu gives it, or the menu would open a second one.
    viewer.window.add_dock_widget(DeconvolveDock(viewer), name="Deconvolve (DELAD)")
    QApplication.processEvents()  # the canvas takes its size, which the sample is then fitted to
    viewer.open_sample("napari-delad", "plankton")
    viewer.canvas.overlays.scale_bar.visible = True
    return viewer


def run_demo() -> None:
    open_demo()
    napari.run()

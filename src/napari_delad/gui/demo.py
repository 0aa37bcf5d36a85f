"""Open napari on the plankton sample, ready to Run."""

import napari


def open_demo() -> napari.Viewer:
    viewer = napari.Viewer(title="napari-delad")
    viewer.open_sample("napari-delad", "plankton")
    viewer.canvas.overlays.scale_bar.visible = True
    viewer.window.add_plugin_dock_widget("napari-delad", "Deconvolve")
    return viewer


def run_demo() -> None:
    open_demo()
    napari.run()

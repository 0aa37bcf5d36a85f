"""The sample images as napari layers, and the demo that opens one."""

from dataclasses import replace
from typing import Any, cast

import napari
import numpy as np
from qtpy.QtWidgets import QApplication

from napari_delad.gui import layers
from napari_delad.gui.files import as_layers
from napari_delad.gui.layers import LayerData
from napari_delad.io.header import Header
from napari_delad.io.images import Pyramid
from napari_delad.samples import FOLDER, Sample, load_sample
from napari_delad.settings.recipe import PRESETS, Recipe

EMISSIONS_NM = {"GFP": 520.0, "RFP": 600.0}
SPHERICAL_NM = -400  # over a wavelength, this is the aberration in radians


def plankton() -> list[LayerData]:
    return _as_layers(load_sample("plankton"), "plankton", "edof", "plankton.png")


def fluorescence() -> list[LayerData]:
    return _as_layers(load_sample("fluorescence"), "microtubules", "widefield", "fluorescence.png")


def volume() -> list[LayerData]:
    from napari_delad.samples.fluorescence import simulate_volume

    return _as_layers(simulate_volume(seed=1), "volume", "widefield", None)


def channels() -> list[LayerData]:
    """A stack with its optics in a header, as from a file, and an aberration for a run to find."""
    from napari_delad.samples.fluorescence import VOLUME_OPTICS, simulate_volume

    stacks = [
        simulate_volume(seed, (24, 128, 160), wavelength_nm=nm, spherical=SPHERICAL_NM / nm).image
        for seed, nm in enumerate(EMISSIONS_NM.values(), 1)
    ]
    header = Header(
        "CZYX", channel_names=tuple(EMISSIONS_NM), wavelengths_nm=tuple(EMISSIONS_NM.values())
    )
    header = replace(header, confocal=False, **cast(dict[str, Any], VOLUME_OPTICS))
    found = as_layers(Pyramid("", [np.stack(stacks)], header), "simulated stack")
    for _, attributes, _ in found:
        attributes["metadata"][layers.PRESET] = "standard"
    return found


def _as_layers(sample: Sample, name: str, preset: str, file: str | None) -> list[LayerData]:
    optics, ndim = sample.recipe.psf, sample.image.ndim
    defaults = Recipe().flat() | PRESETS[preset].settings
    settings = {
        setting: value
        for setting, value in sample.recipe.flat().items()
        if value != defaults[setting] or (optics.na and setting in ("wavelength_nm", "n_immersion"))
    }
    metadata = {layers.PRESET: preset, layers.SETTINGS: settings}
    if file is not None:
        metadata[layers.FILE] = str(FOLDER / file)
    common = {
        "scale": (optics.z_step_um, optics.pixel_um, optics.pixel_um)[-ndim:],
        "units": ("um",) * ndim,
        "axis_labels": tuple("zyx"[-ndim:]),
        "rgb": False,
    }
    name = f"simulated {name}"
    return [
        (sample.truth, common | {"name": f"{name} truth", "visible": False}, "image"),
        (sample.image, common | {"name": name, "metadata": metadata}, "image"),
    ]


def open_demo() -> napari.Viewer:
    """Open napari on the plankton sample, with the Deconvolve dock ready to run."""
    from napari_delad.gui.docks.deconvolve import DeconvolveDock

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

"""Follow the tutorial in the real product, and save its pictures. It needs a display."""

from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import numpy as np
from PIL import Image
from qtpy.QtWidgets import QApplication

from napari_delad.gui.samples import open_demo
from napari_delad.samples.plankton import simulate_plankton

FOLDER = Path(__file__).resolve().with_name("pictures")


def settle(runner=None, seconds: float = 1) -> None:
    until = monotonic() + seconds
    while monotonic() < until or (runner and runner.busy):
        QApplication.processEvents()
        sleep(0.01)


def save(name: str, runner=None) -> None:
    settle(runner)
    settle()
    shoot(name)


def shoot(name: str) -> None:
    picture = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")
    picture.save(FOLDER / f"{name}.png", optimize=True)


def dock(name: str):
    widget = viewer.window.dock_widgets.get(f"{name} (DELAD)")
    if widget is None:
        widget = viewer.window.add_plugin_dock_widget("napari-delad", name)[1]
    widget.native.parent().raise_()
    return widget


viewer = open_demo()
viewer.window.resize(1366, 768)
settle()
viewer.reset_view()
main = dock("Deconvolve")

area = viewer.add_shapes(
    [np.array([(120, 400), (560, 860)])], face_color="transparent", scale=(22.5, 22.5), units="um"
)
main.preview.switch.value = True
save("preview", main.preview.runner)
viewer.layers.remove(area)

main.runs.run_button.native.click()
settle(main.runs.runner)
judge = dock("Judge")
settle()
main.runs.compare.curtain.value = True
dock("Deconvolve")
save("run")

main.runs.compare.grid.value = True
dock("Judge")
save("grid")
main.runs.compare.grid.value = False

viewer.scene.camera.center = (0, 440 * 22.5, 665 * 22.5)
viewer.scene.camera.zoom *= 3
judge.truths.native.setCurrentText("simulated plankton truth")
judge.profile.button.native.click()
save("judge", judge.runner)

viewer.layers.remove("Line profile")
viewer.reset_view()
main.state.choose_preset("series")
with TemporaryDirectory() as folder, chdir(folder):
    Path("cruise").mkdir()
    for seed in range(40):
        Image.fromarray(simulate_plankton(seed, 512, 30).image).save(f"cruise/frame {seed}.png")
    batch = dock("Batch")
    batch.inputs.value, batch.output.value = "cruise", "restored"
    batch.run_button.native.click()
    while batch.runner.busy and batch.status.counts.get("done", 0) < 8:
        QApplication.processEvents()
        sleep(0.01)
    settle(seconds=0.5)
    shoot("batch")
    batch.stop()
    settle(batch.runner)

viewer.layers.clear()
viewer.theme = "light"
viewer.open_sample("napari-delad", "fluorescence")
save("psf", dock("PSF").runner)
viewer.theme = "dark"
viewer.close()

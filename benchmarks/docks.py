"""How the real docks feel. It needs a display: on a server, use xvfb-run."""

from collections.abc import Iterator
from time import perf_counter

import napari
import numpy as np
import psutil

from benchmarks.report import Row, in_a_thread, seconds
from benchmarks.user import rest, wait
from napari_delad import deconvolve
from napari_delad.samples import load_sample
from napari_delad.samples.plankton import simulate_plankton


def rows() -> Iterator[Row]:
    sample = load_sample("plankton")
    api = in_a_thread(seconds, lambda: deconvolve(sample.image, recipe=sample.recipe), 2)
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    viewer.open_sample("napari-delad", "plankton")
    rest()
    start = perf_counter()
    dock = viewer.window.add_plugin_dock_widget("napari-delad", "Deconvolve")[1]
    yield Row("opening the Deconvolve dock", f"{perf_counter() - start:.2f} s", "0.3 s")
    runs = dock.runs
    rest()

    runs.run()
    first, early_stall = wait(lambda: runs.results.estimate.layer)
    remainder, stall = wait(lambda: not runs.runner.busy)
    stages, late_stall = wait(lambda: not runs.results.pending)
    yield Row("first iterate, 1024x1024", f"{first:.2f} s", "0.5 s")
    yield Row(
        "longest stall of the first run, which adds four layers",
        f"{1000 * max(early_stall, stall, late_stall):.0f} ms",
        "100 ms",
    )
    whole = first + remainder
    yield Row("the whole run", f"{whole:.2f} s, {whole / api:.2f} times the API's", "1.15")
    yield Row("adding the stage layers afterwards", f"{stages:.2f} s")
    rest()
    pictures = []
    runs.run()
    first, stall = wait(lambda: runs.results.estimate.layer)
    runs.results.estimate.layer.events.data.connect(lambda event: pictures.append(event))
    remainder, late_stall = wait(lambda: not runs.runner.busy)
    whole, stall = first + remainder, max(stall, late_stall)
    shown = f"{whole / api:.2f} times the API's, with {1 + len(pictures)} pictures"
    yield Row("a second run", shown, "1.15")
    yield Row("longest stall of a second run", f"{1000 * stall:.0f} ms", "100 ms")
    rest()
    stops = []
    for share in (1, 30, 60):
        runs.run()
        wait(lambda share=share: runs.progress.value >= share)
        shown = seconds(runs.stop)
        stops.append((shown, shown + wait(lambda: not runs.runner.busy)[0]))
    shown, idle = np.max(stops, 0)
    yield Row("Stop, slowest of three", f"{shown:.2f} s; the worker ends in {idle:.2f} s", "0.5 s")
    rest()
    layer, start = runs.results.estimate.layer, perf_counter()
    viewer.add_image(np.array(layer.data), scale=layer.scale, units=layer.units)
    wait(lambda: True)
    yield Row("napari alone, adding and drawing such a layer", f"{perf_counter() - start:.2f} s")

    viewer.layers.clear()
    viewer.add_image(simulate_plankton(3, 2560, 50).image)
    viewer.add_shapes([np.array([(1000, 1000), (1511, 1511)])], face_color="transparent")
    dock.state.choose_preset("edof")
    dock.state.set(radius_px=50)
    preview = dock.preview
    preview.switch.value = True
    rest()
    wait(lambda: not preview.runner.busy)
    drags = {
        "strength": np.linspace(0.5, 2, 9).tolist(),
        "radius_px": np.linspace(40, 60, 9).tolist(),
        "wavelet_levels": [6, 8, 5, 9, 7],
    }
    for name, values in drags.items():
        times = []
        for value in values:
            shown = preview.output.layer.data
            dock.state.set(**{name: value})
            rough = wait(lambda shown=shown: preview.output.layer.data is not shown)[0]
            times.append((rough, rough + wait(lambda: not preview.runner.busy)[0]))
            rest()
        rough, exact = 1000 * np.median(times, 0)
        what = f"preview of 512x512 in 2560x2560, dragging {name}"
        yield Row(what, f"first pixels in {rough:.0f} ms, exact in {exact:.0f} ms", "150 ms")

    memory = []
    for count in range(240):
        shown = preview.output.layer.data
        dock.state.set(strength=1 + count / 200)
        wait(lambda shown=shown: preview.output.layer.data is not shown)
        memory.append(psutil.Process().memory_info().rss / 1e6)
    medians = ", ".join(f"{mb:.0f}" for mb in np.median(np.reshape(memory, (6, -1)), 1))
    yield Row("memory over 240 previews, in sixths", f"{medians} MB", "level")
    wait(lambda: not preview.runner.busy)
    viewer.close()

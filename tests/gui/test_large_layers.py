"""Lazy layers that must never be loaded whole. The limit is lowered, so that they can be small."""

from math import prod

import dask.array as da
import numpy as np
import pytest
from simulated import bell, blocks, blurred

from napari_delad import deconvolve
from napari_delad.gui import layers
from napari_delad.gui.files import read_layers
from napari_delad.io import ome_zarr
from napari_delad.pipeline.outputs import DiskStore

PSF = bell((5, 5), 1)
IMAGE = blurred(blocks((300, 340)), PSF).astype("f4")
PLACED = {"scale": (0.5, 0.5), "translate": (30, -7), "units": "um"}
SETTINGS = {"method": "fast", "iterations": 4, "refinement": 0, "memory_gb": 0.01}


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(layers, "MOST_LOADED_PIXELS", 200**2)
    monkeypatch.setattr(ome_zarr, "COARSEST_SIDE", 100)


@pytest.fixture
def dock(user, tmp_path):
    levels = [da.from_array(IMAGE[::step, ::step], chunks=64) for step in (1, 4)]
    user.viewer.add_image(levels, name="a/b", contrast_limits=(0, 255), **PLACED)
    dock = user.open()
    dock.state.choose_psf(layer=user.viewer.add_image(PSF, name="psf", visible=False))
    dock.state.set(**SETTINGS)
    dock.runs.store.folder.value = str(tmp_path / "new")
    return dock


def on_screen(layer):
    return np.asarray(layer._slice.image.raw)


def test_a_store_fills_in_is_kept_by_stop_and_is_gone_on_with(user, dock, tmp_path, monkeypatch):
    places, put = [], DiskStore.put

    def pause_after_the_first(store, place, *pixels):
        put(store, place, *pixels)
        places.append(place)
        if len(places) == 1:
            dock.runs._run.unpaused.clear()

    monkeypatch.setattr(DiskStore, "put", pause_after_the_first)
    taken = tmp_path / "new" / "a_b_deconvolved.ome.zarr"
    taken.mkdir(parents=True)
    source = dock.state.image
    user.click(dock, "Run")
    user.wait(lambda: dock.runs.results.estimate.layer)
    user.click(dock, "Stop")
    user.finish(dock.runs.runner)
    layer = dock.runs.results.estimate.layer
    assert "a_b_deconvolved.unfinished.ome.zarr" in dock.message.value
    assert layer.multiscale and 0.1 < np.mean(on_screen(layer) != 0) < 0.9

    user.click(dock, "Go on")
    user.finish(dock.runs.runner)
    store = taken.with_name("a_b_deconvolved_2.ome.zarr")
    assert str(store) in dock.message.value and places.count(places[0]) == 1
    assert sorted(taken.parent.iterdir()) == [taken, store] and not list(taken.iterdir())
    assert np.mean(on_screen(layer) != 0) > 0.99
    np.testing.assert_allclose(layer.extent.world, source.extent.world)
    expected = deconvolve(IMAGE, PSF, **SETTINGS).image
    np.testing.assert_array_equal(layers.full_data(layer), expected)
    ((levels, attributes, _),) = read_layers(str(store))
    np.testing.assert_array_equal(levels[0], expected)
    assert (attributes["scale"], attributes["translate"]) == ([0.5, 0.5], [30, -7])


def test_a_run_that_stores_nothing_leaves_nothing(user, dock, tmp_path):
    dock.state.set(method="delad", steps=10**5, memory_gb=1)
    user.click(dock, "Run")
    user.wait(lambda: list(tmp_path.glob("new/*.zarr")))
    user.click(dock, "Stop")
    user.finish(dock.runs.runner)
    assert not list(tmp_path.glob("new/*"))


def test_a_tiled_layer_in_memory_stays_there(user, dock, tmp_path):
    dock.state.choose_image(user.viewer.add_image(IMAGE))
    layer = user.run(dock)
    np.testing.assert_array_equal(layer.data, deconvolve(IMAGE, PSF, **SETTINGS).image)
    assert "tiles" in dock.message.value and not list(tmp_path.iterdir())
    assert "Unfinished" in dock.runs.history.entries[0].result.notes[-1]


def test_the_other_tools_read_only_the_part_on_show_or_refuse(user, dock, monkeypatch):
    source, result = dock.state.image, user.run(dock)
    judge, background, psf = (user.open(name) for name in ("Judge", "Background", "PSF"))
    psf.beads.chosen = source.unique_id
    user.click(psf, "Distil")
    assert "limit" in psf.beads.message.value
    for other, text in ((dock, "Preview"), (judge, "Judge")):
        user.click(other, text)
        user.wait(
            lambda other=other: "too large" in other.message.value or "limit" in other.message.value
        )
    assert "Zoom in" in background.message.value

    sizes, read = [], layers.Crop.read
    monkeypatch.setattr(
        layers.Crop, "read", lambda *both: sizes.append(prod((box := read(*both)).shape)) or box
    )
    user.viewer.add_shapes([np.array([(150, 160), (189, 209)])], **PLACED)
    user.click(judge, "Judge")
    user.wait(lambda: dock.preview.output.layer and background.view and judge.judgement)
    user.wait_for_workers()
    assert set(sizes) == {(40 + 2 * layers.MARGIN) * (50 + 2 * layers.MARGIN)}
    preview = dock.preview.output.layer
    np.testing.assert_allclose(preview.data_to_world((0, 0)), source.data_to_world((150, 160)))
    np.testing.assert_allclose(preview.data, layers.full_data(result)[150:190, 160:210], atol=8)
    user.click(judge, "Residual")
    corner = source.data_to_world((150 - layers.MARGIN, 160 - layers.MARGIN))
    np.testing.assert_allclose(judge.residual.layer.data_to_world((0, 0)), corner)
    user.click(dock, "Curtain")
    assert [level.shape[1] for level in dock.runs.compare.before.layer.data] == [170, 42]


def test_the_background_dock_takes_its_part_of_a_whole_flat_field(user, dock):
    flat = np.linspace(1, 3, IMAGE.size).reshape(IMAGE.shape)
    user.viewer.add_shapes([np.array([(150, 160), (189, 209)])], **PLACED)
    dock.state.set(background="flat-field", flat_pixels=flat)
    background = user.open("Background")
    user.finish(background.runner)
    np.testing.assert_allclose(background.view.corrected, (2 * IMAGE / flat)[86:254, 96:274], 1e-5)

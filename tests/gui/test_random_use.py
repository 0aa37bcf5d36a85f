"""A seeded random user, who must never crash or hang the docks, or leave anything behind."""

import gc
import random
import weakref

import pytest
from qtpy.QtWidgets import QAbstractButton
from simulated import bell, blocks, blurred

from napari_delad.gui import state
from napari_delad.pipeline.outputs import ResultWriter
from napari_delad.settings.recipe import PRESETS

SHAPES = [(48, 56), (2, 40, 40), (40, 44, 3)]
DOCKS = ("Deconvolve", "PSF", "Background", "Judge", "Objects", "Batch")


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_actions_leaves_run_working_and_leaks_nothing(user, seed):
    rng, viewer, images = random.Random(seed), user.viewer, []
    closed = []
    for name in DOCKS:
        user.open(name)

    def add():
        shape = rng.choice(SHAPES)
        image = blurred(blocks(shape, rng.randrange(9)), bell((3, 3), 1))
        images.append(weakref.ref(image))
        user.open().state.choose_image(viewer.add_image(image, rgb=shape[-1] == 3))

    def run():
        main = user.open()
        if main.state.image is None:
            add()
        if not main.runs.active:
            main.state.choose_preset("standard")
            main.state.choose_psf("gaussian", sigma_px=1, steps=rng.choice([2, 10**5, 10**5]))
            user.click(main, "Run")

    def pause():
        user.open().runs.pause_button.native.click()

    def stop():
        user.open().runs.stop_button.native.click()

    def change_layer():
        if choices := user.open().layer_options(None, "result"):
            user.open().state.choose_image(rng.choice(choices)[1])

    def change_settings():
        user.open().state.choose_preset(rng.choice(list(PRESETS)))
        user.open().state.choose_psf("gaussian", sigma_px=rng.choice([1, 2, None]))

    def delete():
        if viewer.layers:
            viewer.layers.remove(rng.choice(list(viewer.layers)))

    def close():
        name = rng.choice(DOCKS[:1] * 3 + DOCKS)
        closed.append(weakref.ref(user.open(name)))
        user.close(user.open(name))
        user.open(name)

    def press():
        buttons = [b for dock in user.docks for b in dock.native.findChildren(QAbstractButton)]
        harmless = [b for b in buttons if b.isEnabled() and b.text() and "…" not in b.text()]
        rng.choice([b for b in harmless if b.text() != "Copy as command"]).click()

    interruptions = [pause, stop, change_layer, delete, close]
    actions = 2 * interruptions + 2 * [add, change_settings] + 12 * [press]
    rng.shuffle(actions)
    add()
    for action in actions:
        if action in interruptions:
            run()
            user.qtbot.wait(rng.choice([1, 30, 100]))
        action()
        user.qtbot.wait(rng.choice([1, 30]))

    stop()
    add()
    main = user.open()
    main.state.choose_preset("standard")
    main.state.choose_psf("gaussian", sigma_px=1, steps=1)
    assert user.run(main).data.shape == main.state.image.data.shape

    viewer.layers.clear()
    user.wait_for_workers()
    gc.collect()
    assert not any(image() is not None for image in images)
    assert not any(dock() is not None for dock in closed)
    assert not any(type(thing) is ResultWriter for thing in gc.get_objects())
    for dock in list(user.docks):
        user.close(dock)
    assert not state._STATES

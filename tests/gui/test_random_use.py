"""A seeded random user, who must never crash or hang the docks."""

import random

import pytest
from qtpy.QtWidgets import QAbstractButton
from simulated import bell, blocks, blurred

from napari_delad.settings.presets import PRESETS

SHAPES = [(48, 56), (2, 40, 40), (40, 44, 3)]


@pytest.mark.parametrize("seed", [3, 4])
def test_any_order_of_actions_leaves_run_working(user, seed, caplog):
    rng, viewer = random.Random(seed), user.viewer
    docks = [user.open(name) for name in ("Deconvolve", "PSF", "Background", "Judge")]
    main = docks[0]

    def add():
        shape = rng.choice(SHAPES)
        image = blurred(blocks(shape, rng.randrange(9)), bell((3, 3), 1))
        main.bench.choose_image(viewer.add_image(image, rgb=shape[-1] == 3))

    def press():
        buttons = [b for dock in docks for b in dock.native.findChildren(QAbstractButton)]
        harmless = [b for b in buttons if b.isEnabled() and b.text() and "…" not in b.text()]
        rng.choice([b for b in harmless if b.text() != "Copy as command"]).click()

    actions = {
        add: 2,
        press: 12,
        main.runs.run_button.native.click: 4,
        lambda: viewer.layers and viewer.layers.remove(rng.choice(list(viewer.layers))): 1,
        lambda: main.bench.choose_preset(rng.choice(list(PRESETS))): 1,
        lambda: main.bench.choose_psf("gaussian", sigma_px=rng.choice([1, 2, None])): 3,
    }
    add()
    for action in rng.choices(list(actions), list(actions.values()), k=70):
        action()
        user.qtbot.wait(rng.choice([1, 20, 80]))
    if main.runs.active:
        user.click(main, "Stop")
    add()
    main.bench.choose_preset("standard")
    main.bench.choose_psf("gaussian", sigma_px=1)
    assert user.run(main).data.shape == main.bench.image.data.shape
    assert "A worker failed" not in caplog.text

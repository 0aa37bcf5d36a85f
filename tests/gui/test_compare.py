import numpy as np
import pytest
from simulated import bell, blocks, blurred

IMAGE = blurred(blocks((128, 128)), bell((11, 11), 1.5))


@pytest.fixture
def compared(user):
    source = user.viewer.add_image(IMAGE, name="cell")
    dock = user.open()
    dock.state.choose_psf("gaussian", sigma_px=1.5)
    return source, user.run(dock), dock


def test_the_curtain_and_the_grid_link_contrast_and_clean_up(user, compared):
    source, result, dock = compared
    layers = user.viewer.layers
    visible = [layer.visible for layer in layers]
    user.click(dock, "Curtain")
    dock.compare.edge.value = 250
    np.testing.assert_array_equal(layers[-1].data, IMAGE[:, :32])
    result.contrast_limits = (10, 150)
    assert list(layers[-1].contrast_limits) == [10, 150]

    user.click(dock, "Grid")
    shown = [layer.name for layer in layers if layer.visible]
    assert shown == ["cell", "cell x(1)", "cell x(2)", "cell x(3)", "cell deconvolved"]
    source.contrast_limits = (30, 90)
    assert user.viewer.canvas.grid.enabled and list(result.contrast_limits) == [30, 90]
    user.click(dock, "Grid")
    assert not user.viewer.canvas.grid.enabled
    assert sorted(layer.visible for layer in layers) == sorted(visible)


@pytest.mark.parametrize("view", ["Curtain", "Grid", "Preview"])
def test_closing_a_dock_takes_its_view_away(user, compared, view):
    dock = compared[2]

    def shown():
        return {layer.name: layer.visible for layer in user.viewer.layers}

    before = shown()
    user.click(dock, view)
    user.wait(lambda: shown() != before)
    user.close(dock)
    assert shown() == before and not user.viewer.canvas.grid.enabled

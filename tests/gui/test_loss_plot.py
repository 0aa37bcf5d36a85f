import pytest
from qtpy.QtGui import QColor

from napari_delad.gui.widgets import ORANGE, LossPlot


@pytest.fixture
def plot(qtbot):
    qtbot.addWidget(plot := LossPlot())
    plot.setFixedWidth(120)
    return plot


@pytest.mark.parametrize("losses", [(9, 3, 1), (5,), (2, 2), (1, 0, -4), (3, float("nan"), 1)])
def test_any_losses_leave_a_mark_below_the_legend(plot, losses):
    plot.extend([("Solving", step, loss) for step, loss in enumerate(losses, 1)])
    picture = plot.grab().toImage()
    rows = range(picture.height() // 3, picture.height())
    colours = (picture.pixelColor(x, y) for x in range(picture.width()) for y in rows)
    assert QColor(ORANGE) in colours


def test_the_caption_gives_the_marked_step_and_its_loss_if_known(plot):
    plot.extend([("First", 1, 0.5), ("Second", 3, 1234.56)])
    plot.mark(3)
    assert plot.caption == "step 3, loss 1235"
    plot.mark(2)
    assert plot.caption == "step 2"


def test_going_back_leaves_the_curve_where_it_is(plot):
    plot.extend([("Solving", 1, 9), ("Solving", 3, 1)])
    middles = []
    for step in (8, 1):
        plot.mark(step)
        middles.append(plot.grab().toImage().copy(20, 30, 80, 40))
    assert middles[0] == middles[1]
